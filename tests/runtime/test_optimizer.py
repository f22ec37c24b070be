"""The base class behaves as torch's does."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from static_optim import SGD, AdamW
from tests.support import assert_identical, on_path, parameters, set_gradients, through_a_file


def test_importing_needs_only_torch():
    code = (
        "import sys, torch; before = set(sys.modules); import static_optim\n"
        "print(sorted({name.split('.')[0] for name in set(sys.modules) - before}"
        " - set(sys.stdlib_module_names) - {'torch', 'typing_extensions'}))"
    )
    output = subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    )
    assert output.stdout.strip() == "['static_optim']"


def test_a_closure_runs_with_gradients_and_gives_the_result():
    param = nn.Parameter(torch.ones(2))

    def closure():
        (loss := param.square().sum()).backward()
        return loss

    with torch.no_grad():
        assert SGD([param], lr=0.25).step(closure) == 2
    assert param.tolist() == [0.5, 0.5]


def test_step_hooks_run_once_in_order_and_may_replace_arguments():
    class Counting(SGD):
        def step(self, closure=None):
            calls.append("override")
            return super().step(closure)

    calls, params = [], parameters()
    set_gradients(params, 0)
    optimizer = Counting(params)
    optimizer.register_step_pre_hook(lambda o, args, kwargs: (args[:1], {"closure": lambda: 7}))
    handle = optimizer.register_step_post_hook(lambda o, *_: calls.append(int(o.global_step)))
    assert optimizer.step() == 7
    handle.remove()
    optimizer.step()
    assert calls == ["override", 1, "override"]


def test_groups_hold_plain_floats_and_whatever_else_they_are_given():
    first, second = parameters()
    optimizer = AdamW([{"params": first, "lr": np.float32(0.5), "tag": "a"}, {"params": []}])
    optimizer.add_param_group({"params": [second], "betas": [0, 0.5]})
    groups = through_a_file(optimizer.state_dict())["param_groups"]
    assert [(type(g["lr"]), g["lr"]) for g in groups] == [
        (float, 0.5),
        (float, 1e-3),
        (float, 1e-3),
    ]
    assert (groups[0]["tag"], groups[2]["betas"]) == ("a", (0, 0.5))
    assert optimizer.state[second].keys() == {"step", "exp_avg", "exp_avg_sq"}


def test_named_parameters_keep_their_names():
    optimizer = AdamW(nn.Linear(2, 2).named_parameters())
    assert optimizer.param_groups[0]["param_names"] == ["weight", "bias"]
    assert optimizer.paths()[1] == ("parameter 'bias'", "plain", "it is on cpu")


@pytest.mark.parametrize("path", ["eager", "compiled", "triton"])
def test_a_tensor_rate_is_read_at_every_step(path):
    (param,), lr = parameters([(3,)]), torch.tensor(1.0)
    start = param.detach().clone()
    _, step = on_path(path, SGD, [param], lr=lr)
    for _ in range(3):
        param.grad = torch.ones_like(param)
        step()
        lr.mul_(0.5)
    torch.testing.assert_close(param.detach(), start - 1.75)


@pytest.mark.parametrize("path", ["eager", "compiled", "triton"])
def test_a_frozen_parameter_gets_state_when_it_thaws(path):
    params = parameters()
    params[1].requires_grad_(False)
    optimizer, step = on_path(path, AdamW, params)
    set_gradients(params[:1], 0)
    step()
    assert params[1] not in optimizer.state
    params[1].requires_grad_(True)
    set_gradients(params, 1)
    step()
    assert [int(optimizer.state[param]["step"]) for param in params] == [2, 1]


def replace_entry(optimizer, param):
    optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)


def replace_data(optimizer, param):
    optimizer.state[param]["momentum_buffer"].data = torch.zeros_like(param)


@pytest.mark.parametrize("path", ["eager", "compiled", "triton"])
@pytest.mark.parametrize("reset", [replace_entry, replace_data, lambda o, _: o.state.clear()])
def test_state_that_a_user_replaces_is_the_state_that_is_used(reset, path):
    (param,) = params = parameters([(4,)])
    optimizer, step = on_path(path, SGD, params, momentum=0.9)
    set_gradients(params, 0)
    step()
    reset(optimizer, param)
    step()
    assert_identical(optimizer.state[param]["momentum_buffer"], param.grad)


@pytest.mark.parametrize("path", ["eager", "compiled", "triton"])
def test_changing_a_flag_takes_effect(path):
    (param,) = params = parameters([(4,)])
    start = param.detach().clone()
    optimizer, step = on_path(path, SGD, params, lr=1)
    set_gradients(params, 0)
    step()
    optimizer.param_groups[0].update(maximize=True)
    step()
    torch.testing.assert_close(param.detach(), start)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_tied_weight_is_updated_once():
    param = nn.Parameter(torch.ones(2))
    param.grad = torch.ones(2)
    SGD([param, param], lr=1).step()
    assert param.tolist() == [0, 0]


def test_zero_grad_can_keep_the_tensors():
    params = parameters()
    set_gradients(params[:1], 0)
    optimizer, grad = SGD(params, foreach=True, fused=True, capturable=True), params[0].grad
    optimizer.zero_grad(set_to_none=False)
    assert params[0].grad is grad and not grad.any()
    optimizer.zero_grad()
    assert params[0].grad is None


@pytest.mark.parametrize("path", ["eager", "triton"])
def test_counts_stay_exact_past_float32s_range(path):
    (param,) = params = parameters([(4,)])
    optimizer, step = on_path(path, AdamW, params)
    saved = through_a_file(optimizer.state_dict())
    saved["state"][0]["step"].fill_(2**24)
    saved["param_groups"][0]["global_step"].fill_(2**24)
    optimizer.load_state_dict(saved)
    set_gradients(params, 0)
    for _ in range(3):
        step()
    assert int(optimizer.state[param]["step"]) == int(optimizer.global_step) == 2**24 + 3


def test_an_optimizer_is_freed_without_the_garbage_collector():
    params = parameters()
    set_gradients(params, 0)
    gc.disable()
    try:
        optimizer = AdamW(params)
        optimizer.step()
        state = weakref.ref(optimizer.state[params[0]]["exp_avg"])
        del optimizer
        assert state() is None
    finally:
        gc.enable()
