"""Optimizers built from a config against cerebras.pytorch's of the same name."""

import inspect

import cerebras.pytorch as cstorch
import pytest
import torch
from torch import nn

import static_optim
from static_optim.algorithms import exported
from tests.namesakes import assert_same, copy_weights, parameters, train, weights

# Their NAdam has a stray momentum factor, and their Muon never stores its momentum.
NOT_REFERENCES = {"NAdam", "Muon"}
SETTINGS = {
    "Adadelta": [{"rho": 0.8, "eps": 1e-4, "weight_decay": 0.1, "maximize": True}],
    "Adafactor": [
        {"eps": (1e-2, 2.0), "decay_rate": -0.6, "weight_decay": 0.1},
        {"scale_parameter": False, "weight_decay": 0.1, "lr": 0.5},
    ],
    "Adagrad": [{"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}],
    "Adam": [{"betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.1, "amsgrad": True}],
    "AdamW": [
        {"betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.1, "amsgrad": True},
        {"correct_bias": False, "weight_decay": 0.1},
    ],
    "Adamax": [{"betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.1, "maximize": True}],
    "ASGD": [{"lambd": 0.1, "t0": 2, "weight_decay": 0.1}],
    "Lamb": [{"eps": 1e-2, "weight_decay": 0.1}, {"adam": True}],
    "Lion": [{"betas": (0.8, 0.9), "weight_decay": 0.1}],
    "RAdam": [{"betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.1}],
    "RMSprop": [{"alpha": 0.9, "weight_decay": 0.1, "momentum": 0.8, "centered": True}],
    "Rprop": [{"etas": (0.3, 1.7), "step_sizes": (2e-3, 3e-2)}],
    "SGD": [{"momentum": 0.9, "dampening": 0.3}, {"momentum": 0.9, "nesterov": True}],
}
CASES = [
    pytest.param(name, {"lr": 0.01, **settings}, id=f"{name}-{index}")
    for name, variations in SETTINGS.items()
    for index, settings in enumerate([{}, *variations])
]
# The first has a norm over 10, which Cerebras's Lamb caps.
SHAPES = {"weight": (12, 16), "bias": (6,), "scalar_bias": (), "stacked_bias": (2, 3, 4)}

pytestmark = pytest.mark.usefixtures("cpu_backend")


def from_config(config):
    model = nn.ParameterDict(list(zip(SHAPES, parameters(shapes=SHAPES.values()), strict=True)))
    return static_optim.from_config(config, model)


def reference(name, settings):
    """What ModelZoo builds: one group with weight decay, and one of the biases without."""
    weight, *biases = parameters(shapes=SHAPES.values())
    decayed = {"params": [weight], "weight_decay": settings.get("weight_decay", 0.0)}
    return getattr(cstorch.optim, name)(
        [decayed, {"params": biases, "weight_decay": 0.0}], **settings
    )


def test_the_cases_cover_every_optimizer():
    classes = {name for name in cstorch.optim.__all__ if name[0].isupper()} - {"Optimizer"}
    assert classes == SETTINGS.keys() | NOT_REFERENCES


@pytest.mark.parametrize("name", [*SETTINGS, *sorted(NOT_REFERENCES)])
def test_a_config_may_spell_out_every_default_of_theirs(name):
    _, *arguments = inspect.signature(getattr(cstorch.optim, name)).parameters.values()
    spelled = {argument.name: argument.default for argument in arguments} | {"lr": 0.01}
    model = nn.Linear(2, 2, bias=False)
    short, full = (
        static_optim.from_config({name: one}, model)[0] for one in ({"lr": 0.01}, spelled)
    )
    assert short.defaults == full.defaults


@pytest.mark.parametrize("gradient_scale", [1.0, 1e-7])
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_config_follows_cerebras(name, settings, gradient_scale):
    ours, theirs = from_config({name: settings})[0], reference(name, settings)
    for optimizer in (ours, theirs):
        # Their ASGD and Rprop start from the constructor's rate, and ours from the first step's.
        train(optimizer, range(12), gradient_scale, steady_steps=2)
    assert_same(ours, theirs)


def test_tiny_gradients_tell_the_two_forms_of_adamw_apart():
    settings = {"lr": 0.01, "eps": 1e-6, "weight_decay": 0.0}
    torchs_form, theirs = from_config({"StaticAdamW": settings})[0], reference("AdamW", settings)
    for optimizer in (torchs_form, theirs):
        train(optimizer, range(12), 1e-7)
    assert (weights(torchs_form)[0] - weights(theirs)[0]).abs().max() > 1e-3


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_whole_recipe_follows_cerebras(name):
    rate = {"initial_learning_rate": 0.05, "end_learning_rate": 0.01, "total_iters": 8}
    decay = {"initial_val": 0.1, "end_val": 0.5, "total_iters": 8}
    ours, scheduler = from_config(
        {
            "optimizer": {name: {"eps": 1e-2}},
            "schedulers": [{"CosineDecayLR": rate}, {"LinearWD": decay}],
            "precision": {"max_gradient_norm": 1.0},
        }
    )
    theirs = reference(name, {"eps": 1e-2})
    schedulers = [
        scheduler,
        cstorch.optim.lr_scheduler.CosineDecayLR(theirs, **rate),
        cstorch.optim.weight_decay_scheduler.LinearWD(theirs, **decay),
    ]
    generator = torch.Generator().manual_seed(0)
    for _ in range(12):
        for mine, other in zip(weights(ours), weights(theirs), strict=True):
            mine.grad = torch.randn(mine.shape, generator=generator)
            other.grad = mine.grad.clone()
        nn.utils.clip_grad_norm_(weights(theirs), 1.0)
        for one in (ours, theirs, *schedulers):
            one.step()
    assert_same(ours, theirs)


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_continues_from_a_cerebras_checkpoint(name, settings, tmp_path):
    theirs = reference(name, settings)
    train(theirs, range(7))
    cstorch.save({"optimizer": theirs.state_dict()}, str(tmp_path / "checkpoint.mdl"))
    # Ours starts with torch's arithmetic, so the form must come from the checkpoint.
    ours = from_config({f"Static{name}": {"lr": 1.0}})[0]
    copy_weights(theirs, ours)
    ours.load_state_dict(cstorch.load(str(tmp_path / "checkpoint.mdl"))["optimizer"])
    for optimizer in (ours, theirs):
        train(optimizer, range(7, 14))
    assert_same(ours, theirs)


def test_a_schedulers_tensors_load_as_plain_numbers(tmp_path):
    theirs = reference("AdamW", {})
    cstorch.optim.lr_scheduler.ConstantLR(theirs, 0.25)
    cstorch.save(theirs.state_dict(), str(tmp_path / "checkpoint.mdl"))
    ours = from_config({"AdamW": {"lr": 1.0}})[0]
    ours.load_state_dict(cstorch.load(str(tmp_path / "checkpoint.mdl")))
    assert [(type(group["lr"]), group["lr"]) for group in ours.param_groups] == [(float, 0.25)] * 2


@pytest.mark.parametrize("steps", [1, 1000, 50_000, 200_000])
def test_step_count_is_recovered_from_powers_of_beta(steps):
    checkpoint = reference("AdamW", {}).state_dict()
    for state in checkpoint["state"].values():
        for key in ("beta1_power", "beta2_power"):
            state[key] = state[key].expand(steps + 1).numpy().cumprod()[-1].item()
    ours = from_config({"AdamW": {"lr": 1.0}})[0]
    ours.load_state_dict(checkpoint)
    # 0.999^t underflows near t = 87,300, long after the correction has become exactly 1.
    assert ours.global_step.item() == steps or 87_000 < ours.global_step.item() < steps


@pytest.mark.filterwarnings("ignore:.*have no lr")
@pytest.mark.parametrize("name", [name for name in exported() if hasattr(cstorch.optim, name)])
def test_a_missing_rate_is_their_classs_default(name):
    theirs = inspect.signature(getattr(cstorch.optim, name).__init__).parameters["lr"]
    optimizer, _ = static_optim.from_config(
        {"optimizer": {name: {}}}, torch.nn.Linear(2, 2, bias=False)
    )
    assert optimizer.defaults["lr"] == (0.1 if theirs.default is theirs.empty else theirs.default)
