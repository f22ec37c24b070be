"""Fails when a release of torch changes a private name that static_optim relies on."""

import warnings

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from static_optim import SGD, torch_private
from tests.support import parameters, set_gradients


def test_layout_check_sees_dtype_shape_strides_and_absence():
    check = torch_private.layout_check([torch.ones(2, 3)])
    assert check(torch.zeros(2, 3))
    others = torch.ones(2, 3).double(), torch.ones(3, 3), torch.ones(3, 2).t(), None
    assert not any(map(check, [*others, torch.ones(2, 3).to_sparse()]))


def test_address_check_sees_swapped_data():
    tensors = [torch.ones(2), torch.ones(0), torch.ones(2)]
    check, old = torch_private.address_check(tensors), tensors[2].data
    assert check()
    tensors[2].data = old.clone()
    assert not check()


def test_interception_is_seen():
    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    with Mode():
        assert torch_private.is_intercepted()
    assert not torch_private.is_intercepted()


def test_a_modules_own_parameters():
    layer = nn.Linear(1, 1)
    assert torch_private.own_parameters(layer)["bias"] is layer.bias


def test_a_scheduler_neither_wraps_the_step_nor_warns():
    optimizer = SGD(parameters())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.optim.lr_scheduler.StepLR(optimizer, 1).step()
    assert "step" not in vars(optimizer)


def test_global_hooks_load_hooks_and_the_profiler_are_served():
    params, calls = parameters(), []
    set_gradients(params, 0)
    optimizer = SGD(params)
    with register_optimizer_step_pre_hook(lambda *_: calls.append("step")):
        optimizer.step()
    optimizer.register_load_state_dict_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_load_state_dict_post_hook(lambda *_: calls.append("after"))
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == ["step", "before", "after"]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in {event.name for event in profile.events()}


def test_dynamo_still_compiles_torchs_own_optimizers():
    params = parameters()
    SGD(params)
    set_gradients(params, 0)
    expected = params[0].detach() - params[0].grad
    torch.compile(torch.optim.SGD(params, lr=1).step, backend="eager")()
    torch.testing.assert_close(params[0].detach(), expected)
