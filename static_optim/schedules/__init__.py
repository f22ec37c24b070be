"""Learning-rate and weight-decay schedules, with the values of `cerebras.pytorch`'s.

A curve maps the number of steps taken to a value. A `Scheduler` applies curves to an optimizer:

    warmup = Linear(0.0, 3e-4, total_iters=100)
    decay = CosineDecay(3e-4, 3e-5, total_iters=900)
    scheduler = Scheduler(optimizer, lr=Sequential([warmup, decay]))
"""

from static_optim.schedules.curves import (
    Chained,
    Constant,
    CosineAnnealing,
    CosineAnnealingWarmRestarts,
    CosineDecay,
    Curve,
    Cyclic,
    Exponential,
    InverseExponentialTimeDecay,
    InverseSquareRootDecay,
    Lambda,
    Linear,
    Multiplicative,
    MultiStep,
    OneCycle,
    PiecewiseConstant,
    Polynomial,
    ScalePerParam,
    Sequential,
    Step,
)
from static_optim.schedules.scheduler import Scheduler

__all__ = [
    "Chained",
    "Constant",
    "CosineAnnealing",
    "CosineAnnealingWarmRestarts",
    "CosineDecay",
    "Curve",
    "Cyclic",
    "Exponential",
    "InverseExponentialTimeDecay",
    "InverseSquareRootDecay",
    "Lambda",
    "Linear",
    "MultiStep",
    "Multiplicative",
    "OneCycle",
    "PiecewiseConstant",
    "Polynomial",
    "ScalePerParam",
    "Scheduler",
    "Sequential",
    "Step",
]
