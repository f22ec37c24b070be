import math

import pytest
import torch

from static_optim import schedules as s
from static_optim.schedules import Scheduler

lr_scheduler = torch.optim.lr_scheduler


def sgd(*groups, lr=0.5):
    groups = [{"params": [torch.zeros(1, requires_grad=True)], **g} for g in groups or [{}]]
    return torch.optim.SGD(groups, lr=lr, weight_decay=0.25)


def values(optimizer, key="lr"):
    return [group[key] for group in optimizer.param_groups]


def trace(scheduler, steps):
    seen = []
    for _ in range(steps):
        seen.append(scheduler.get_last_lr()[0])
        scheduler.optimizer.step()
        scheduler.step()
    return seen


@pytest.mark.parametrize(
    ("curve", "stock", "arguments"),
    [
        (s.Linear(0.5, 0.1, 10), lr_scheduler.LinearLR, (1.0, 0.2, 10)),
        (s.Polynomial(0.5, 0.0, 10, power=2), lr_scheduler.PolynomialLR, (10, 2)),
        (s.CosineAnnealing(0.5, 7, 0.1), lr_scheduler.CosineAnnealingLR, (7, 0.1)),
        (s.Exponential(0.5, 1, 0.9), lr_scheduler.ExponentialLR, (0.9,)),
        (s.Multiplicative(0.5, 0.9), lr_scheduler.ExponentialLR, (0.9,)),
        (s.Step(0.5, 3, 0.7), lr_scheduler.StepLR, (3, 0.7)),
        (s.MultiStep(0.5, 0.3, [2, 9]), lr_scheduler.MultiStepLR, ([2, 9], 0.3)),
        (s.Cyclic(0.1, 0.5, 3, 4), lr_scheduler.CyclicLR, (0.1, 0.5, 3, 4)),
        (
            s.Cyclic(0.1, 0.5, 3, 4, "triangular2"),
            lr_scheduler.CyclicLR,
            (0.1, 0.5, 3, 4, "triangular2"),
        ),
        (s.OneCycle(0.02, 0.5, 20), lr_scheduler.OneCycleLR, (0.5, 20)),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, s.Curve) else "",
)
def test_curve_matches_its_counterpart_in_torch(curve, stock, arguments):
    expected = trace(stock(sgd(), *arguments), 19)
    assert trace(Scheduler(sgd(), lr=curve), 19) == pytest.approx(expected, rel=1e-12, abs=1e-15)


@pytest.mark.parametrize(
    ("curve", "points"),
    [
        (s.CosineDecay(3, 1, 10), {0: 3, 5: 2, 10: 1, 15: 1}),
        (s.InverseSquareRootDecay(2, 3, 4), {0: 3, 4: 3, 36: 1}),
        (s.InverseExponentialTimeDecay(6, 2, 4, 0.5, staircase=True), {1: 6, 2: 4, 3: 3}),
        (s.PiecewiseConstant([3, 2, 1], [2, 4]), {1: 3, 2: 2, 3: 2, 4: 1, 99: 1}),
        (
            s.Sequential([s.Linear(0, 4, 4), s.Constant(9, 2), s.Linear(2, 0, 2)]),
            {3: 3, 4: 9, 7: 1},
        ),
        (s.Sequential([s.Linear(0, 4, 0), s.CosineDecay(4, 0, 2)]), {0: 4, 1: 2}),
        (s.Sequential([s.Step(8, 1, 0.5), s.Constant(7)], milestones=[3]), {2: 2, 3: 7}),
        (s.Chained([s.Constant(8), s.Step(2, 1, 0.5)]), {0: 8, 2: 2}),
        (s.OneCycle(1, 2, 10, pct_start=0.1, anneal_strategy="linear"), {0: 2, 50: 0}),
    ],
)
def test_curve_passes_through(curve, points):
    assert {step: curve(step) for step in points} == pytest.approx(points)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: s.Linear(0, -1, 10), "end_val must be finite and at least 0"),
        (lambda: s.Constant(math.nan), "val must be finite"),
        (lambda: s.Step(1, 0, 0.5), "step_size must be greater than 0"),
        (lambda: s.PiecewiseConstant([1, 2], [3, 4]), "2 pieces need 1 milestones"),
        (lambda: s.PiecewiseConstant([1, 2, 3], [4, 3]), "increasing order"),
        (lambda: s.Sequential([s.Constant(1), s.Constant(2)]), "has no total_iters"),
        (lambda: s.Chained([s.Constant(1), s.Linear(0, 1, 5)]), "divides by the initial value"),
        (lambda: s.Cyclic(0, 1, mode="triangle"), "mode must be"),
    ],
)
def test_bad_curve_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_tags_select_groups_and_the_rest_keep_their_values():
    optimizer = sgd({"tags": "a"}, {"tags": ["a", "b"]}, {"tags": {"c"}}, {})
    scheduler = Scheduler(
        optimizer, lr={"a": s.Linear(0, 1, 4), None: s.Constant(3)}, weight_decay={"b": math.sqrt}
    )
    scheduler.step()
    assert values(optimizer) == scheduler.get_last_lr() == [0.25, 0.25, 0.5, 3]
    assert values(optimizer, "weight_decay") == [0.25, 1, 0.25, 0.25]
    assert all(type(lr) is float for lr in values(optimizer))


def test_only_scale_per_param_applies_a_groups_scale():
    optimizer = sgd({"adjust_learning_rate": 0.25}, {})
    Scheduler(optimizer, lr=s.ScalePerParam(s.Constant(2)), weight_decay=s.Constant(4))
    assert values(optimizer) == [0.5, 2]
    assert values(optimizer, "weight_decay") == [4, 4]


def test_a_group_added_later_joins_the_schedule():
    optimizer = sgd()
    scheduler = Scheduler(optimizer, lr=s.Linear(0, 1, 4))
    optimizer.add_param_group({"params": [torch.zeros(1, requires_grad=True)]})
    scheduler.step()
    assert values(optimizer) == [0.25, 0.25]


def test_it_can_follow_a_stock_scheduler_in_torchs_sequence():
    optimizer = sgd()
    parts = [lr_scheduler.ConstantLR(optimizer, 0.5), Scheduler(optimizer, lr=s.Linear(4, 0, 4))]
    sequence = lr_scheduler.SequentialLR(optimizer, parts, milestones=[2])
    assert trace(sequence, 5) == [0.25, 0.25, 4, 3, 2]


def test_loading_sets_the_values_at_once(tmp_path):
    def build():
        return Scheduler(sgd(), lr=s.CosineDecay(1, 0, 9), weight_decay=s.Linear(0, 1, 8))

    first, second = build(), build()
    trace(first, 4)
    torch.save(first.state_dict(), tmp_path / "scheduler.pt")
    second.load_state_dict(torch.load(tmp_path / "scheduler.pt", weights_only=True))
    assert values(second.optimizer, "weight_decay") == [0.5]
    assert trace(second, 4) == trace(first, 4)
    with pytest.raises(ValueError, match="last_epoch"):
        second.load_state_dict(second.optimizer.state_dict())


@pytest.mark.parametrize(
    ("schedule", "error", "message"),
    [
        ({"z": s.Constant(1)}, ValueError, r"no parameter group has the tags \['z'\]"),
        ({"a": s.Constant(1), "b": s.Constant(2)}, ValueError, "different curves"),
        (0.1, TypeError, "must be a function of the step"),
        (lambda step: -1, ValueError, "gives -1.0 at step 0"),
    ],
)
def test_bad_schedule_changes_nothing(schedule, error, message):
    optimizer = sgd({"tags": ["a", "b"]})
    with pytest.raises(error, match=message):
        Scheduler(optimizer, lr=s.Constant(9), weight_decay=schedule)
    assert (values(optimizer), values(optimizer, "weight_decay")) == ([0.5], [0.25])
