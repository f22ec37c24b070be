"""The adapter on JAX's CPU devices, against the classes in eager PyTorch."""

import importlib
import math
import re

import jax
import optax
import pytest
import torch
import torchax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import static_optim
from static_optim.schedules import Linear
from static_optim_backends.torchax import as_optax
from static_optim_checks import assert_static, check
from tests.pure.common import NAMES, assert_same, gradients, pair, step_class, weights
from tests.rules.examples import WATCHING
from tests.support import through_a_file

ENV, MESH = torchax.default_env(), Mesh(jax.devices(), ("rows",))
ROWS = NamedSharding(MESH, PartitionSpec("rows"))
# These would multiply in bfloat16, and need a tolerance that hides other faults.
IN_FLOAT32 = {name: {"ns_float32": True} for name in ("Muon", "NorMuon")}
IN_FLOAT32["Hybrid"] = {"muon": IN_FLOAT32["Muon"]}
CLOSE = dict(rtol=2e-3, atol=1e-4, check_dtype=False)  # JAX holds the settings in float32


def sharded(tensors):
    return jax.device_put(ENV.t2j_copy(tensors), ROWS)


def jitted(transformation):
    def step(grads, state, params):
        updates, state = transformation.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(1, 2))


def train_both(model, optimizer, transformation, overflows=False):
    step, state = jitted(transformation), transformation.init(params := sharded(weights(model)))
    for index in range(4):
        grads = gradients(weights(model), index)
        if overflows and index == 2:
            grads["2.weight"][0, 0] = math.inf
        step_class(model, optimizer, grads)
        given = params, state["params"]
        params, state = step(sharded(grads), state, params)
        assert all(array.is_deleted() for array in jax.tree.leaves(given) if array.size > 1)
    assert step._cache_size() == 1
    return params, state


@pytest.mark.parametrize("name", NAMES)
def test_equals_its_class_sharded_and_with_donated_buffers(name):
    options = dict(max_grad_norm=5.0, lr=Linear(0.01, 0.03, 4), **WATCHING)
    model, optimizer, ours = pair(name, make=as_optax, **options, **IN_FLOAT32.get(name, {}))
    params, state = train_both(model, optimizer, ours, overflows=True)
    assert_same(model, optimizer, *ENV.j2t_copy((params, state)), **CLOSE)
    for key, own in state["params"].items():
        assert all(x.sharding == ROWS for x in own.values() if x.shape == params[key].shape)
    assert ours.statistics(state).scalars() == pytest.approx(optimizer.statistics().scalars(), 2e-3)
    with optimizer.averaged():
        averages = ENV.j2t_copy(ours.averaged(state, params))
        torch.testing.assert_close(averages, weights(model), **CLOSE)


@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights_and_smaller_state(dtype, state_dtype):
    model, optimizer, ours = pair("AdamW", dtype, as_optax, state_dtype=state_dtype, cautious=True)
    params, state = ENV.j2t_copy(train_both(model, optimizer, ours))
    torch.testing.assert_close(params, weights(model), rtol=2**-7, atol=1e-3)
    for name, param in model.named_parameters():
        for key, expected in optimizer.state[param].items():
            actual = state["params"][name][key]
            assert actual.dtype == expected.dtype
            if "residual" not in key:  # which may round either way
                assert (
                    torch.dist(actual.float(), expected.float()) <= 0.02 * expected.float().norm()
                )


def test_eigenbases_ask_for_precise_products_and_muon_for_bfloat16():
    def products(algorithm):
        ours, params = as_optax(algorithm), sharded({"w": torch.ones(8, 8)})
        text = jitted(ours).lower(params, ours.init(params), params).as_text()
        return re.findall(r"stablehlo.dot_general.*", text)

    assert {"HIGHEST" in line and "xf32>" in line for line in products(static_optim.SOAP)} == {True}
    assert {"xf32>" in line for line in products(static_optim.Muon)} == {False}


@pytest.mark.parametrize("algorithm", [static_optim.AdamW, static_optim.Lamb])
def test_equal_tensors_are_traced_once(algorithm):
    def roots(count):
        ours, params = as_optax(algorithm), sharded({str(i): torch.ones(8) for i in range(count)})
        return jitted(ours).lower(params, ours.init(params), params).as_text().count("hlo.sqrt")

    assert roots(5) == roots(1) > 0


def test_its_state_goes_to_the_class_and_back_with_torchax_enabled():
    model, optimizer, ours = pair("Lamb", make=as_optax, max_grad_norm=1.0, **WATCHING)
    params, state = train_both(model, optimizer, ours)
    fresh = pair("Lamb", make=as_optax, max_grad_norm=1.0, **WATCHING)[2]
    torchax.enable_globally()
    try:
        saved = ours.to_state_dict(ours.with_settings(state, lr=0.25))
        state = fresh.from_state_dict(saved, params)
    finally:
        torchax.disable_globally()
    optimizer.load_state_dict(through_a_file(saved))
    assert optimizer.param_groups[0]["lr"] == 0.25 and optimizer.param_groups[0]["eps"] == 1e-8
    step_class(model, optimizer, grads := gradients(weights(model), 9))
    stepped = jitted(fresh)(sharded(grads), state, params)
    assert_same(model, optimizer, *ENV.j2t_copy(stepped), **CLOSE)


def test_bad_input_is_refused():
    ours, array = as_optax(static_optim.SGD), ENV.t2j_copy(torch.ones(4))
    with pytest.raises(TypeError, match="lies on cpu"):
        ours.init({"w": torch.ones(4)})
    with pytest.raises(ValueError, match="on one mesh"):
        ours.init({"v": array, "w": jax.device_put(array, ROWS)})
    with pytest.raises(ValueError, match="needs the weights"):
        ours.update({"w": array}, ours.init({"w": array}))


def test_the_validator_passes_ours_and_says_why_it_cannot_run_others():
    assert_static(static_optim.Hybrid, backends="torchax", steps=4)
    for factory, reason in ((static_optim.KFAC, "hooks"), (torch.optim.SGD, "static_optim")):
        (finding,) = check(factory, backends="torchax", steps=3).findings
        assert finding.backend == "torchax" and reason in finding.message


def test_the_example_follows_eager_and_resumes(request, monkeypatch):
    monkeypatch.syspath_prepend(request.config.rootpath / "examples")
    runs = importlib.import_module("train_torchax").main(["--steps=10", "--width=32", "--depth=1"])
    assert runs["resumed"] == runs["torchax"][5:]
    assert runs["torchax"] == pytest.approx(runs["eager"], rel=2e-3)
    assert runs["torchax"][-1] < runs["torchax"][0] - 0.3
