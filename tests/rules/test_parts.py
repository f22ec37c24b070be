"""Wrapping and subclassing algorithms. A change to a rule takes effect, or is refused."""

import functools

import pytest
import torch
from torch import nn

from static_optim import KFAC, SGD, AdamW, Hadron, Hybrid, Muon
from static_optim.authoring import Direction, cautious, cautious_decay, wrap
from static_optim_checks import exported_optimizers
from tests.rules.examples import with_rule
from tests.support import DEVICE, PATHS, on_path, parameters, relative_error, set_gradients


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
        first_move(algorithm, name not in ("Muon", "Sinkhorn"), **factory.keywords | {"lr": 0.1})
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


@pytest.mark.parametrize("path", PATHS)
def test_cautious_adamw_follows_its_formula(path):
    (param,) = parameters([(6, 7)])
    settings = dict(lr=0.1, weight_decay=0.5, eps=0.0)
    _, step = on_path(path, wrap(wrap(AdamW, cautious_decay), cautious), [param], **settings)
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
