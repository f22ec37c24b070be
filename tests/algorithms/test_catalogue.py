"""The catalogue against torch.optim, and Lion against its formula."""

import inspect

import pytest
import torch

import static_optim
from tests.namesakes import CASES, assert_same, build, parameters, train

CATALOGUE = [
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
]
SETTINGS = [case for case in CASES if case.values[0] in CATALOGUE]


@pytest.mark.parametrize("name", CATALOGUE)
def test_takes_torchs_arguments_with_their_defaults(name):
    theirs = inspect.signature(getattr(torch.optim, name)).parameters
    defaults = {key: arg.default for key, arg in theirs.items() if key != "params"}
    optimizer = getattr(static_optim, name)(parameters())
    options = vars(optimizer.options)
    assert {key: (options | optimizer.defaults)[key] for key in defaults} == defaults

    ours = inspect.signature(getattr(static_optim, name)).parameters.values()
    positional = [arg.name for arg in ours if arg.kind is arg.POSITIONAL_OR_KEYWORD]
    assert positional == [key for key in theirs if key not in options][: len(positional)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_follows_torch(name, settings, dtype):
    ours, theirs = (build(lib, name, settings, dtype) for lib in (static_optim, torch.optim))
    for optimizer in (ours, theirs):
        train(optimizer, range(20))
    assert_same(ours, theirs)


@pytest.mark.parametrize("gradient_scale", [0, 1e-9, 1e4])
@pytest.mark.parametrize("name", CATALOGUE)
def test_follows_torch_with_extreme_gradients(name, gradient_scale):
    ours, theirs = (build(lib, name, {}, torch.float64) for lib in (static_optim, torch.optim))
    for optimizer in (ours, theirs):
        train(optimizer, range(8), gradient_scale)
    assert_same(ours, theirs)


def test_rmsprop_follows_torch_as_momentum_comes_and_goes():
    ours, theirs = (build(lib, "RMSprop", {"momentum": 0.9}) for lib in (static_optim, torch.optim))
    for optimizer in (ours, theirs):
        for step, momentum in enumerate([0.9, 0.5, 0.0, 0.0, 0.8]):
            optimizer.param_groups[0]["momentum"] = momentum
            train(optimizer, [step])
    assert_same(ours, theirs)


@pytest.mark.parametrize("beta2", [0.999, 0.9999])
def test_radam_warms_up_alike_with_float32_settings(beta2):
    """XLA and Cerebras have no float64, and the textbook formula is far off without it."""

    def change(t, dtype):
        one = torch.ones(1, dtype=dtype)
        lr, eps, beta1, rounded_beta2, t = torch.tensor([1, 0, 0.9, beta2, t]).to(dtype)
        hp = {"lr": lr, "betas": (beta1, rounded_beta2), "eps": eps, "t": t}
        hp |= {"weight_decay": eps, "decoupled_weight_decay": False}
        return static_optim.RAdam.rule(0 * one, one, {"exp_avg": one, "exp_avg_sq": one}, hp)[0]

    for t in range(1, 30):
        assert change(t, torch.float32).item() == pytest.approx(change(t, torch.float64), rel=2e-3)


def test_lion_follows_its_formula():
    torch.manual_seed(0)
    param = torch.randn(50, dtype=torch.float64, requires_grad=True)
    expected, momentum = param.tolist(), [0.0] * 50
    optimizer = static_optim.Lion([param], lr=0.01, betas=(0.8, 0.95), weight_decay=0.3)
    for _ in range(10):
        param.grad = torch.randn_like(param)
        optimizer.step()
        for i, g in enumerate(param.grad.tolist()):
            sign = 1 if 0.8 * momentum[i] + 0.2 * g > 0 else -1
            expected[i] -= 0.01 * (sign + 0.3 * expected[i])
            momentum[i] = 0.95 * momentum[i] + 0.05 * g
    assert param.tolist() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("name", "settings", "culprit"),
    [
        ("Adadelta", {"rho": 1.5}, "rho"),
        ("Adafactor", {"beta2_decay": 0.8}, "beta2_decay"),
        ("Adafactor", {"d": 0.5}, "d must"),
        ("Adafactor", {"variant": "paper"}, "variant"),
        ("Adagrad", {"initial_accumulator_value": -1}, "initial_accumulator_value"),
        ("Rprop", {"etas": (1.2, 0.5)}, "etas"),
        ("Lion", {"betas": (0.9, 1.0)}, "betas"),
    ],
)
def test_bad_setting_is_named(name, settings, culprit):
    with pytest.raises(ValueError, match=culprit):
        getattr(static_optim, name)(parameters(), **settings)
