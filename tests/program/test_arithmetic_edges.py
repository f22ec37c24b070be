"""Corners in which a rule without branches could part from torch."""

import pytest
import torch
from torch import nn

import static_optim
from static_optim import SGD, AdamW
from tests.support import DEVICE, PATHS, assert_identical, on_path, parameters, set_gradients

pytestmark = [
    pytest.mark.parametrize("path", PATHS),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
NAMESAKES = [
    "SGD",
    "ASGD",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "RAdam",
    "Adadelta",
    "Adagrad",
    "RMSprop",
    "Rprop",
]


def both(path, name, make_params, **settings):
    """Our optimizer and torch's, each with its step."""
    theirs = getattr(torch.optim, name)(make_params(), foreach=False, **settings)
    return on_path(path, getattr(static_optim, name), make_params(), **settings), (
        theirs,
        theirs.step,
    )


def train(sides, edit=lambda group, step: None, steps=3):
    for optimizer, step in sides:
        for seed in range(steps):
            edit(optimizer.param_groups[0], seed)
            set_gradients(optimizer.param_groups[0]["params"], seed)
            step()
    torch.testing.assert_close(*(optimizer.param_groups[0]["params"] for optimizer, _ in sides))


@pytest.mark.parametrize("name", NAMESAKES)
def test_an_infinite_weight_without_decay(path, name):
    def masked():
        return [nn.Parameter(torch.tensor([-torch.inf, 1, 2], device=DEVICE))]

    train(both(path, name, masked, **{} if name == "Rprop" else dict(weight_decay=0)), steps=2)


def test_an_infinite_half_weight_leaves_a_finite_residual(path):
    param = nn.Parameter(torch.tensor([-torch.inf, 1], dtype=torch.bfloat16, device=DEVICE))
    optimizer, step = on_path(path, SGD, [param])
    set_gradients([param], 0)
    step(), step()
    assert param[0] == -torch.inf and optimizer.state[param]["residual"].isfinite().all()


@pytest.mark.parametrize("built_with", [0.0, 0.9])
def test_momentum_that_is_switched_on_late(path, built_with):
    sides = both(path, "SGD", parameters, lr=0.1, momentum=built_with, dampening=0.5)
    train(sides, lambda group, step: group.update(momentum=0.9 * (step in (2, 3, 5))), steps=6)


@pytest.mark.parametrize("name", ["ASGD", "Rprop", "AdamW"])
@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1)])
def test_a_tensor_rate_of_any_shape(path, name, shape):
    ours = on_path(path, getattr(static_optim, name), parameters(), lr=torch.full(shape, 0.125))
    theirs = getattr(torch.optim, name)(parameters(), lr=0.125)
    train([ours, (theirs, theirs.step)])


def test_parameters_over_one_storage_are_updated_in_turn(path):
    def overlapping():
        memory = torch.ones(6000, device=DEVICE)
        return [nn.Parameter(part) for part in (memory[:4000], memory[2000:], memory[:4000])]

    train(both(path, "AdamW", overlapping, lr=0.1, weight_decay=2.0))


@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_old_residual_leaves_overwritten_weights_alone(path, dtype, state_dtype):
    (param,) = params = parameters([(64, 64)], dtype)
    optimizer, step = on_path(path, AdamW, params, state_dtype=state_dtype)
    set_gradients(params, 0)
    step()
    optimizer.param_groups[0]["lr"] = 0.0
    shrunk = param.detach().flip(0) * torch.logspace(-3, 0, 64, device=DEVICE).to(dtype)
    for weights in (shrunk, torch.zeros_like(param)):
        param.data.copy_(weights)
        step()
        assert_identical(param.detach(), weights)
