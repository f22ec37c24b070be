"""Slices on the CPU give the bits of the rule as written, but for fused multiply-adds."""

import pytest
import torch
from torch import nn

from static_optim import SGD, AdamW, Lamb, Lion
from static_optim.backends import sliced
from static_optim_checks import exported_optimizers
from tests.support import (
    DEVICE,
    assert_identical,
    parameters,
    relative_error,
    runner_names,
    set_gradients,
    snapshot,
)

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="only the CPU takes slices")
NOT_ELEMENTWISE = {"Adafactor", "Hadron", "Hybrid", "KFAC", "Lamb", "Muon", "Sinkhorn"}
NOT_ELEMENTWISE |= {"NorMuon", "Prodigy", "SOAP"}


class Viewing(SGD):
    """Reads a temporary through a view, after its last direct use."""

    @staticmethod
    def rule(param, grad, state, hp):
        view = (grad * 2).detach()
        return param - hp["lr"] * (grad * 3 + view), {}


def sliced_and_whole(monkeypatch, algorithm, dtype=torch.float32, **settings):
    monkeypatch.setattr(sliced, "fused", lambda program, dtype: program)
    runs = []
    for size in (sliced.SLICE, 64):
        monkeypatch.setattr(sliced, "SLICE", size)
        params = [nn.Parameter(parameters([(30, 11)], dtype)[0].detach().t())]
        optimizer = algorithm(params, **settings)
        for seed, scale in enumerate([1, torch.inf if "skip_nonfinite" in settings else 1, 1]):
            set_gradients(params, seed, scale)
            if hasattr(optimizer, "update_hessian") and scale == 1:
                optimizer.update_hessian()
            optimizer.step()
        runs.append(snapshot(optimizer))
    assert_identical(*runs)
    return runner_names(optimizer) == {"SlicedRunner"}


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.float32, {}),
        (torch.float32, dict(max_grad_norm=1)),
        (torch.bfloat16, dict(max_grad_norm=1)),
        (torch.float64, dict(maximize=True)),
        (torch.bfloat16, dict(max_grad_norm=1, skip_nonfinite=True, state_dtype=torch.bfloat16)),
    ],
)
@pytest.mark.parametrize("name", sorted(exported_optimizers().keys() - NOT_ELEMENTWISE))
def test_every_elementwise_rule(name, dtype, settings, monkeypatch):
    assert sliced_and_whole(monkeypatch, exported_optimizers()[name], dtype, **settings)


@pytest.mark.filterwarnings("ignore:SophiaG has no")
@pytest.mark.parametrize("name", sorted(exported_optimizers().keys() - NOT_ELEMENTWISE))
def test_fused_operators_are_as_near_float64_as_the_rule_is(name, monkeypatch):
    runs, shapes = [], [(30, 11), (100,), (200,)]
    for dtype, size in ((torch.float64, 2**20), (torch.float32, 2**20), (torch.float32, 64)):
        monkeypatch.setattr(sliced, "SLICE", size)
        params = parameters(shapes, dtype)
        optimizer = exported_optimizers()[name](params, lr=0.1, max_grad_norm=9)
        optimizer.state[params[1]]["step"].fill_(9)  # so that its scalars are not the others'
        for seed in range(4):
            set_gradients(params, seed)
            optimizer.step()
        runs.append(torch.cat([param.detach().flatten() for param in params]))
    assert runner_names(optimizer) == {"SlicedRunner"}
    exact, as_written, in_slices = runs
    assert relative_error(in_slices, exact) <= 1.5 * relative_error(as_written, exact)


def test_a_buffer_outlives_its_views(monkeypatch):
    assert sliced_and_whole(monkeypatch, Viewing)


def test_a_gradient_that_is_the_weight_itself(monkeypatch):
    monkeypatch.setattr(sliced, "SLICE", 64)
    (param,) = parameters([(30, 11)])
    param.grad, start = param.detach(), param.detach().clone()
    optimizer = Lion([param], lr=1, betas=(0.9, 0.5))
    optimizer.step()
    assert_identical(optimizer.state[param]["exp_avg"], start / 2)


def test_a_tensor_rate(monkeypatch):
    assert sliced_and_whole(monkeypatch, AdamW, lr=torch.tensor(0.1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rule_with_sums_takes_whole_tensors(dtype, monkeypatch):
    assert not sliced_and_whole(monkeypatch, Lamb, dtype, max_grad_norm=1)
