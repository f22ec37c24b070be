"""Every schedule, read from a config, against cerebras.pytorch's scheduler of the same name."""

import inspect

import cerebras.pytorch as cstorch
import pytest
import torch

import static_optim

STEPS = 45
# In the names of the weight-decay schedulers, which the lr ones spell differently.
CASES = [
    ("Constant", {"val": 0.3}),
    ("Linear", {"initial_val": 0.0, "end_val": 0.3, "total_iters": 20}),
    ("Linear", {"initial_val": 0.3, "end_val": 0.1, "total_iters": 10, "cycle": True}),
    ("Polynomial", {"initial_val": 0.3, "end_val": 0.01, "total_iters": 20, "power": 2.5}),
    ("CosineDecay", {"initial_val": 0.3, "end_val": 0.01, "total_iters": 20}),
    ("CosineAnnealing", {"initial_val": 0.3, "T_max": 13, "eta_min": 0.02}),
    ("CosineAnnealingWarmRestarts", {"initial_val": 0.3, "T_0": 9, "eta_min": 0.02}),
    *(
        (
            name,
            {"initial_val": 0.3, "total_iters": 7, "decay_rate": 0.6, "staircase": stair, **more},
        )
        for name, more in [
            ("Exponential", {}),
            ("InverseExponentialTimeDecay", {"step_exponent": 2}),
        ]
        for stair in (False, True)
    ),
    ("InverseSquareRootDecay", {}),
    ("InverseSquareRootDecay", {"initial_val": 0.3, "scale": 2.0, "warmup_steps": 9}),
    ("Step", {"initial_val": 0.3, "step_size": 7, "gamma": 0.5}),
    ("MultiStep", {"initial_val": 0.3, "gamma": 0.5, "milestones": [4, 4, 19]}),
    ("Multiplicative", {"initial_val": 0.3, "coefficient": 0.9}),
    ("Lambda", {"initial_val": 0.3}),
    ("PiecewiseConstant", {"vals": [0.3, 0.2, 0.1], "milestones": [5, 21]}),
    ("Cyclic", {"base_val": 0.1, "max_val": 0.3, "step_size_up": 4}),
    *(
        (
            "Cyclic",
            {"base_val": 0.1, "max_val": 0.3, "step_size_up": 4, "step_size_down": 7, **mode},
        )
        for mode in ({"mode": "triangular2"}, {"mode": "exp_range", "gamma": 0.95})
    ),
    ("OneCycle", {"initial_val": 0.02, "max_val": 0.3, "total_steps": 35}),
    ("OneCycle", {"initial_val": 0.02, "max_val": 0.3, "total_steps": 45, "three_phase": True}),
    (
        "OneCycle",
        {"initial_val": 0.02, "max_val": 0.3, "total_steps": 45, "anneal_strategy": "linear"},
    ),
    (
        "Sequential",
        {
            "schedulers": [
                ("Linear", {"initial_val": 0.0, "end_val": 0.3, "total_iters": 5}),
                ("Constant", {"val": 0.25, "total_iters": 1}),
                ("CosineDecay", {"initial_val": 0.2, "end_val": 0.1, "total_iters": 10}),
                ("Step", {"initial_val": 0.08, "step_size": 7, "gamma": 0.5}),
            ],
            "milestones": [5, 6, 16],
        },
    ),
    (
        "Chained",
        {
            "schedulers": [
                ("Linear", {"initial_val": 0.0, "end_val": 0.3, "total_iters": 5}),
                ("Step", {"initial_val": 0.08, "step_size": 7, "gamma": 0.5}),
            ]
        },
    ),
    ("ScalePerParam", {"scheduler": ("Multiplicative", {"initial_val": 0.3, "coefficient": 0.9})}),
]
LR_KEYS = {
    "val": "learning_rate",
    "vals": "learning_rates",
    "initial_val": "initial_learning_rate",
    "end_val": "end_learning_rate",
    "base_val": "base_lr",
    "max_val": "max_lr",
}
MODULES = {"LR": cstorch.optim.lr_scheduler, "WD": cstorch.optim.weight_decay_scheduler}

pytestmark = pytest.mark.filterwarnings("ignore:.*Cerebras")


def spell(case, suffix, build):
    """Calls `build(name, arguments)` on a case and on those nested in it."""
    name, arguments = case
    arguments = {LR_KEYS.get(k, k) if suffix == "LR" else k: v for k, v in arguments.items()}
    if "scheduler" in arguments:
        arguments["scheduler"] = spell(arguments["scheduler"], suffix, build)
    if "schedulers" in arguments:
        arguments["schedulers"] = [spell(one, suffix, build) for one in arguments["schedulers"]]
    return build(name + suffix if hasattr(MODULES[suffix], name + suffix) else name, arguments)


def pair(case, suffix):
    """Cerebras's scheduler and ours, each on two groups, the first with a scale of 1/4."""
    model = torch.nn.ModuleDict({n: torch.nn.Linear(1, 1, bias=False) for n in ("embedding", "b")})
    first, second = model.parameters()
    scales = {"adjust_learning_rate": {"embedding": 0.25}} if case[0] == "ScalePerParam" else {}
    groups = [{"params": [first], "adjust_learning_rate": 0.25}, {"params": [second]}]
    optimizer = cstorch.optim.SGD(groups, lr=1.0)

    def construct(name, arguments):
        leading = [] if name.startswith("Chained") else [optimizer]
        return getattr(MODULES[suffix], name)(*leading, **arguments)

    block = spell(case, suffix, lambda name, arguments: {name: arguments})
    config = {"optimizer": {"SGD": {"lr": 1.0, **scales}}, "schedulers": [block]}
    return spell(case, suffix, construct), static_optim.from_config(config, model)[1]


def values(scheduler, suffix):
    key = "lr" if suffix == "LR" else "weight_decay"
    return [float(group[key]) for group in scheduler.optimizer.param_groups]


@pytest.mark.parametrize("suffix", MODULES)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_values_match_at_every_step(cpu_backend, case, suffix):
    theirs, ours = pair(case, suffix)
    for step in range(STEPS):
        expected = values(theirs, suffix)
        assert values(ours, suffix) == pytest.approx(expected, rel=1e-5, abs=1e-7), step
        theirs.step()
        ours.step()


@pytest.mark.parametrize("suffix", MODULES)
def test_the_cases_cover_every_scheduler_that_cerebras_has(suffix):
    module = MODULES[suffix]
    concrete = {
        name
        for name, cls in inspect.getmembers(module, inspect.isclass)
        if cls.__module__ == module.__name__ and not inspect.isabstract(cls)
    }
    covered = {spell(case, suffix, lambda name, _: name) for case in CASES}
    assert concrete - covered <= {"ChainedScheduler"}  # Another name for ChainedLR.


def test_scheduler_resumes_from_a_cerebras_checkpoint(cpu_backend):
    theirs, ours = pair(next(case for case in CASES if case[0] == "Sequential"), "LR")
    for _ in range(9):
        theirs.step()
    ours.load_state_dict(theirs.state_dict())
    assert values(ours, "LR") == pytest.approx(values(theirs, "LR"))
