"""However a batch reaches the layers, the factors and the update are those of the plain run."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from static_optim import KFAC, Hadron
from tests.curvature.common import (
    FACTORS,
    assert_identical,
    assert_same_run,
    batch,
    both,
    loss_of,
    network,
    plain_run,
    snapshot,
    train,
)

SETTINGS = {"lr": 0.03, "TCov": 2, "stat_decay": 0.5}


def in_micro_batches(model, optimizer, inputs):
    for part in inputs.split([1, 2, 2, 3]):
        (loss_of(model, part) * len(part) / len(inputs)).backward()


def checkpointed(model, optimizer, inputs):
    loss_of(lambda x: checkpoint(model, x, use_reentrant=False), inputs).backward()


def checkpointed_reentrant(model, optimizer, inputs):
    loss_of(lambda x: checkpoint(model, x, use_reentrant=True), inputs.requires_grad_()).backward()


def among_evaluations(model, optimizer, inputs):
    loss_of(model.eval(), 5 * inputs).backward()
    model.train().zero_grad()
    loss_of(model, inputs).backward()
    model(7 * inputs)
    with torch.no_grad():
        model(3 * inputs)
    with torch.inference_mode():
        model(3 * inputs)


def after_a_discarded_batch(model, optimizer, inputs):
    loss_of(model, 5 * inputs).backward()
    optimizer.zero_grad()
    loss_of(model, inputs).backward()


def after_a_gradient_of_the_input(model, optimizer, inputs):
    probe = (5 * inputs).requires_grad_()
    torch.autograd.grad(loss_of(model, probe), probe)
    loss_of(model, inputs).backward()


def beside_a_copy_of_the_model(model, optimizer, inputs):
    loss_of(copy.deepcopy(model), 5 * inputs).backward()
    loss_of(model, inputs).backward()


def by_keyword(model, optimizer, inputs):
    loss_of(lambda x: model[1:](model[0](input=x)), inputs).backward()


@both
@pytest.mark.parametrize(
    "differentiate",
    [
        in_micro_batches,
        checkpointed,
        checkpointed_reentrant,
        among_evaluations,
        after_a_discarded_batch,
        after_a_gradient_of_the_input,
        beside_a_copy_of_the_model,
        by_keyword,
    ],
)
def test_same_as_the_plain_run(algorithm, differentiate):
    model = network(inplace=True)
    optimizer = algorithm(model, **SETTINGS)
    for step in range(3):
        model.zero_grad()
        differentiate(model, optimizer, batch(step))
        optimizer.step()
    assert_same_run(optimizer, plain_run(algorithm, **SETTINGS))


@pytest.mark.parametrize("second_module", [False, True])
def test_a_weight_used_twice_pools_both_uses(second_module):
    torch.manual_seed(0)
    first, second = nn.Linear(3, 3).double(), nn.Linear(3, 3)
    second.weight, second.bias = first.weight, first.bias
    optimizer = KFAC(nn.ModuleList([first, second]), stat_decay=0.0)
    inputs = batch(0, shape=(5, 3))
    hidden = first(inputs)
    outputs = (second if second_module else first)(hidden)
    hidden.retain_grad(), outputs.retain_grad()
    outputs.square().mean().backward()
    optimizer.step()

    a = nn.functional.pad(torch.cat([inputs, hidden.detach()]), (0, 1), value=1.0)
    d = torch.cat([hidden.grad, outputs.grad])
    state = optimizer.state[first.weight]
    torch.testing.assert_close(state["input_factor"][0], a.T @ a / 10)
    torch.testing.assert_close(state["output_factor"][0], 10 * d.T @ d)


def test_autocast_gives_float32_factors_of_what_the_layer_saw():
    torch.manual_seed(0)
    model = nn.Linear(6, 6, bias=False)
    optimizer = KFAC(model, stat_decay=0.0)
    inputs = batch(0, torch.float32, (50, 6))
    seen = inputs.bfloat16().float()
    with torch.autocast("cpu", torch.bfloat16):
        inputs += model(inputs)  # legal, because the layer keeps a bfloat16 copy
        inputs.square().mean().backward()
        optimizer.step()
    factor = optimizer.state[model.weight]["input_factor"]
    torch.testing.assert_close(factor[0], seen.T @ seen / 50)


def test_hooks_change_no_output_or_gradient_and_write_no_state():
    model, twin = network(inplace=True), network()
    optimizer = Hadron(model)
    before = snapshot(optimizer)
    for each in (model, twin):
        loss_of(each, batch(0)).backward()
    assert_identical(snapshot(optimizer), before)
    optimizer.step()
    assert_identical([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_eager_mode_skips_work_that_is_not_due():
    model = network()
    optimizer = KFAC(model, TCov=3)
    products = []
    for step in range(4):
        with torch.profiler.profile() as profile:
            train(model, optimizer, 1, start=step)
        products.append(sum(event.name == "aten::bmm" for event in profile.events()))
    assert products[1] == products[2] == 3 * 4  # each layer is rotated in and out, on two sides
    assert products[0] == products[3] > 100


def test_an_idle_layer_keeps_its_factors():
    model = network()
    optimizer = Hadron(model, TCov=1, weight_decay=0.1)
    before = {name: tensor.clone() for name, tensor in optimizer.state[model[7].weight].items()}
    train(model[:4], optimizer, 2)
    assert_identical(dict(optimizer.state[model[7].weight]), before)


def test_statistics_that_overflow_are_left_out():
    model = nn.Linear(3, 2)
    optimizer = KFAC(model)
    before = snapshot(optimizer, FACTORS)
    (1e-25 * model(torch.full((4, 3), 1e25)).sum()).backward()
    optimizer.step()
    assert_identical(snapshot(optimizer, FACTORS), before)
    assert model.weight.isfinite().all()


def count_hooks(model):
    return sum(len(module._forward_hooks) for module in model.modules())


def test_hooks_leave_with_detach_or_with_the_optimizer():
    model = network()
    optimizer = KFAC(model, **SETTINGS)
    train(model, optimizer, 1)
    optimizer.attach(model)
    assert count_hooks(model) == 3
    optimizer.detach()
    assert count_hooks(model) == 0
    optimizer.attach(model)
    train(model, optimizer, 2, start=1)
    assert_same_run(optimizer, plain_run(KFAC, **SETTINGS))
    del optimizer
    gc.collect()
    assert count_hooks(model) == 0


def test_missing_statistics_are_warned_of():
    model = network().eval()
    with pytest.warns(UserWarning, match=r"no statistics for layers \['0', '3', '7'\]"):
        train(model, KFAC(model), 1)


def test_substituted_weights_are_warned_of():
    model = network()
    optimizer = KFAC(model)
    with pytest.warns(UserWarning, match=r"no statistics under torch\.func"):
        torch.func.grad(lambda params: torch.func.functional_call(model, params, batch(0)).sum())(
            dict(model.named_parameters())
        )
    assert optimizer.layers()[0].preconditioned


@both
@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_backward_pass_that_builds_a_graph_gives_the_same_statistics(algorithm):
    model = network()
    optimizer = algorithm(model, lr=0.03, TCov=2)
    for step in range(3):
        optimizer.zero_grad()
        loss_of(model, batch(step)).backward(create_graph=True)
        optimizer.step()
    assert_same_run(optimizer, plain_run(algorithm, 3, lr=0.03, TCov=2))
