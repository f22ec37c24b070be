import numpy as np
import pytest
import torch

from static_optim.rules.eigenbasis import EXPONENTIAL, LARGEST_ANGLE, track_eigenbasis

SIZE = 48


def awkward_matrices():
    generator = torch.Generator().manual_seed(0)
    basis = torch.linalg.qr(torch.randn(SIZE, SIZE, generator=generator)).Q
    few = torch.randn(SIZE, 3, generator=generator)
    identity = torch.eye(SIZE)
    return {
        "wide spectrum": basis * torch.logspace(-3, 2, SIZE) @ basis.T,
        "all entries equal": identity + torch.ones(SIZE, SIZE),
        "low rank": few @ few.T,
        "huge": 1e25 * (identity + few @ few.T),
        "tiny": 1e-6 * (identity + few @ few.T),
    }


@pytest.mark.parametrize("name", awkward_matrices())
def test_tracking_converges_and_stays_orthogonal(name):
    matrix, identity = awkward_matrices()[name][None], torch.eye(SIZE)[None]
    basis = identity
    for _ in range(25):
        values, basis = track_eigenbasis(matrix, basis, sweeps=3)
        assert (basis.mT @ basis - identity).abs().max() < 1e-4
    exact = torch.linalg.eigvalsh(matrix.double())
    assert (values.sort().values - exact).abs().max() < 1e-3 * exact.max()
    assert (basis * values @ basis.mT - matrix).abs().max() < 1e-3 * exact.max()


@pytest.mark.parametrize("scale", [0.0, 1.0])
def test_a_multiple_of_the_identity_is_left_alone(scale):
    identity = torch.eye(4)[None]
    values, basis = track_eigenbasis(scale * identity, identity, sweeps=3)
    assert torch.equal(basis, identity)
    assert torch.equal(values, torch.full((1, 1, 4), scale))


def test_the_truncated_exponential_keeps_lengths():
    turn = 1j * np.linspace(0, LARGEST_ANGLE, 1000)
    lengths = abs(np.polynomial.polynomial.polyval(turn, (1, 1, *EXPONENTIAL)))
    assert abs(lengths - 1).max() < 0.002
