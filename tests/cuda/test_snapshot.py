"""The shortcut past the plan's checks must notice all that they would."""

import logging

import pytest
import torch
from torch import nn

from static_optim import SGD
from static_optim.runtime.store.groups import ParamGroup
from static_optim_backends.cuda import snapshot
from static_optim_backends.cuda.snapshot import gradient_addresses
from tests.support import DEVICE, parameters, set_gradients
from tests.support import snapshot as contents


def swap_weight(optimizer, params):
    params[0].data = params[0].data + 1


def swap_state(optimizer, params):
    buffer = optimizer.state[params[0]]["momentum_buffer"]
    buffer.data = buffer.data + 1


def swap_tensors(optimizer, params):
    other = nn.Parameter(params[0].detach() + 1)
    other.grad = params[0].grad.clone()
    torch.utils.swap_tensors(params[0], other)


def transpose_in_place(optimizer, params):
    params[0].data = params[0].data.t()


def transpose_gradient(optimizer, params):
    params[0].grad = params[0].grad.t()


def halve_gradient(optimizer, params):
    params[0].grad.data = params[0].grad.bfloat16()


def drop_gradient(optimizer, params):
    params[0].grad = None


def unfreeze(optimizer, params):
    params[2].grad = torch.ones_like(params[2])


def replace_parameter(optimizer, params):
    optimizer.param_groups[0]["params"][1] = other = nn.Parameter(params[1].detach())
    other.grad = -params[1].grad


def warmed_up(backend):
    params = parameters([(4, 4), (3,), (2,)])
    params[2].requires_grad_(False)
    optimizer = SGD(params, lr=0.1, momentum=0.5, backend=backend)
    for seed in range(2):
        set_gradients(params[:2], seed)
        optimizer.step()
    return optimizer, params


def test_fresh_gradients_take_the_shortcut():
    optimizer, params = warmed_up("triton")
    set_gradients(params[:2], 2)
    gradients = optimizer._engine.prepare()[1].tensors
    addresses = gradient_addresses(gradients.params)
    assert list(addresses) == [param.grad.data_ptr() for param in params[:2]]


@pytest.mark.parametrize(
    "change",
    [
        *(swap_weight, swap_state, swap_tensors, transpose_in_place, transpose_gradient),
        *(halve_gradient, drop_gradient, unfreeze, replace_parameter),
    ],
)
def test_a_change_between_steps_is_seen(change):
    runs = []
    for backend in ("plain", "triton"):
        optimizer, params = warmed_up(backend)
        change(optimizer, params)
        optimizer.step()
        optimizer.step()
        runs.append(contents(optimizer))
    torch.testing.assert_close(*runs, check_stride=False)


def test_a_sparse_gradient_is_still_refused():
    optimizer, params = warmed_up("triton")
    params[0].grad = params[0].grad.to_sparse()
    with pytest.raises(ValueError, match="sparse gradient"):
        optimizer.step()


@pytest.mark.parametrize("params", [[3], (), [torch.ones(2, device=DEVICE).to_sparse()]])
def test_there_is_no_snapshot_of_what_is_not_a_list_of_dense_tensors(params):
    assert snapshot.Watch([]).snapshot([ParamGroup({"params": params})]) is None


def test_without_a_compiler_it_says_so_and_trains(monkeypatch, tmp_path, caplog):
    expected = contents(warmed_up("triton")[0])
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with caplog.at_level(logging.WARNING):
        failed = snapshot.library.__wrapped__()
        assert failed.result() is None
    monkeypatch.setattr(snapshot, "library", lambda: failed)
    assert "could not build" in caplog.text
    torch.testing.assert_close(contents(warmed_up("triton")[0]), expected)
