"""`statistics=True` and `skip_spikes`, against norms that are worked out in float64."""

import copy
import math
import statistics

import pytest
import torch
from torch import nn

from static_optim import SGD, AdamW, Lamb
from static_optim_checks import exported_optimizers
from static_optim_checks.workload import small_network
from tests.support import (
    DEVICE,
    PATHS,
    assert_identical,
    compile_counted,
    on_path,
    parameters,
    set_gradients,
    snapshot,
    through_a_file,
)


def norms(tensors):
    return torch.tensor([0 if x is None else x.detach().double().norm() for x in tensors]).float()


def assert_step_is_recorded(optimizer, step, scale=1.0):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    before, grads = [p.detach().clone() for p in params], norms(p.grad for p in params) / scale
    step()
    changes = norms(param - old for param, old in zip(params, before, strict=True))
    expected = dict(grad_norm=grads, weight_norm=norms(params), update_norm=changes)
    actual = dict(optimizer.statistics())
    torch.testing.assert_close(
        actual, expected, rtol=1e-4, atol=1e-7, equal_nan=True, check_device=False
    )


@pytest.mark.parametrize("clip", [None, 0.01])
@pytest.mark.parametrize("name", exported_optimizers())
def test_every_optimizer_records_its_norms_and_steps_as_it_would_without(name, clip):
    weights = []
    for options in ({}, dict(statistics=True)):
        model, batch, loss = small_network(bias=False)
        optimizer = exported_optimizers()[name](model.parameters(), max_grad_norm=clip, **options)
        getattr(optimizer, "attach", id)(model)
        for _ in range(3):
            optimizer.zero_grad()
            loss(model, batch).backward()
            assert_step_is_recorded(optimizer, optimizer.step) if options else optimizer.step()
        weights.append(list(model.parameters()))
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("options", [{}, dict(skip_nonfinite=True, max_grad_norm=1.0)], ids=str)
@pytest.mark.parametrize("path", [*PATHS, "packed"])
def test_each_path_with_an_idle_parameter_and_an_overflow(path, options):
    params = parameters([(5, 8), (7, 3), (4,), (4,), (4,)])
    options = options | dict(statistics=True, packed=path == "packed")
    optimizer, step = on_path(path.replace("packed", "compiled"), Lamb, params, **options)
    for seed in range(3):
        set_gradients(params, seed)
        if seed == 1 and path != "packed":
            params[3].grad = None
        if seed == 2 and "skip_nonfinite" in options:
            params[1].grad[0, 0] = math.inf
        assert_step_is_recorded(optimizer, step)
    blamed = ["parameter 1 of group 0"] * ("skip_nonfinite" in options)
    assert optimizer.statistics().nonfinite() == blamed
    assert optimizer.skipped_steps == len(blamed)


def test_a_compiled_step_returns_its_statistics_from_one_graph():
    optimizer = AdamW(params := parameters([(4,)] * 40), statistics=True, skip_spikes=6.0)
    step, counter = compile_counted(lambda: (optimizer.step(), optimizer.statistics())[1])
    for seed in range(3):
        set_gradients(params, seed)
        assert_identical(step(), dict(optimizer.statistics()))
    torch.testing.assert_close(optimizer.statistics()["weight_norm"].cpu(), norms(params))
    assert counter.frame_count == 1


@pytest.mark.parametrize("clip", [None, 1.0])
def test_under_a_loss_scaler_they_are_unscaled_and_name_the_overflow(clip):
    model = nn.Linear(3, 2).to(DEVICE)
    optimizer = AdamW(model.parameters(), statistics=True, max_grad_norm=clip)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=64.0)
    for overflows in (True, False, True):
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(3, device=DEVICE)).sum()).backward()
        model.bias.grad[0] = math.nan if overflows else 1
        assert_step_is_recorded(optimizer, lambda: scaler.step(optimizer), scaler.get_scale())
        assert optimizer.statistics(model).nonfinite() == ["bias"] * overflows
        scaler.update()


def test_the_table_names_the_trainable_parameters():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1).requires_grad_(False))
    optimizer = SGD(model.named_parameters(), lr=0.5, statistics=True)
    for param, grad in zip(model[0].parameters(), (2.0, 4.0), strict=True):
        param.grad = torch.full_like(nn.init.ones_(param), grad)
    optimizer.step()
    assert [line.split() for line in str(optimizer.statistics()).splitlines()] == [
        ["parameter", "grad_norm", "weight_norm", "update_norm"],
        ["0.weight", "2", "0", "1"],
        ["0.bias", "4", "1", "2"],
    ]
    assert optimizer.statistics().largest() == "0.bias"


def test_when_off_they_leave_no_state_and_say_how_to_have_them():
    on, off = AdamW(params := parameters(), statistics=True), AdamW(params)
    set_gradients(params, 0)
    on.step()
    off.load_state_dict(on.state_dict())
    assert set(off.state[params[0]]) == {"step", "exp_avg", "exp_avg_sq"}
    with pytest.raises(RuntimeError, match="statistics=True"):
        off.statistics()
    on.load_state_dict(off.state_dict())
    assert_step_is_recorded(on, on.step)


def skips_by_the_formula(sizes, deviations):
    recent, skips = [], []
    for size in sizes:
        is_known = len(recent) >= 64
        limit = (
            statistics.mean(recent) + deviations * statistics.stdev(recent) if is_known else None
        )
        skips.append(not math.isfinite(size) or (is_known and size > limit))
        recent = [*recent, size][-128:] if math.isfinite(size) else recent
    return skips


def sizes_with_spikes():
    """A spike that is too early, an overflow, true spikes, and a rise that lasts."""
    sizes = (1 + 0.1 * torch.rand(260, generator=torch.Generator().manual_seed(0))).tolist()
    sizes[10], sizes[20], sizes[100], sizes[150] = 1.5, math.nan, 3.0, 4.0
    return sizes[:240] + [9 * size for size in sizes[240:]]


def skips_of(optimizer, step, sizes):
    (weight,), skips = optimizer.param_groups[0]["params"], []
    for size in sizes:
        weight.grad, before = torch.full_like(weight, size / 2), weight.detach().clone()
        step()
        skips.append(torch.equal(weight, before))
    return skips


@pytest.mark.parametrize("path", ["eager", "compiled"])
def test_spikes_are_skipped_as_the_formula_says(path):
    optimizer, step = on_path(path, SGD, parameters([(4,)]), skip_spikes=6.0, max_grad_norm=0.1)
    expected = skips_by_the_formula(sizes := sizes_with_spikes(), 6)
    assert [index for index, skip in enumerate(expected) if skip][:4] == [20, 100, 150, 240]
    assert skips_of(optimizer, step, sizes) == expected and not expected[-1]
    assert optimizer.skipped_steps == sum(expected)


@pytest.mark.parametrize("way", ["state dict", "copy"])
def test_a_resumed_run_remembers_the_recent_norms(way):
    optimizer, sizes = AdamW(parameters([(4,)]), skip_spikes=6.0), sizes_with_spikes()
    skips_of(optimizer, optimizer.step, sizes[:100])
    resumed = copy.deepcopy(optimizer)
    if way == "state dict":
        resumed = AdamW(resumed.param_groups[0]["params"], skip_spikes=6.0)
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    for each in (optimizer, resumed):
        assert skips_of(each, each.step, sizes[100:102]) == [True, False]
    assert_identical(snapshot(resumed), snapshot(optimizer))


@pytest.mark.parametrize(
    "options",
    [dict(skip_spikes=x) for x in (0, True, "6", torch.tensor(6.0))] + [dict(statistics="no")],
    ids=str,
)
def test_a_bad_value_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        AdamW(parameters(), **options)
