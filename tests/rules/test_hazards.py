"""What a rule's author may do that must work as written, or be refused by name."""

import dataclasses
import pickle

import pytest
import torch
from torch import nn

import static_optim
from static_optim import KFAC, AdamW, Hybrid
from static_optim.authoring import (
    MOMENT,
    NON_NEGATIVE,
    Optimizer,
    State,
    cautious,
    cautious_decay,
    total,
    wrap,
)
from static_optim.schedules import Linear
from tests.support import DEVICE, PATHS, on_path, parameters, set_gradients


def algorithm(rule, state=None, ranged=()):
    members = dict(rule=staticmethod(rule), declare=staticmethod(lambda param, group: state or {}))
    ranges = dict.fromkeys(("lr", *ranged), NON_NEGATIVE)
    return type("Mine", (Optimizer,), members | {"ranges": ranges})


@dataclasses.dataclass
class Limit:
    size: float

    def __repr__(self):
        return "a limit"


def test_a_flag_is_known_by_its_value_or_its_identity_and_never_by_its_text():
    scaled = algorithm(lambda p, g, state, hp: (p - getattr(hp["by"], "size", hp["by"]) * g, {}))

    def moved(flag):
        param = nn.Parameter(torch.zeros(1))
        param.grad = torch.ones(1)
        scaled([param], dict(lr=1.0, by=flag)).step()
        return -param.item()

    limit = Limit(4)
    assert [moved(flag) for flag in (1, 2.0, Limit(3), limit)] == [1, 2, 3, 4]
    limit.size = 5
    assert moved(limit) == 5


@pytest.mark.parametrize("name", ["t", "global_step", "saved_by", "params"])
def test_a_setting_with_a_taken_name_is_refused(name):
    with pytest.raises(ValueError, match=f"'{name}', and that name is taken"):
        algorithm(None, ranged=[name])(parameters(), {"lr": 1.0, name: 0.5})


@pytest.mark.parametrize("name", ["step", "param", "residual", "mean_codes", "mean_scales"])
def test_state_with_a_taken_name_is_refused(name):
    with pytest.raises(ValueError, match=f"'{name}' is taken"):
        algorithm(None, {"mean": MOMENT, name: State()})(parameters(), {"lr": 1.0})


def test_the_names_that_curvature_adds_are_refused_too():
    class Counting(KFAC):
        declare = staticmethod(lambda p, group: KFAC.declare(p, group) | {"samples": State()})

    with pytest.raises(ValueError, match="'samples' is taken"):
        Counting(nn.Linear(2, 2))


def in_place(param, grad, state, hp):
    hp["lr"].mul_(0.5)
    return param.sub_(hp["lr"] * state["mean"].mul_(0.5).add_(grad.mul_(2))), {}


def by_assignment(param, grad, state, hp):
    state["mean"] = 0.5 * state["mean"] + 2 * grad
    return param - 0.5 * hp["lr"] * state["mean"], {}


@pytest.mark.parametrize("path", ["eager", "compiled"])
@pytest.mark.parametrize("rule", [in_place, by_assignment])
@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(torch.float32, None), (torch.bfloat16, torch.int8)], ids=str
)
def test_a_rule_that_writes_in_place_keeps_its_state_and_can_be_skipped(
    rule, dtype, state_dtype, path
):
    param = nn.Parameter(torch.zeros(4, dtype=dtype, device=DEVICE))
    options = dict(defaults={"lr": 1.0}, state_dtype=state_dtype, skip_nonfinite=True)
    _, step = on_path(path, algorithm(rule, {"mean": MOMENT}), [param], **options)
    for value in (1, torch.inf, 1, 1):
        param.grad = torch.full_like(param, value)
        step()
    assert param.tolist() == pytest.approx([-(1 + 1.5 + 1.75)] * 4, rel=0.02)
    assert param.grad.tolist() == [1] * 4


CautiousAdamW = wrap(wrap(AdamW, cautious_decay), cautious)


class Named(CautiousAdamW):
    pass


@pytest.mark.parametrize("kind", [CautiousAdamW, Named, Hybrid])
def test_what_wrap_makes_can_be_pickled(kind):
    model = nn.Linear(3, 3).to(DEVICE)
    optimizer = Hybrid(model, others=CautiousAdamW) if kind is Hybrid else kind(model.parameters())
    pairs = (model, optimizer), pickle.loads(pickle.dumps((model, optimizer)))
    for own, its_optimizer in pairs:
        for seed in range(3):
            set_gradients(list(own.parameters()), seed)
            its_optimizer.step()
    torch.testing.assert_close(*(own.state_dict() for own, _ in pairs), rtol=0, atol=0)
    assert type(pairs[1][1]).__name__ == kind.__name__


@pytest.mark.parametrize("path", PATHS)
def test_the_cautious_gain_is_at_most_a_thousand(path):
    param = nn.Parameter(torch.zeros(4000, device=DEVICE))
    param.grad = torch.zeros_like(param).index_fill_(0, torch.tensor(0, device=DEVICE), 1)
    on_path(path, AdamW, [param], lr=1e-3, cautious=True)[1]()
    assert param.min().item() == pytest.approx(-1)


def descent(param, grad, state, hp):
    return param - hp["lr"] * grad, {}


def descent_with_a_total(param, grad, state, hp):
    return param - hp["lr"] * grad * (1 + 0 * total(grad * grad)), {}


@pytest.mark.parametrize(
    ("members", "is_natural"),
    [
        (dict(rule=descent), True),
        (dict(rule=descent_with_a_total), True),
        (dict(rule=descent, preconditions=False), True),
        (dict(rule=descent, preconditions=True), False),
        (dict(rule=lambda *arguments: KFAC.rule(*arguments)), True),
        (dict(rule=lambda *arguments: KFAC.rule(*arguments), preconditions=True), True),
    ],
)
def test_a_subclass_of_kfac_is_preconditioned_once_unless_it_says_otherwise(members, is_natural):
    def trained(build):
        torch.manual_seed(0)
        model = nn.Linear(4, 3)
        optimizer = build(model)
        model(10 * torch.randn(16, 4)).square().mean().backward()
        optimizer.step()
        return model.state_dict()

    settings = dict(lr=0.01, kl_clip=None, stat_decay=0.0)
    mine = type("Mine", (KFAC,), members | {"rule": staticmethod(members["rule"])})
    reference = (
        (lambda m: KFAC(m, **settings))
        if is_natural
        else lambda m: torch.optim.SGD(m.parameters(), 0.01)
    )
    torch.testing.assert_close(trained(lambda model: mine(model, **settings)), trained(reference))


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0),
        lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer),
        lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5).step(),
        lambda optimizer: torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, "max", patience=0
        ).step(-torch.inf),
    ],
)
def test_a_scheduler_that_scales_a_curve_is_told_why_it_cannot(scheduler):
    with pytest.raises(TypeError, match="a scheduler cannot scale it"):
        scheduler(AdamW(parameters(), lr=Linear(1e-3, 0, 6)))


def test_a_scheduler_that_replaces_a_curve_warns():
    with pytest.warns(UserWarning, match="has replaced the curve"):
        torch.optim.lr_scheduler.OneCycleLR(AdamW(parameters(), lr=Linear(1e-3, 0, 6)), 1, 10)


def test_a_constant_rate_beside_hybrids_curve_warns():
    with pytest.warns(
        UserWarning, match=r"AdamW's own lr stays at 0\.004 while .* follows a curve"
    ):
        Hybrid(nn.Linear(2, 2), lr=Linear(0, 0.012, 10), adamw={"lr": 0.004})


@pytest.mark.parametrize("path", PATHS)
def test_schedule_frees_sum_goes_on_growing_past_twenty_million_steps(path):
    params = parameters([(4,)])
    optimizer, step = on_path(path, static_optim.ScheduleFreeAdamW, params, lr=1.0)
    state = optimizer.state[params[0]]
    state["step"].fill_(20_000_000), state["weight_sum"].fill_(20_000_000)
    set_gradients(params, 0)
    for _ in range(3):
        step()
    assert state["weight_sum"] == 20_000_003


def test_it_does_so_in_float32_too():
    one, start = torch.ones(()), 2**24 + 10**7
    hp = dict(lr=one, betas=(0.9 * one, 0.9 * one), eps=one, r=0 * one, t=start * one)
    hp |= dict(warmup_steps=0 * one, weight_decay=0 * one, weight_lr_power=one)
    state = dict(z=one, exp_avg_sq=one, lr_max=one, weight_sum=start * one)
    steps = torch.arange(start, start + 10**5, dtype=torch.int32)  # side by side, from one sum
    sums = static_optim.ScheduleFreeAdamW.rule(one, one, state | {"step": steps}, hp)[1][
        "weight_sum"
    ]
    assert (sums - state["weight_sum"]).sum().item() == pytest.approx(10**5, abs=start / 2**12)
