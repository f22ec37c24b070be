"""Slices on the CPU give the bits of the rule as written."""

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
    runner_names,
    set_gradients,
    snapshot,
)

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="only the CPU takes slices")
NOT_ELEMENTWISE = {"Adafactor", "Hadron", "Hybrid", "KFAC", "Lamb", "Muon", "Sinkhorn"}


class Viewing(SGD):
    """Reads a temporary through a view, after its last direct use."""

    @staticmethod
    def rule(param, grad, state, hp):
        view = (grad * 2).detach()
        return param - hp["lr"] * (grad * 3 + view), {}


def sliced_and_whole(monkeypatch, algorithm, dtype=torch.float32, **settings):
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
