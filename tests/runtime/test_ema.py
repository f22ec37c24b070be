"""`ema` and `averaged()`."""

import math

import pytest
import torch
from torch import nn

from static_optim import ASGD, SGD, AdamW, Hybrid, ScheduleFreeAdamW
from static_optim.schedules import Linear
from static_optim_checks import exported_optimizers
from static_optim_checks.workload import small_network
from tests.support import (
    DEVICE,
    PATHS,
    assert_identical,
    on_path,
    parameters,
    set_gradients,
    snapshot,
    through_a_file,
)


def copies(params):
    return [param.detach().double() for param in params]


def blended(averages, params, decay):
    return [decay * e + (1 - decay) * p for e, p in zip(averages, copies(params), strict=True)]


def assert_average(optimizer, params, expected):
    before = snapshot(optimizer)
    with optimizer.averaged():
        torch.testing.assert_close(copies(params), expected, rtol=1e-5, atol=1e-6)
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("name", exported_optimizers())
def test_every_optimizer_keeps_the_average(name):
    model, batch, loss = small_network(bias=False)
    optimizer = exported_optimizers()[name](params := list(model.parameters()), lr=0.1, ema=0.75)
    getattr(optimizer, "attach", id)(model)
    assert_average(optimizer, params, expected := copies(params))
    for _ in range(3):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
        expected = blended(expected, params, 0.75)
    assert_average(optimizer, params, expected)


@pytest.mark.parametrize("path", PATHS)
def test_it_follows_a_curve_in_one_group_and_passes_over_skipped_steps(path):
    first, second = params = parameters()
    groups = [dict(params=[first], ema=Linear(0.0, 0.75, 3)), dict(params=[second])]
    optimizer, step = on_path(path, AdamW, groups, lr=0.1, skip_nonfinite=True)
    expected = copies([first])
    for seed, decay in enumerate([0.0, 0.25, None, 0.5]):
        set_gradients(params, seed, math.inf if decay is None else 1)
        step()
        expected = expected if decay is None else blended(expected, [first], decay)
    assert_average(optimizer, params, expected + copies([second]))
    assert "ema" not in optimizer.state[second]


@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16, torch.int8], ids=str)
def test_it_stays_precise_beside_16_bit_weights(state_dtype):
    weight = nn.Parameter(torch.ones(4, dtype=torch.bfloat16, device=DEVICE))
    optimizer, expected = SGD([weight], lr=2**-10, ema=0.999, state_dtype=state_dtype), 1.0
    for step in range(1, 101):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        expected += 0.001 * (1 - step * 2**-10 - expected)
    assert 1 - optimizer.state[weight]["ema"][0].item() == pytest.approx(1 - expected, rel=0.01)


def test_it_resumes_and_may_begin_in_the_middle_of_a_run():
    params = parameters()
    set_gradients(params, 0)
    (without := AdamW(params, lr=0.1)).step()
    optimizer = AdamW(params, ema=0.5)
    optimizer.load_state_dict(without.state_dict())
    start = copies(params)
    optimizer.step()
    without.load_state_dict(through_a_file(optimizer.state_dict()))
    for each in (optimizer, without):
        assert_average(each, params, blended(start, params, 0.5))


def test_a_checkpoint_that_has_lost_its_average_is_refused():
    saved = (optimizer := AdamW(parameters(), ema=0.5)).state_dict()
    del saved["state"][0]["ema"]
    with pytest.raises(ValueError, match=r"lacks state \['ema'\]"):
        optimizer.load_state_dict(saved)


def test_one_of_hybrids_roles_has_it():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4))
    optimizer = Hybrid(model, matrices={"muon": {"ema": 0.9}})
    assert ["ema" in optimizer.state[p] for p in model.parameters()] == [False, True, False]


def test_the_algorithms_own_averages_work_alike():
    ours, theirs, free = parameters(), parameters(), parameters()
    optimizers = ASGD(ours, t0=1), torch.optim.ASGD(theirs, t0=1), ScheduleFreeAdamW(free)
    for seed in range(5):
        for params, optimizer in zip((ours, theirs, free), optimizers, strict=True):
            set_gradients(params, seed)
            optimizer.step()
    assert_average(optimizers[0], ours, copies(optimizers[1].state[p]["ax"] for p in theirs))
    optimizers[2].eval()
    expected = copies(free)
    optimizers[2].train()
    assert_average(optimizers[2], free, expected)


def test_a_step_is_refused_meanwhile_and_an_error_puts_the_weights_back():
    optimizer = AdamW(params := parameters(), ema=0.5)
    set_gradients(params, 0)
    optimizer.step()
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="averages now"), optimizer.averaged():
        optimizer.step()
    assert_identical(snapshot(optimizer), before)
    with pytest.raises(RuntimeError, match="keeps no average"):
        AdamW(params).averaged()
    with pytest.raises(ValueError, match="ema must be"):
        AdamW(params, ema=1.5)
