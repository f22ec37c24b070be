"""One of each kind of curve, with its corners within the first 14 steps."""

import warnings

from static_optim import schedules as s

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CURVES = [
        s.Constant(0.3),
        s.Linear(0.0, 0.5, 7),
        s.Polynomial(0.5, 0.1, 7, power=1.5),
        s.CosineDecay(0.5, 0.1, 7),
        s.CosineAnnealing(0.5, 5, 0.1),
        s.CosineAnnealingWarmRestarts(0.5, 3, eta_min=0.1),
        s.Exponential(0.5, 3, 0.7, staircase=True),
        s.InverseExponentialTimeDecay(0.5, 1.0, 3, 0.7, staircase=True),
        s.InverseSquareRootDecay(0.5, 2.0, 4),
        s.Step(0.5, 3, 0.7),
        s.MultiStep(0.5, 0.7, [2, 5]),
        s.Multiplicative(0.5, 0.9),
        s.Lambda(0.9),
        s.PiecewiseConstant([0.5, 0.1, 0.3], [2, 5]),
        s.Cyclic(0.1, 0.5, 2, 3, mode="triangular2"),
        s.OneCycle(0.1, 0.5, 12, three_phase=True),
        s.Sequential([s.Linear(0.0, 0.5, 3), s.Polynomial(0.5, 0.1, 7, power=0.5)]),
        s.Chained([s.Linear(0.1, 0.5, 7), s.Step(0.5, 3, 0.7)]),
        s.ScalePerParam(s.Linear(0.1, 0.5, 7)),
    ]
