"""Curves: pure functions from the number of steps taken (0 at first) to a value.

The names, arguments and values are those of `cerebras.pytorch.optim.scheduler`.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Literal

from static_optim.rules.curve import Curve
from static_optim.schedules.arithmetic import (
    Number,
    choose,
    clamp,
    cosine,
    line,
    progress,
    whole_periods,
)


def _check_milestones(milestones: Sequence[int], pieces: int) -> None:
    if len(milestones) != pieces - 1:
        raise ValueError(f"{pieces} pieces need {pieces - 1} milestones, got {list(milestones)}")
    if list(milestones) != sorted(milestones):
        raise ValueError(f"milestones must be in increasing order, got {list(milestones)}")


@dataclass(frozen=True)
class Constant(Curve):
    """`val` for ever. `total_iters` is its length as a piece of a `Sequential`.

    >>> from static_optim import schedules
    >>> [round(schedules.Constant(0.1)(step), 4) for step in (0, 50)]
    [0.1, 0.1]
    """

    val: float
    total_iters: int | None = None

    def __call__(self, step: Number) -> Number:
        return self.val


@dataclass(frozen=True)
class Linear(Curve):
    """A straight line to `end_val`, which it then keeps.

    >>> from static_optim import schedules
    >>> [round(schedules.Linear(0.0, 1.0, total_iters=10)(step), 4) for step in (0, 5, 20)]
    [0.0, 0.5, 1.0]
    """

    initial_val: float
    end_val: float
    total_iters: int

    def __call__(self, step: Number) -> Number:
        return line(self.initial_val, self.end_val, progress(step, self.total_iters))


@dataclass(frozen=True)
class Polynomial(Curve):
    """`end_val + (initial_val - end_val) * (1 - step/total_iters)^power`, then `end_val`.

    >>> from static_optim import schedules
    >>> [round(schedules.Polynomial(1.0, 0.0, 10, power=2)(step), 4) for step in (0, 5, 20)]
    [1.0, 0.25, 0.0]
    """

    initial_val: float
    end_val: float
    total_iters: int
    power: float = 1.0

    def __call__(self, step: Number) -> Number:
        left = clamp(1 - progress(step, self.total_iters), 0.0)
        value = line(self.end_val, self.initial_val, left**self.power)
        return choose(step, step < self.total_iters, value, self.end_val)


@dataclass(frozen=True)
class CosineDecay(Curve):
    """Half a cosine wave to `end_val`, which it then keeps.

    >>> from static_optim import schedules
    >>> [round(schedules.CosineDecay(1.0, 0.0, 10)(step), 4) for step in (0, 5, 20)]
    [1.0, 0.5, 0.0]
    """

    initial_val: float
    end_val: float
    total_iters: int

    def __call__(self, step: Number) -> Number:
        return cosine(self.initial_val, self.end_val, progress(step, self.total_iters))


@dataclass(frozen=True)
class CosineAnnealing(Curve):
    """A cosine wave that reaches `eta_min` at `T_max`, and then rises again.

    >>> from static_optim import schedules
    >>> [round(schedules.CosineAnnealing(1.0, T_max=10)(step), 4) for step in (0, 10, 20)]
    [1.0, 0.0, 1.0]
    """

    initial_val: float
    T_max: int
    eta_min: float = 0.0

    _divisors = ("T_max",)

    def __call__(self, step: Number) -> Number:
        return cosine(self.initial_val, self.eta_min, step / self.T_max)


@dataclass(frozen=True)
class CosineAnnealingWarmRestarts(Curve):
    """Half a cosine wave, then `initial_val` and `eta_min` in turn, for `T_0` steps each.

    That is what Cerebras computes. For restarts that anneal, use torch's scheduler of this name.

    >>> from static_optim import schedules
    >>> curve = schedules.CosineAnnealingWarmRestarts(1.0, T_0=10)
    >>> [round(curve(step), 4) for step in (5, 15, 25)]
    [0.5, 1.0, 0.0]
    """

    initial_val: float
    T_0: int
    T_mult: Literal[1] = 1
    eta_min: float = 0.0

    _divisors = ("T_0",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.T_mult != 1:
            raise ValueError(f"T_mult must be 1, as on Cerebras, got {self.T_mult}")
        warnings.warn(
            "CosineAnnealingWarmRestarts follows Cerebras, where only the first period anneals. "
            "Later ones hold the initial value and eta_min in turn.",
            stacklevel=3,
        )

    def __call__(self, step: Number) -> Number:
        held = whole_periods(step, self.T_0) - 1
        return cosine(self.initial_val, self.eta_min, choose(step, held < 0, step / self.T_0, held))


@dataclass(frozen=True)
class Exponential(Curve):
    """`initial_val * decay_rate^(step/total_iters)`. `staircase` rounds the exponent down.

    >>> from static_optim import schedules
    >>> [round(schedules.Exponential(1.0, 10, decay_rate=0.5)(step), 4) for step in (0, 10, 20)]
    [1.0, 0.5, 0.25]
    """

    initial_val: float
    total_iters: int
    decay_rate: float
    staircase: bool = False

    _divisors = ("total_iters",)

    def __call__(self, step: Number) -> Number:
        periods = (
            whole_periods(step, self.total_iters) if self.staircase else step / self.total_iters
        )
        return self.initial_val * self.decay_rate**periods


@dataclass(frozen=True)
class InverseExponentialTimeDecay(Curve):
    """`initial_val / (1 + decay_rate * x)`, with `x = step^step_exponent / total_iters`.

    `staircase` rounds `x` down.

    >>> from static_optim import schedules
    >>> curve = schedules.InverseExponentialTimeDecay(1.0, 1, 10, decay_rate=1.0)
    >>> [round(curve(step), 4) for step in (0, 10, 30)]
    [1.0, 0.5, 0.25]
    """

    initial_val: float
    step_exponent: float
    total_iters: int
    decay_rate: float
    staircase: bool = False

    _divisors = ("total_iters",)

    def __call__(self, step: Number) -> Number:
        time = step**self.step_exponent
        periods = (
            whole_periods(time, self.total_iters) if self.staircase else time / self.total_iters
        )
        return self.initial_val / (1 + self.decay_rate * periods)


@dataclass(frozen=True)
class InverseSquareRootDecay(Curve):
    """`initial_val * scale / sqrt(max(step, warmup_steps))`.

    >>> from static_optim import schedules
    >>> [round(schedules.InverseSquareRootDecay(warmup_steps=4)(step), 4) for step in (0, 4, 16)]
    [0.5, 0.5, 0.25]
    """

    initial_val: float = 1.0
    scale: float = 1.0
    warmup_steps: int = 1

    _divisors = ("warmup_steps",)

    def __call__(self, step: Number) -> Number:
        return self.initial_val * self.scale / clamp(step, self.warmup_steps) ** 0.5


@dataclass(frozen=True)
class Step(Curve):
    """`initial_val`, multiplied by `gamma` every `step_size` steps.

    >>> from static_optim import schedules
    >>> [round(schedules.Step(1.0, step_size=10, gamma=0.1)(step), 4) for step in (9, 10, 20)]
    [1.0, 0.1, 0.01]
    """

    initial_val: float
    step_size: int
    gamma: float

    _divisors = ("step_size",)

    def __call__(self, step: Number) -> Number:
        return self.initial_val * self.gamma ** whole_periods(step, self.step_size)


@dataclass(frozen=True)
class MultiStep(Curve):
    """`initial_val`, multiplied by `gamma` at each milestone.

    >>> from static_optim import schedules
    >>> [round(schedules.MultiStep(1.0, 0.1, milestones=[5, 8])(step), 4) for step in (4, 5, 8)]
    [1.0, 0.1, 0.01]
    """

    initial_val: float
    gamma: float
    milestones: Sequence[int]

    def __call__(self, step: Number) -> Number:
        return self.initial_val * self.gamma ** sum(
            choose(step, step >= at, 1, 0) for at in self.milestones
        )


@dataclass(frozen=True)
class Multiplicative(Curve):
    """`initial_val * coefficient^step`.

    >>> from static_optim import schedules
    >>> [round(schedules.Multiplicative(1.0, 0.5)(step), 4) for step in (0, 1, 2)]
    [1.0, 0.5, 0.25]
    """

    initial_val: float
    coefficient: float

    def __call__(self, step: Number) -> Number:
        return self.initial_val * self.coefficient**step


@dataclass(frozen=True)
class Lambda(Curve):
    """`initial_val^2 * step/30 * 0.95^step`: the fixed curve that Cerebras has under this name.

    For a curve of your own, give `Scheduler` any function of the step.

    >>> from static_optim import schedules
    >>> [round(schedules.Lambda(1.0)(step), 4) for step in (0, 1, 20)]
    [0.0, 0.0317, 0.239]
    """

    initial_val: float

    def __call__(self, step: Number) -> Number:
        return self.initial_val**2 * step / 30 * 0.95**step


@dataclass(frozen=True)
class PiecewiseConstant(Curve):
    """Each of `vals` in turn, changing at the milestones.

    >>> from static_optim import schedules
    >>> [round(schedules.PiecewiseConstant([1.0, 0.3], [5])(step), 4) for step in (4, 5)]
    [1.0, 0.3]
    """

    vals: Sequence[float]
    milestones: Sequence[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_milestones(self.milestones, len(self.vals))

    def __call__(self, step: Number) -> Number:
        value = self.vals[0]
        for at, later in zip(self.milestones, self.vals[1:], strict=True):
            value = choose(step, step >= at, later, value)
        return value


@dataclass(frozen=True)
class Cyclic(Curve):
    """Triangles from `base_val` up to `max_val` (Smith, arXiv 1506.01186).

    Their height halves each cycle under "triangular2", and shrinks by `gamma` each step under
    "exp_range".

    >>> from static_optim import schedules
    >>> [round(schedules.Cyclic(0.0, 1.0, step_size_up=10)(step), 4) for step in (5, 10, 20)]
    [0.5, 1.0, 0.0]
    """

    base_val: float
    max_val: float
    step_size_up: int = 2000
    step_size_down: int | None = None
    mode: Literal["triangular", "triangular2", "exp_range"] = "triangular"
    gamma: float = 1.0

    _divisors = ("step_size_up",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mode not in ("triangular", "triangular2", "exp_range"):
            raise ValueError(f"mode must be triangular, triangular2 or exp_range, got {self.mode}")

    def __call__(self, step: Number) -> Number:
        up = self.step_size_up
        down = up if self.step_size_down is None else self.step_size_down
        cycle = whole_periods(step, up + down)
        position = step - cycle * (up + down)
        height = choose(step, position <= up, position / up, 1 - (position - up) / max(1, down))
        if self.mode == "triangular2":
            height = height * 0.5**cycle
        elif self.mode == "exp_range":
            height = height * self.gamma**step
        return line(self.base_val, self.max_val, height)


@dataclass(frozen=True)
class OneCycle(Curve):
    """Up to `max_val`, then down to `initial_val / final_div_factor` (arXiv 1708.07120).

    `three_phase` passes through `initial_val` on the way down. Past `total_steps` the last phase
    carries on, but never below 0.

    >>> from static_optim import schedules
    >>> [round(schedules.OneCycle(0.1, 1.0, total_steps=100)(step), 4) for step in (0, 29, 99)]
    [0.1, 1.0, 0.0]
    """

    initial_val: float
    max_val: float
    total_steps: int = 1000
    pct_start: float = 0.3
    final_div_factor: float = 1e4
    three_phase: bool = False
    anneal_strategy: Literal["cos", "linear"] = "cos"

    _divisors = ("total_steps", "final_div_factor")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"anneal_strategy must be cos or linear, got {self.anneal_strategy}")
        if self.pct_start > 1:
            raise ValueError(f"pct_start must be at most 1, got {self.pct_start}")

    def __call__(self, step: Number) -> Number:
        peak = self.pct_start * self.total_steps - 1
        corners = [(0.0, self.initial_val), (peak, self.max_val)]
        if self.three_phase:
            corners.append((2 * peak, self.initial_val))
        corners.append((self.total_steps - 1, self.initial_val / self.final_div_factor))

        shape, value = cosine if self.anneal_strategy == "cos" else line, None
        for (start, start_val), (end, end_val) in pairwise(corners):
            own = shape(start_val, end_val, (step - start) / (end - start) if end != start else 1.0)
            value = own if value is None else choose(step, step > start, own, value)
        return clamp(value, 0.0)


@dataclass(frozen=True)
class Sequential(Curve):
    """One curve after another, each from its own step 0.

    Without `milestones`, each curve but the last runs for its `total_iters`.

    >>> from static_optim.schedules import Constant, Linear, Sequential
    >>> [Sequential([Linear(0.0, 1.0, 10), Constant(0.3)])(step) for step in (5, 10)]
    [0.5, 0.3]
    """

    curves: Sequence[Curve]
    milestones: Sequence[int] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.curves:
            raise ValueError("a sequence needs at least one curve")
        if not self.milestones:
            lengths = []
            for curve in self.curves[:-1]:
                if (length := getattr(curve, "total_iters", None)) is None:
                    raise ValueError(f"{curve} has no total_iters, so milestones are needed")
                lengths.append(length)
            object.__setattr__(self, "milestones", tuple(accumulate(lengths)))
        _check_milestones(self.milestones, len(self.curves))

    def __call__(self, step: Number) -> Number:
        # Each piece is asked only for steps of its own, where it is sure to have a value.
        value = None
        for curve, start, end in zip(
            self.curves, (0, *self.milestones), (*self.milestones, None), strict=True
        ):
            own = curve(clamp(step, start, end) - start)
            value = own if value is None else choose(step, step >= start, own, value)
        return value


@dataclass(frozen=True)
class Chained(Curve):
    """The first curve, times each of the others divided by its `initial_val`.

    >>> from static_optim.schedules import Chained, Linear, Step
    >>> Chained([Linear(0.0, 1.0, 10), Step(1.0, 5, 0.5)])(5)
    0.25
    """

    curves: Sequence[Curve]

    def __post_init__(self) -> None:
        if not self.curves:
            raise ValueError("a chain needs at least one curve")
        for curve in self.curves[1:]:
            if not getattr(curve, "initial_val", 0):
                raise ValueError(f"a chain divides by the initial value, and {curve} has none or 0")

    def __call__(self, step: Number) -> Number:
        first, *others = self.curves
        return first(step) * math.prod(curve(step) / vars(curve)["initial_val"] for curve in others)


@dataclass(frozen=True)
class ScalePerParam(Curve):
    """`curve` times each group's "adjust_learning_rate", as muP needs.

    >>> from static_optim.schedules import Constant, ScalePerParam
    >>> ScalePerParam(Constant(0.1)).factor({"adjust_learning_rate": 0.5})
    0.5
    """

    curve: Curve

    def __call__(self, step: Number) -> Number:
        return self.curve(step)

    def factor(self, group: Mapping[str, Any]) -> float:
        return group.get("adjust_learning_rate", 1.0)
