"""`functional` against the classes, and under torch's transforms."""

import copy
import math

import pytest
import torch
from torch import nn

import static_optim
from static_optim import SGD, AdamW, Hybrid, functional
from static_optim.authoring import NON_NEGATIVE, Optimizer, State, wrap
from static_optim.schedules import Linear
from tests.pure.common import (
    FACTORIES,
    NAMES,
    REFUSED,
    assert_same,
    gradients,
    network,
    pair,
    step_class,
    weights,
)
from tests.rules.examples import WATCHING, Hyperball
from tests.support import assert_identical, compile_counted, through_a_file

OPTIONS = {
    "none": {},
    "all": dict(max_grad_norm=Linear(5.0, 1.0, 4), lr=Linear(0.01, 0.03, 4), **WATCHING),
    "clipped": dict(max_grad_norm=1.0, skip_nonfinite=True, maximize=True),
}


def train_both(model, optimizer, function, steps=4, update=None, upset=False):
    params = weights(model)
    state = function.init(params)
    for step in range(steps):
        grads = gradients(params, step)
        if upset and step == 1:
            del grads["1.weight"]
        if upset and step == 2:
            grads["2.weight"][0, 0] = math.inf
        given = copy.deepcopy(arguments := (grads, state, params))
        params, state = (update or function.update)(*arguments)
        assert_identical(leaves(arguments), leaves(given))
        step_class(model, optimizer, grads)
    return params, state


def leaves(tree):
    return [leaf for leaf in torch.utils._pytree.tree_leaves(tree) if leaf is not None]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("name", NAMES)
def test_equals_its_class(name, options):
    model, optimizer, function = pair(name, **OPTIONS[options])
    params, state = train_both(model, optimizer, function, upset=options != "none")
    assert_same(model, optimizer, params, state)
    if options == "all":
        torch.testing.assert_close(dict(function.statistics(state)), dict(optimizer.statistics()))
        with optimizer.averaged():
            torch.testing.assert_close(function.averaged(state, params), weights(model))


@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Hybrid", "ScheduleFreeAdamW"])
def test_16_bit_weights_and_smaller_state(name, state_dtype):
    model, optimizer, function = pair(name, torch.bfloat16, state_dtype=state_dtype)
    params, state = train_both(model, optimizer, function)
    assert_same(model, optimizer, params, state, rtol=0.01, atol=1e-3)
    if name == "ScheduleFreeAdamW":
        with optimizer.averaged():
            torch.testing.assert_close(function.averaged(state, params), weights(model))


@pytest.mark.parametrize("name", NAMES)
def test_its_state_goes_to_the_class_and_back(name):
    model, optimizer, function = pair(name, max_grad_norm=1.0, **WATCHING)
    params, state = train_both(model, optimizer, function, steps=2)
    state = function.with_settings(state, lr=0.005, max_grad_norm=2.0)
    other, resumed, _ = pair(name, max_grad_norm=1.0, **WATCHING)
    other.load_state_dict(params)
    resumed.load_state_dict(through_a_file(function.to_state_dict(state)))
    back = function.from_state_dict(resumed.state_dict(), params)
    assert_identical(leaves(back | {"grad_norm": state["grad_norm"]}), leaves(state))
    step_class(other, resumed, grads := gradients(params, 9))
    assert_same(other, resumed, *function.update(grads, back, params))


def test_it_takes_over_from_torch_and_refuses_other_flags():
    model, function = network(), functional(AdamW)
    theirs = torch.optim.AdamW(model.parameters(), lr=0.1, betas=(0.5, 0.9))
    step_class(model, theirs, gradients(weights(model), 0))
    state = function.from_state_dict(theirs.state_dict(), params := weights(model))
    step_class(model, theirs, grads := gradients(params, 1))
    torch.testing.assert_close(function.update(grads, state, params)[0], weights(model))
    with pytest.raises(ValueError, match=r"differs in \['amsgrad'"):
        function.from_state_dict(AdamW(model.parameters(), amsgrad=True).state_dict(), params)


def test_groups_are_given_by_globs():
    groups = [dict(params="*.bias", weight_decay=0.0), dict(params=["0.*", "1.*"], lr=0.5)]
    model, function = network(), functional(AdamW, groups=groups, lr=0.1, weight_decay=0.3)
    own = [{"params": [layer.bias for layer in model[1:]], "weight_decay": 0.0}]
    own += [{"params": [model[0].weight, model[1].weight], "lr": 0.5}]
    own += [{"params": [model[2].weight, model[3].weight]}]
    optimizer = torch.optim.AdamW(own, lr=0.1, weight_decay=0.3)
    torch.testing.assert_close(train_both(model, optimizer, function)[0], weights(model))


def test_hybrid_routes_groups_and_frozen_models_and_keeps_its_ratios():
    model = network()
    arguments = dict(model=model, lr=0.01, rates={"head": 0.03}, groups=[dict(params="1.*")])
    function, params = functional(Hybrid, **arguments), weights(model)
    del params["0.weight"]
    state = function.with_settings(function.init(params), lr=0.02, weight_decay=0.5)
    saved = [g for g in function.to_state_dict(state)["param_groups"] if g["params"]]
    found = {n: (g["algorithm"], g["lr"]) for g in saved for n in g["param_names"] if "weight" in n}
    assert found.pop("0.weight") and "0.weight" not in state["params"]
    assert found == {
        "1.weight": ("muon", 0.02),
        "2.weight": ("muon", 0.02),
        "3.weight": ("sinkhorn", 0.06),
    }


class InPlace(Optimizer):
    """A rule that cannot be traced."""

    ranges = {"lr": NON_NEGATIVE}

    def __init__(self, params, lr=0.1, **options):
        super().__init__(params, dict(lr=lr), **options)

    @staticmethod
    def declare(param, group):
        return {"sum": State()}

    @staticmethod
    def rule(param, grad, state, hp):
        return param.sub_(hp["lr"] * state["sum"].add_(grad)), {}


@pytest.mark.parametrize("algorithm", [InPlace, wrap(AdamW, Hyperball)])
def test_a_users_optimizer(algorithm):
    optimizer = algorithm((model := network()).parameters(), max_grad_norm=1.0)
    assert_same(
        model, optimizer, *train_both(model, optimizer, functional(algorithm, max_grad_norm=1.0))
    )


# More rounds repeat the same operators, at length.
FEW_ROUNDS = dict(sinkhorn=dict(steps=3), muon=dict(ns_steps=2))


@pytest.mark.parametrize(
    ("name", "backend", "settings"),
    [("Prodigy", "aot_eager", {}), ("SOAP", "aot_eager", {}), ("Hybrid", "inductor", FEW_ROUNDS)],
)
def test_it_compiles_once_whatever_the_rate(name, backend, settings):
    model, optimizer, function = pair(name, max_grad_norm=1.0, **WATCHING, **settings)
    update, counter = compile_counted(function.update, backend)
    state = function.init(params := weights(model))
    for step, rate in enumerate((0.0, 0.02, 0.01)):
        for group in optimizer.param_groups:
            group["lr"] = rate
        step_class(model, optimizer, grads := gradients(params, step))
        params, state = update(grads, function.with_settings(state, lr=rate), params)
    assert_same(model, optimizer, params, state)
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True])
def test_it_exports(strict):
    model, optimizer, function = pair("Hybrid", max_grad_norm=1.0, **WATCHING, **FEW_ROUNDS)

    class Step(nn.Module):
        def forward(self, grads, state, params):
            return function.update(grads, state, params)

    params = weights(model)
    example = gradients(params, 0), function.init(params), params
    exported = torch.export.export(Step(), example, strict=strict).module()
    assert_same(model, optimizer, *train_both(model, optimizer, function, update=exported))


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Lamb", "Hybrid", "SOAP"])
def test_the_derivative_through_two_steps_equals_finite_differences(name):
    model, _, function = pair(name, torch.float64, max_grad_norm=1.0)
    start = weights(model)
    initial = function.init(start)

    def outcome(rate):
        params, state = start, initial | {"groups": [g | {"lr": rate} for g in initial["groups"]]}
        for step in range(2):
            grads = {key: x + params[key] for key, x in gradients(start, step).items()}
            params, state = function.update(grads, state, params)
        return sum(param.sin().sum() for param in params.values())

    rate = torch.tensor(0.05, dtype=torch.float64)
    expected = (outcome(rate + 1e-6) - outcome(rate - 1e-6)) / 2e-6
    torch.testing.assert_close(torch.func.grad(outcome)(rate), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", REFUSED)
def test_those_that_need_hooks_are_refused(name):
    with pytest.raises(ValueError, match="hooks in the model"):
        functional(FACTORIES[name].func)
    with pytest.raises(ValueError, match="hooks in the model"):
        functional(Hybrid, model=(model := network()), matrices=name).init(weights(model))


ONE = {"w": torch.ones(2, 2)}
BAD = {
    "subclass of static_optim": lambda: functional(torch.optim.SGD),
    "unexpected keyword": lambda: functional(SGD, rate=1).init(ONE),
    "lr must be": lambda: functional(SGD, lr=-1).init(ONE),
    "packed=True needs": lambda: functional(SGD, packed=True),
    "needs model=": lambda: functional(Hybrid).init(ONE),
    "no parameter 'w'": lambda: functional(Hybrid, model=network()).init(ONE),
    "needs hessian_interval": lambda: functional(static_optim.SophiaG, bs=1).init(ONE),
    "matches no parameter": lambda: functional(SGD, groups=[dict(params="v")]).init(ONE),
    "a glob": lambda: functional(SGD, groups=[dict(params=[ONE["w"]])]),
    "are one tensor": lambda: functional(SGD).init(ONE | {"v": ONE["w"]}),
    "no such parameter": lambda: (f := functional(SGD)).update({"v": ONE["w"]}, f.init(ONE), ONE),
    "of its shape": lambda: (f := functional(SGD)).update({"w": torch.ones(2)}, f.init(ONE), ONE),
    "not what init": lambda: functional(AdamW).update(ONE, functional(SGD).init(ONE), ONE),
    "no number 'nesterov'": lambda: (f := functional(SGD)).with_settings(f.init(ONE), nesterov=1),
    "a dict from names": lambda: functional(SGD).init([ONE["w"]]),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD[message]()


@pytest.mark.parametrize("by", ["names", "model"])
def test_state_reaches_its_own_parameter_whatever_the_order_of_the_dict(by):
    model = network()
    function = functional(AdamW, model=model if by == "model" else None)
    params = dict(reversed(weights(model).items()))  # as JAX sorts them
    params, state = function.update(gradients(params, 0), function.init(params), params)
    model.load_state_dict(params)
    optimizer = AdamW(model.named_parameters() if by == "names" else model.parameters())
    optimizer.load_state_dict(function.to_state_dict(state))
    assert_same(model, optimizer, params, state)
    assert_same(model, optimizer, params, function.from_state_dict(optimizer.state_dict(), params))
