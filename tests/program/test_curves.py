"""A curve given as a setting is worked out on the device, from `global_step`."""

import pytest
import torch
from torch import nn

import static_optim
from static_optim import ASGD, SGD, AdamW, Hybrid, Lamb, Muon, Rprop, Sinkhorn, schedules
from static_optim.schedules import CosineDecay, Curve, Linear
from tests.curves import CURVES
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


def train(optimizer, step, seeds, after=lambda: None):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for seed in seeds:
        set_gradients(params, seed)
        step()
        after()
    return snapshot(optimizer)


def test_every_kind_is_among_the_samples():
    kinds = {getattr(schedules, name) for name in schedules.__all__}
    assert kinds - set(map(type, CURVES)) == {Curve, schedules.Scheduler}


@pytest.mark.parametrize("path", [*PATHS, "auto"])
def test_every_curve_gives_the_values_that_it_gives_the_host(path):
    params = [nn.Parameter(torch.zeros(1, device=DEVICE)) for _ in CURVES]
    groups = [
        dict(params=[p], lr=c, adjust_learning_rate=3) for p, c in zip(params, CURVES, strict=True)
    ]
    optimizer = SGD(groups, backend={"eager": "plain", "triton": "triton"}.get(path, "auto"))
    step, counter = (
        compile_counted(optimizer.step, "eager") if path == "compiled" else (optimizer.step, None)
    )
    for index in range(14):
        for param in params:
            param.data.zero_()
            param.grad = -torch.ones_like(param)
        step()
        expected = [curve(index) for curve in CURVES[:-1]] + [3 * CURVES[-1](index)]
        assert [param.item() for param in params] == pytest.approx(expected, rel=1e-6, abs=1e-12)
    assert counter is None or counter.frame_count == 1


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("algorithm", [ASGD, Lamb, Muon, Rprop])
def test_it_is_what_a_scheduler_would_write(algorithm, path):
    rate = CosineDecay(0.1, 0.01, 3)
    reference, step = on_path(path, algorithm, parameters(), lr=rate(0))
    expected = train(reference, step, range(4), schedules.Scheduler(reference, lr=rate).step)
    torch.testing.assert_close(
        train(*on_path(path, algorithm, parameters(), lr=rate), range(4)), expected
    )


def test_a_beta_and_a_momentum_that_starts_at_zero():
    curve = Linear(0.0, 0.9, 3)
    for name, key, setting in (
        ("AdamW", "betas", lambda x: (x, 0.99)),
        ("SGD", "momentum", lambda x: x),
    ):
        ours = getattr(static_optim, name)(parameters(), lr=0.1, **{key: setting(curve)})
        theirs = getattr(torch.optim, name)(parameters(), lr=0.1)
        train(ours, ours.step, range(4))
        for seed in range(4):
            theirs.param_groups[0][key] = setting(curve(seed))
            set_gradients(theirs.param_groups[0]["params"], seed)
            theirs.step()
        torch.testing.assert_close(ours.param_groups[0]["params"], theirs.param_groups[0]["params"])


def test_hybrid_gives_it_to_each_algorithm():
    def run(rate, scheduled):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5)).to(DEVICE)
        optimizer = Hybrid(model, lr=rate(0) if scheduled else rate)
        after = schedules.Scheduler(optimizer, lr=rate).step if scheduled else lambda: None
        return train(optimizer, optimizer.step, range(3), after)

    rate = Linear(0.1, 0.0, 4)
    torch.testing.assert_close(run(rate, False), run(rate, True))


def test_it_resumes_without_compiling_again_and_waits_at_a_skipped_step():
    def build():
        return AdamW(
            parameters(), Linear(0.1, 0.0, 6), (Linear(0.8, 0.9, 6), 0.99), skip_nonfinite=True
        )

    whole, resumed = build(), build()
    start = train(whole, whole.step, range(3))
    saved = through_a_file(whole.state_dict())
    expected = train(whole, whole.step, range(3, 6))

    step, counter = compile_counted(resumed.step)
    train(resumed, step, [9])
    resumed.load_state_dict(saved)
    for param, held in zip(params := resumed.param_groups[0]["params"], start, strict=False):
        param.data.copy_(held["weight"])
    set_gradients(params, 0, torch.inf)
    step()
    torch.testing.assert_close(train(resumed, step, range(3, 6)), expected)
    assert counter.frame_count == 1


def test_a_checkpoint_with_a_curve_needs_one_and_one_with_a_number_leaves_it():
    rate = Linear(0.1, 0.0, 6)
    with_curve, with_number = AdamW(parameters(), lr=rate), AdamW(parameters(), lr=0.5)
    with pytest.raises(ValueError, match="lr follows the curve Linear"):
        with_number.load_state_dict(with_curve.state_dict())
    with_curve.load_state_dict(with_number.state_dict())
    assert with_curve.param_groups[0]["lr"] is rate


@pytest.mark.parametrize("path", PATHS)
def test_a_users_curve_and_a_change_of_curve(path):
    class Harmonic(Curve):
        def __init__(self, scale):
            self.scale = scale

        def __call__(self, step):
            return self.scale / (1 + step)

    param = nn.Parameter(torch.zeros(1, device=DEVICE))
    param.grad = -torch.ones_like(param)
    optimizer, step = on_path(path, SGD, [param], lr=Harmonic(1))
    for rate in (Harmonic(1), Harmonic(4), 8.0):
        optimizer.param_groups[0]["lr"] = rate
        step()
    assert_identical(param.item(), 1 + 2 + 8.0)


def test_a_curve_outside_the_settings_range_is_refused():
    with pytest.raises(ValueError, match=r"betas\[0\]'s curve at step 0 must be"):
        AdamW(parameters(), betas=(Linear(1.5, 0.9, 6), 0.99))
    with pytest.raises(ValueError, match="weight_decay must be 0"):
        Sinkhorn([dict(params=parameters(), weight_decay=Linear(0.0, 0.1, 6))])
