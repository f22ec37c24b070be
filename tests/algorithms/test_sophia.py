"""Sophia's Hessian estimate."""

import warnings

import pytest
import torch
from torch import nn

from static_optim import SophiaG
from tests.support import (
    DEVICE,
    PATHS,
    assert_identical,
    compile_counted,
    on_path,
    parameters,
    relative_error,
    set_gradients,
    snapshot,
)


@pytest.mark.parametrize("method", ["update_hessian", "schedule_hessian_update"])
@pytest.mark.parametrize("path", PATHS)
def test_an_update_changes_the_estimate_and_nothing_else(path, method):
    params = parameters()
    optimizer, _ = on_path(path, SophiaG, params, bs=8)
    update, expected = getattr(optimizer, method), snapshot(optimizer)
    if path == "compiled":
        update, counter = compile_counted(lambda: getattr(optimizer, method)())
    for seed in range(2):
        set_gradients(params[:1], seed)
        expected[0]["hessian"] = 0.99 * expected[0]["hessian"] + 0.01 * params[0].grad ** 2
        update()
        optimizer.zero_grad(set_to_none=bool(seed))
    torch.testing.assert_close(snapshot(optimizer), expected)
    assert path != "compiled" or counter.frame_count == 1


@pytest.mark.parametrize("tokens", [32, 256])
def test_the_estimate_is_the_gauss_newton_diagonal(tokens):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(4, 3), torch.randn(tokens, 4)
    optimizer, estimates = SophiaG(layer.parameters(), betas=(0.9, 0), bs=tokens), []
    for _ in range(1000):
        optimizer.zero_grad()
        SophiaG.sampled_label_loss(layer(inputs).view(4, -1, 3)).backward()
        optimizer.update_hessian()
        estimates.append(tokens * optimizer.state[layer.weight]["hessian"])
    chances = layer(inputs).softmax(dim=-1)
    exact = (chances * (1 - chances)).T @ inputs.square() / tokens
    assert relative_error(torch.stack(estimates).mean(dim=0), exact) < 0.1  # sampling gives 0.045


@pytest.mark.parametrize("path", ["eager", "triton"])
def test_the_estimate_ignores_the_loss_scale_and_overflows(path):
    params, twins = parameters(), parameters()
    optimizer, reference = (on_path(path, SophiaG, p, bs=8)[0] for p in (params, twins))
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1024)
    for scale in (1024, torch.inf):
        set_gradients(params, 0, scale)
        optimizer.update_hessian(scaler)
    set_gradients(twins, 0)
    reference.update_hessian()
    assert_identical(snapshot(optimizer), snapshot(reference))


@pytest.mark.parametrize("path", ["eager", "compiled"])
def test_a_step_without_an_estimate_warns(path):
    params = parameters()
    set_gradients(params, 0)
    with pytest.warns(UserWarning, match="sign-momentum"):
        on_path(path, SophiaG, params, bs=8)[1]()

    optimizer, step = on_path(path, SophiaG, params, bs=8)
    optimizer.update_hessian()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*sign-momentum")
        step()


def test_an_update_that_follows_a_scheduled_one_warns():
    params = parameters()
    set_gradients(params, 0)
    optimizer = SophiaG(params, bs=8)
    optimizer.schedule_hessian_update()
    with pytest.warns(UserWarning, match="takes in a second estimate"):
        optimizer.update_hessian()
