"""Wrapping and subclassing algorithms. A change to a rule takes effect, or is refused."""

import functools
import pickle

import pytest
import torch
from torch import nn

from static_optim import KFAC, SGD, AdamW, Hadron, Hybrid, Lamb, Muon, Optimizer
from static_optim.authoring import POSITIVE, Direction, Part, cautious, cautious_decay, wrap
from static_optim_checks import exported_optimizers
from tests.rules.examples import Hyperball, with_rule
from tests.support import (
    DEVICE,
    MATRICES_ONLY,
    PATHS,
    compile_counted,
    on_path,
    parameters,
    relative_error,
    set_gradients,
    through_a_file,
)


def halved(direction, param, grad):
    decay = None if direction.decay is None else direction.decay / 2
    return Direction(direction.tensor, direction.rate / 2, direction.state, decay)


def first_move(algorithm, bias=True, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 6, bias), nn.Tanh(), nn.Linear(6, 3, bias)).to(DEVICE)
    start = nn.utils.parameters_to_vector(model.parameters())
    subject = model if issubclass(algorithm, KFAC | Hadron | Hybrid) else model.parameters()
    optimizer = algorithm(subject, **{"lr": 0.1} | settings)
    model(torch.randn(8, 5).to(DEVICE)).square().mean().backward()
    optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()) - start


@pytest.mark.parametrize("name", exported_optimizers())
def test_any_algorithm_can_be_wrapped(name):
    factory = exported_optimizers()[name]
    moves = [
        first_move(algorithm, name not in MATRICES_ONLY, **factory.keywords | {"lr": 0.1})
        for algorithm in (wrap(factory.func, halved), factory.func)
    ]
    assert relative_error(2 * moves[0], moves[1]) < 1e-4


@pytest.mark.parametrize("backend", ["plain", "auto", "triton"])
@pytest.mark.parametrize("base", [Muon, Hybrid, KFAC, Hadron])
def test_a_rule_that_calls_its_parents_takes_effect(base, backend):
    class Half(base):
        @staticmethod
        @functools.wraps(base.rule)
        def rule(param, grad, state, hp):
            new, changed = base.rule(param, grad, state, hp)
            return (new + param) / 2, changed

    moves = [first_move(each, base is not Muon, backend=backend) for each in (Half, base)]
    assert relative_error(2 * moves[0], moves[1]) < 1e-4


@pytest.mark.parametrize("base", [KFAC, Hadron])
def test_a_rule_that_replaces_kfacs_gets_the_preconditioned_gradient(base):
    class Descent(base):
        rule = staticmethod(lambda param, grad, state, hp: (param - hp["lr"] * grad, {}))

    assert relative_error(first_move(Descent), first_move(base)) < 1e-4


@pytest.mark.parametrize("base", [Hybrid, Hadron])
def test_their_rules_alone_are_refused(base):
    params = parameters()
    set_gradients(params, 0)
    with pytest.raises(TypeError, match=r"subclass.*wrap\(\)"):
        with_rule(base.rule)(params).step()


def test_a_direction_that_no_rule_would_call_is_refused():
    with pytest.raises(TypeError, match="direction would have no effect"):

        class Ignored(with_rule(SGD.rule)):
            direction = staticmethod(SGD.direction)


@pytest.mark.parametrize(("path", "wraps"), [("eager", True), *[(path, False) for path in PATHS]])
def test_cautious_adamw_follows_its_formula(path, wraps):
    (param,) = parameters([(6, 7)])
    settings = dict(lr=0.1, weight_decay=0.5, eps=0.0)
    settings |= {} if wraps else dict(cautious=True, cautious_decay=True)
    algorithm = wrap(wrap(AdamW, cautious_decay), cautious) if wraps else AdamW
    _, step = on_path(path, algorithm, [param], **settings)
    weight, mean, square = param.detach().double(), 0, 0
    for t in (1, 2, 3):
        set_gradients([param], t)
        step()
        grad = param.grad.double()
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
        update = mean / (1 - 0.9**t) / (square / (1 - 0.999**t)).sqrt()
        mask = (update * grad > 0).double()
        weight = weight * (1 - 0.05 * (update * weight >= 0)) - 0.1 * update * mask / mask.mean()
    torch.testing.assert_close(param.detach(), weight.float())


def test_an_algorithm_with_only_a_rule_can_be_wrapped():
    algorithm = with_rule(lambda param, grad, state, hp: (param - hp["lr"] * grad.sign(), {}))
    assert relative_error(2 * first_move(wrap(algorithm, halved)), first_move(algorithm)) < 1e-4
    with pytest.raises(
        ValueError, match="needs an algorithm whose direction has a decoupled decay"
    ):
        first_move(wrap(algorithm, cautious_decay))


DECOUPLED = {"AdEMAMix", "Adafactor", "AdamW", "ASGD", "Hadron", "Hybrid", "Lamb", "Lion", "Muon"}
DECOUPLED |= {"NorMuon", "Prodigy", "SOAP", "SophiaG"}


@pytest.mark.parametrize("name", exported_optimizers())
def test_each_mask_is_an_option_or_is_refused_at_once(name):
    factory, bias = exported_optimizers()[name], name not in MATRICES_ONLY
    for part, fits in (
        (cautious, name != "ScheduleFreeAdamW"),
        (cautious_decay, name in DECOUPLED),
    ):
        settings = factory.keywords | {part.__name__: True}
        if not fits:
            layer = nn.Linear(2, 2, bias)
            with pytest.raises(ValueError, match=f"{part.__name__}=True would have no effect"):
                factory.func(layer if name == "KFAC" else layer.parameters(), **settings)
        elif name not in ("Hybrid", "Lamb"):
            expected = first_move(wrap(factory.func, part), bias, **factory.keywords)
            assert relative_error(first_move(factory.func, bias, **settings), expected) < 1e-6


def test_lambs_decay_is_not_masked():
    (param,) = parameters([(6, 7)])
    optimizer = Lamb([param], lr=0.1, weight_decay=0.5, bias_correction=False, cautious=True)
    set_gradients([param], 0)
    optimizer.step()
    param.grad, before = -0.01 * param.grad, param.detach().clone()  # against all the momentum
    optimizer.step()
    rate = 0.1 * optimizer.state[param]["trust_ratio"]
    torch.testing.assert_close(param.detach(), before * (1 - rate * 0.5))


def test_hybrid_gives_the_masks_to_the_algorithms_that_can_use_them():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4))
    optimizer = Hybrid(model, cautious_decay=True, adamw={"cautious": True})
    masks = [
        sorted(group.keys() & {"cautious", "cautious_decay"}) for group in optimizer.param_groups
    ]
    assert masks == [[], ["cautious_decay"], ["cautious", "cautious_decay"]]
    assert relative_error(first_move(Hybrid, cautious=True), first_move(Hybrid)) > 0.05


def test_a_group_can_turn_a_mask_on_during_training():
    runs = []
    for from_start in (True, False):
        optimizer = AdamW(params := parameters(), lr=0.1, cautious=from_start)
        for seed in range(3):  # at the first step every element agrees anyway
            set_gradients(params, seed)
            optimizer.step()
            optimizer.param_groups[0]["cautious"] = True
        runs.append(params)
    torch.testing.assert_close(*runs)


def test_a_users_own_setting_called_cautious_stays_their_own():
    class Own(Optimizer):
        ranges = {"lr": AdamW.ranges["lr"]}

        def __init__(self, params, lr, cautious):
            super().__init__(params, dict(lr=lr, cautious=cautious))

        @staticmethod
        def rule(param, grad, state, hp):
            return param - hp["lr"] * (grad / 2 if hp["cautious"] else grad), {}

    for value in (True, "halve"):
        assert relative_error(2 * first_move(Own, cautious=value), first_move(SGD)) < 1e-5
    with pytest.raises(ValueError, match="cautious must be True or False"):
        AdamW([dict(params=parameters(), cautious="false")])


def norm64(tensor):
    return tensor.detach().double().norm()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("algorithm", [AdamW, Muon])
def test_hyperball_follows_its_formula_and_resumes(algorithm, path):
    params, probes = parameters(), parameters()
    optimizer, step = on_path(path, wrap(algorithm, Hyperball), params, lr=0.1)
    inner, expected = algorithm(probes, weight_decay=0), [p.detach().double() for p in params]
    radii = [norm64(param) for param in params]
    for seed in range(3):
        for probe in probes:
            probe.detach().zero_()  # so that it then holds the direction, negated
        set_gradients(params, seed), set_gradients(probes, seed)
        step(), inner.step()
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        for index, (probe, radius) in enumerate(zip(probes, radii, strict=True)):
            moved = expected[index] + 0.1 * radius * probe.detach() / norm64(probe)
            expected[index] = radius * moved / moved.norm()
    tolerance = 1e-5 if algorithm is AdamW else 1e-2  # bfloat16 inside
    assert max(map(relative_error, params, expected)) < tolerance


def test_a_part_goes_around_one_of_hybrids_roles():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4))
    optimizer = Hybrid(model, 0.1, matrices=wrap(Muon, Hyperball))
    before = [param.detach().clone() for param in model.parameters()]
    model(torch.arange(9)).square().sum().backward()
    optimizer.step()
    pairs = list(zip(model.parameters(), before, strict=True))
    assert not any(torch.equal(*pair) for pair in pairs)
    assert [bool(torch.isclose(a.norm(), b.norm())) for a, b in pairs] == [False, True, False]


class Box(Part):
    ranges, defaults = {"limit": POSITIVE}, {"limit": 1.0, "is_on": True}

    @staticmethod
    def finish(new, param, grad, state, hp):
        return new.clamp(-hp["limit"], hp["limit"]) if hp["is_on"] else new, {}


def test_a_parts_settings_are_checked_scheduled_and_pickled():
    first, second = params = parameters()
    groups = [dict(params=[first]), dict(params=[second], is_on=False)]
    optimizer = wrap(SGD, Box)(groups, limit=0.5)
    step, counter = compile_counted(optimizer.step)
    set_gradients(params, 0)
    for limit in (0.5, 0.25):
        optimizer.param_groups[0]["limit"] = limit
        step()
        assert first.abs().max() == limit and second.abs().max() > 1
    assert counter.frame_count == 1
    assert pickle.loads(pickle.dumps(optimizer)).param_groups[0]["limit"] == 0.25
    for bad in (dict(limit=-1), dict(is_on="no")):
        with pytest.raises(ValueError, match=next(iter(bad))):
            wrap(SGD, Box)(params, **bad)


def test_a_part_whose_names_are_taken_is_refused():
    class Rate(Part):
        defaults = {"lr": 1.0}

    with pytest.raises(TypeError, match="both have a setting 'lr'"):
        wrap(SGD, Rate)
    with pytest.raises(ValueError, match="needs the name 'radius'"):
        wrap(wrap(SGD, Hyperball), Hyperball)(parameters())
    with pytest.raises(TypeError, match="wrap a role's algorithm"):
        wrap(Hybrid, Box)(nn.Linear(2, 2))
