"""SOAP, NorMuon and Muon's options against float64 formulas."""

import numpy as np
import pytest
import torch
from torch import nn

from static_optim import SOAP, AdamW, Muon, NorMuon, from_config
from static_optim.authoring import orthogonalize
from tests import formulas
from tests.support import DEVICE, PATHS, on_path, random_tensors, relative_error, through_a_file

POLAR_EXPRESS = [
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
]


def gradients(shape, count=3, dtype=torch.float32):
    rows = torch.logspace(-1, 0, shape[0], device=DEVICE).reshape(-1, *[1] * (len(shape) - 1))
    return [(grad * rows).to(dtype) for grad in random_tensors([shape] * count, 0)]


def trained(algorithm, grads, path="eager", before_step=lambda state: None, **settings):
    param = nn.Parameter(torch.full_like(grads[0], 0.01))
    optimizer, step = on_path(path, algorithm, [param], lr=0.1, **settings)
    for param.grad in grads:
        before_step(optimizer.state[param])
        step()
    return param.detach(), optimizer.state[param]


def exact(tensor):
    return tensor.double().cpu().numpy()


def tolerance(path):
    return 3e-2 if path == "triton" or DEVICE == "cuda" else 1e-4  # 16 bits inside


# Muon and NorMuon


@pytest.mark.parametrize("path", PATHS)
def test_normuon_follows_its_formula(path):
    grads = gradients((12, 5))
    expected = formulas.normuon(np.full((12, 5), 0.01), map(exact, grads), lr=0.1, beta2=0.8)
    assert relative_error(trained(NorMuon, grads, path, beta2=0.8)[0], expected) < tolerance(path)
    assert relative_error(trained(Muon, grads)[0], expected) > 0.1


@pytest.mark.parametrize("path", ["eager", "triton"])
@pytest.mark.parametrize(
    ("given", "rounds", "safety"),
    [("polar_express", POLAR_EXPRESS, 1.02), ([[2, -1.5, 0.5], (1.5, -0.5, 0)],) * 2 + (1,)],
)
def test_each_round_has_its_coefficients_and_the_rate_is_unclamped(given, rounds, safety, path):
    (grad,) = gradients((6, 24), 1, torch.float64 if path == "eager" else torch.float32)
    u, s, vt = np.linalg.svd(exact(grad), full_matrices=False)
    s = s / (safety * np.linalg.norm(s))
    for a, b, c in rounds:
        s = a * s + b * s**3 + c * s**5
    settings = dict(ns_coefficients=given, adjust_lr_fn="spectral_unclamped", weight_decay=0)
    actual = trained(Muon, [grad], path, **settings)[0]
    assert relative_error(actual, 0.01 - 0.1 * 0.5 * (u * s) @ vt) < (
        1e-9 if path == "eager" else 3e-2
    )


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("algorithm", [Muon, NorMuon])
def test_row_blocks_are_updated_like_matrices_of_their_own(algorithm, path):
    grads, heights = gradients((16, 6), 2), [10, 3, 3]
    settings = dict(adjust_lr_fn="cerebras", ns_steps=2)
    parts = zip(*(grad.split(heights) for grad in grads), strict=True)
    expected = torch.cat([trained(algorithm, own, **settings)[0] for own in parts])
    actual = trained(algorithm, grads, path, row_blocks=heights, **settings)[0]
    assert relative_error(actual, expected) < tolerance(path)


def test_the_primitive_refuses_blocks_that_only_divide_the_rows():
    with pytest.raises(ValueError, match="8 rows are not the sum"):
        orthogonalize(torch.ones(8, 4), row_blocks=(3, 1))


MATRICES_IN = [
    ((6, 2, 2, 2), {}, lambda x: [x.flatten(1)]),
    ((3, 4, 6), dict(stacked=True), lambda x: list(x)),
    ((4, 3, 6), dict(stacked="interleaved"), lambda x: list(x.unbind(1))),
]


@pytest.mark.parametrize(
    ("algorithm", "shape", "settings", "matrices"),
    [
        *[(algorithm, *case) for algorithm in (NorMuon, SOAP) for case in MATRICES_IN],
        (NorMuon, (8, 6), dict(heads=2), lambda x: x.split(4)),
        (NorMuon, (4, 9), dict(transposed=True), lambda x: [x.T]),
        (
            NorMuon,
            (2, 7, 4),
            dict(stacked=True, row_blocks=(5, 2)),
            lambda x: [block for matrix in x for block in matrix.split([5, 2])],
        ),
    ],
)
def test_each_matrix_in_a_tensor_is_on_its_own(algorithm, shape, settings, matrices):
    grads = gradients(shape, dtype=torch.float64)
    expected = [trained(algorithm, own)[0] for own in zip(*map(matrices, grads), strict=True)]
    torch.testing.assert_close(list(matrices(trained(algorithm, grads, **settings)[0])), expected)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (dict(ns_coefficients="polar"), "polar_express"),
        (dict(ns_coefficients=[(1, 2, 3), (1, 2)]), "must hold 3 numbers"),
        (dict(ns_coefficients=[]), "must hold 3 numbers"),
        (dict(ns_coefficients="polar_express", ns_steps=3), "has 5 rounds, but ns_steps is 3"),
        (dict(row_blocks=(4, 3)), "8 rows are not the sum"),
        (dict(row_blocks=(8, 0)), "each of row_blocks"),
        (dict(row_blocks=(4, 4), heads=2), "heads then 1"),
        (dict(transposed=True, heads=2), "transposed is for whole matrices"),
    ],
)
def test_bad_options_are_named(settings, complaint):
    with pytest.raises(ValueError, match=complaint):
        NorMuon([nn.Parameter(torch.ones(8, 4))], **settings)


@pytest.mark.parametrize("given", ["polar_express", [["2e0", -1.5, 0.5]] * 3, [2, -1.5, 0.5]])
def test_the_options_come_from_a_config_and_through_a_checkpoint(given):
    layer = nn.Linear(4, 8, bias=False).to(DEVICE)
    options = dict(ns_coefficients=given, row_blocks=[6, 2], cautious=True, cautious_decay=True)
    source, target = (from_config({"StaticMuon": own}, layer)[0] for own in (options, {}))
    target.load_state_dict(through_a_file(source.state_dict()))
    (layer.weight.grad,), start, ends = gradients((8, 4), 1), layer.weight.detach().clone(), []
    for optimizer in (source, target, Muon(layer.parameters())):
        optimizer.step()
        ends.append(layer.weight.detach().clone())
        layer.weight.detach().copy_(start)
    assert torch.equal(ends[0], ends[1]) and not torch.equal(ends[0], ends[2])


# SOAP


def soap_beside_its_formula(grads, path, **settings):
    bases = []

    def note(state):
        held = [state.get(f"{side}_basis") for side in ("left", "right")]
        pairs = zip(held, grads[0].shape, strict=True)
        bases.append([np.eye(size) if q is None else exact(q[0]).copy() for q, size in pairs])

    actual, state = trained(SOAP, grads, path, note, **settings)
    start = np.full(grads[0].shape, 0.01)
    return relative_error(actual, formulas.soap(start, map(exact, grads), bases, 0.1)), state, bases


@pytest.mark.parametrize("path", PATHS)
def test_soap_follows_its_formula(path):
    grads = gradients((6, 9), 4)
    error, state, bases = soap_beside_its_formula(grads, path, shampoo_beta=0.5)
    assert error < 1e-5 and abs(bases[-1][0] - np.eye(6)).max() > 0.1
    weights = [0.5**4, 0.5**3, 0.5**2, 0.5]
    for side, rows in (("left", grads), ("right", [grad.T for grad in grads])):
        factor = sum(w * g.double() @ g.double().T for w, g in zip(weights, rows, strict=True))
        assert relative_error(state[f"{side}_factor"][0], factor) < 1e-6


@pytest.mark.parametrize("scale", [1e-9, 1e6])
def test_soaps_bases_become_eigenvectors_at_any_scale(scale):
    (grad,) = gradients((6, 9), 1)
    state = trained(SOAP, [scale * grad] * 30)[1]
    for side, rows in (("left", grad), ("right", grad.T)):
        basis = state[f"{side}_basis"][0]
        torch.testing.assert_close(basis.T @ basis, torch.eye(len(rows), device=DEVICE))
        turned = basis.T @ rows @ rows.T @ basis
        assert relative_error(turned.diag().diag(), turned) < 2e-3


def test_soap_tracks_only_when_due_and_only_the_sides_that_fit():
    settings = dict(precondition_frequency=3, max_factor_size=8)
    error, state, bases = soap_beside_its_formula(gradients((6, 9), 6), "eager", **settings)
    assert error < 1e-5 and "right_basis" not in state
    changes = [not np.array_equal(bases[i][0], bases[i + 1][0]) for i in range(5)]
    assert changes == [True, False, False, True, False]


def test_soaps_steps_on_sparse_gradients_are_about_as_large_as_on_dense_ones():
    def largest_move(density):
        mask = torch.rand(32, 32, generator=torch.Generator().manual_seed(0)) < density
        mask = mask.to(DEVICE)
        grads = [grad * mask for grad in gradients((32, 32), 4)]
        weights = [trained(SOAP, grads[:count], weight_decay=0.0)[0] for count in range(1, 5)]
        return torch.stack(weights).diff(dim=0)[:, mask].abs().max()

    assert largest_move(0.25) < 3 * largest_move(1.0)


@pytest.mark.parametrize("shape", [(7,), (1, 1)])
def test_soap_gives_a_vector_adamw(shape):
    grads = gradients(shape)
    torch.testing.assert_close(
        trained(SOAP, grads)[0], trained(AdamW, grads, betas=(0.95, 0.95))[0]
    )
