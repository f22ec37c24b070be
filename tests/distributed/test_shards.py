"""Every rule gives one process's result on shards, however they are cut."""

import os

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import static_optim
from static_optim.authoring import NON_NEGATIVE, State
from tests.distributed.common import (
    LAYOUTS,
    RULES,
    Twins,
    build,
    collectives,
    mesh_of,
    shard,
    whole,
)
from tests.rules.examples import WATCHING, EveryPrimitive, RowNormalisedMuon
from tests.rules.random_rules import COUNT, RATE, random_rule
from tests.support import MATRICES_ONLY

ROWS, COLUMNS = LAYOUTS[2]
on_two = pytest.mark.parametrize("world", [2])
on_both = pytest.mark.parametrize("world", [2, 4])


def assortment(name, world):
    """Uneven and empty shards in each layout, beside tensors that are not sharded."""
    specs = [((5, 8) if world == 2 else (3, 9), layout) for layout in LAYOUTS[world]]
    specs += [((4, 3), ((world,), [Replicate()])), ((4, 3), None)]
    if world == 2:
        specs.append(((1, 6), ROWS))
    if world == 2 and name != "Sinkhorn":
        specs.append(((3, 2, 5), COLUMNS))
    if name not in MATRICES_ONLY:
        specs.append(((3,), LAYOUTS[world][0]))
    return specs


@on_both
@pytest.mark.parametrize("name", RULES)
def test_equals_one_process(world, name):
    twins = Twins(
        name, assortment(name, world), max_grad_norm=1.0, **WATCHING if world == 2 else {}
    )
    twins.train(2)
    twins.set_gradients(lambda index, grad: None if index == 1 else grad)
    twins.optimizer.step()
    twins.reference.step()
    twins.assert_agree()
    torch.testing.assert_close(twins.optimizer.grad_norm, twins.reference.grad_norm)
    for param in twins.sharded:
        for tensor in twins.optimizer.state[param].values():
            if tensor.shape == param.shape and isinstance(param, DTensor):
                assert tensor.placements == param.placements


@pytest.mark.parametrize("world", [4])
@pytest.mark.parametrize("name", ["Muon", "Sinkhorn"])
def test_empty_shards_at_the_defaults(world, name):
    algorithm = getattr(static_optim, name)
    Twins(algorithm, [((3, 64), LAYOUTS[4][0])]).train().assert_agree()


@on_two
@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Adafactor", "Muon", "Sinkhorn"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_other_dtypes(world, name, dtype):
    twins = Twins(name, [((5, 8), ROWS)], dtype, maximize=True, max_grad_norm=1.0).train()
    twins.assert_agree(**(dict(rtol=1e-11, atol=1e-13) if dtype == torch.float64 else {}))


@on_two
def test_cerebras_forms(world):
    specs = [((5, 8), ROWS)]
    Twins("Lamb", specs, max_weight_norm=1.0, max_coeff=None).train().assert_agree()
    Twins("Adafactor", specs, variant="cerebras", eps=(1e-30, 1e-3)).train().assert_agree()


@on_two
def test_muon_beyond_matrices(world):
    Twins("Muon", [((6, 4, 3, 3), ROWS), ((6, 8), ROWS)], heads=3).train().assert_agree()
    Twins("Muon", [((3, 4, 5), COLUMNS), ((1, 4, 5), ROWS)], stacked=True).train().assert_agree()


@on_two
def test_sophias_estimate_and_asgds_average(world):
    twins = Twins("SophiaG", [((5, 8), ROWS)], hessian_interval=None, skip_nonfinite=True)
    for poison in (1.0, torch.tensor([1, 1, 1, 1, torch.inf]).unsqueeze(1)):
        twins.set_gradients(lambda _, grad, poison=poison: grad * poison)
        twins.optimizer.update_hessian()
        twins.reference.update_hessian()
    twins.train().assert_agree()

    twins = Twins("ASGD", [((5, 8), ROWS)], t0=1).train(4)
    with twins.optimizer.averaged(), twins.reference.averaged():
        twins.assert_agree()
    twins.train().assert_agree()


# Users' own rules


def optimizer_with(direction):
    class Custom(static_optim.Optimizer):
        ranges = {"lr": NON_NEGATIVE}

        def __init__(self, params, lr, **options):
            super().__init__(params, dict(lr=lr), **options)

        @staticmethod
        def declare(param, group):
            rows = len(param)
            return {"mean": State(), "rows": State(shape=(rows,)), "gram": State(0, (rows, rows))}

        @staticmethod
        def rule(param, grad, state, hp):
            mean = 0.9 * state["mean"] + grad
            update, changed = direction(mean, state)
            return param - hp["lr"] * update, {"mean": mean, **changed}

    return Custom


DIRECTIONS = {
    "size": (lambda m, s: (m / m.numel(), {}), "nothing"),
    "norm": (lambda m, s: (m / m.norm(), {}), "sums"),
    "count": (lambda m, s: (m / (m > 0).sum(), {}), "sums"),
    "centred": (lambda m, s: (m - m.mean(0) - m.mean(1, keepdim=True), {}), "sums"),
    "peak": (lambda m, s: (m / m.abs().max(), {}), "sums"),
    "position": (lambda m, s: (m * torch.arange(25, device=m.device).view(5, 5), {}), "nothing"),
    "column": (lambda m, s: (m * torch.arange(5, device=m.device), {}), "nothing"),
    "transposed": (lambda m, s: (m + m.T, {}), "gathered"),
    "crossed": (lambda m, s: (m * m.sum(1) * m.sum(0, keepdim=True), {}), "sums"),
    "in place": (lambda m, s: (m.clone().div_(m.norm()), {}), "gathered"),
    "whole state": (lambda m, s: (m, {"rows": s["rows"] + m.sum(1) + m.sum(0)}), "gathered"),
    "product": (lambda m, s: (s["gram"] @ m, {"gram": s["gram"] + m @ m.T}), "gathered"),
}


@on_two
@pytest.mark.parametrize("kind", DIRECTIONS)
def test_any_rule_is_right(world, kind):
    direction, way = DIRECTIONS[kind]
    twins = Twins(optimizer_with(direction), [((5, 5), ROWS), ((5, 5), COLUMNS)]).train()
    twins.assert_agree()
    for reason in (path.reason for path in twins.optimizer.paths()):
        assert reason == "it is on cpu" if way == "nothing" else way in reason, reason


@on_both
def test_a_total_random_bits_and_periodic_work_ignore_the_sharding(world):
    specs = [((5, 7), layout) for layout in (*LAYOUTS[world], None)] + [((1, 3), LAYOUTS[world][0])]
    Twins(EveryPrimitive, specs).train().assert_agree()


@on_both
def test_row_normalised_muon_gathers_none_of_its_state(world):
    twins = Twins(RowNormalisedMuon, [((8, 6), LAYOUTS[world][0])] * world).train(1)
    with collectives() as seen:
        twins.train(1)
    twins.assert_agree()
    assert seen == [("all_to_all", 8 * 6)] * 2 + [("all_reduce", world)]
    assert twins.optimizer.state[twins.sharded[0]]["rows"].to_local().shape == (8 // world, 1)


@on_two
@pytest.mark.parametrize("layout", [ROWS, COLUMNS])
def test_random_rules(world, layout):
    for rule in map(random_rule, range(1, COUNT, 4 if layout is ROWS else 6)):
        states = []
        for own in (layout, None):
            param = nn.Parameter(shard(rule.examples[0][0], own))
            param.grad = shard(rule.examples[0][1], own)
            optimizer = rule.algorithm([param], lr=RATE, backend="auto" if own else "plain")
            optimizer.step()
            states.append(
                {key: whole(value.double()) for key, value in optimizer.state[param].items()}
            )
        rule.assert_same_results(*states)


# Skipping together


def overflow_in_the_last_row(index, grad):
    grad[-1, -1] = torch.inf if index == 1 else 1.0
    return grad


@on_both
@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Muon"])
def test_one_ranks_overflow_skips_every_rank(world, name):
    twins = Twins(name, [((3, 9), layout) for layout in LAYOUTS[world]], skip_nonfinite=True)
    twins.train(1).set_gradients(overflow_in_the_last_row)
    twins.optimizer.step()
    twins.reference.skipped_steps += 1
    twins.train(1).assert_agree()


@on_two
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("first", [ROWS, ((2,), [Replicate()])], ids=["sharded", "replicated"])
def test_grad_scaler(world, first, unscale_first):
    """The scaler looks for overflows only along the axes that shard the first gradient."""
    twins = Twins("Lamb", [((8, 4), first), ((8, 4), ROWS)], max_grad_norm=1.0)
    for overflows in (False, True, False):
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        twins.set_gradients(overflow_in_the_last_row if overflows else lambda _, grad: grad)
        scaler.scale(torch.ones(()))
        for param in twins.sharded:
            param.grad *= 1024
        if unscale_first:
            scaler.unscale_(twins.optimizer)
        scaler.step(twins.optimizer)
        if overflows:
            twins.reference.skipped_steps += 1
        else:
            twins.reference.step()
    twins.assert_agree()


# Gradients and parameters that are placed otherwise


def partial(tensor):
    return DTensor.from_local(tensor / 2, mesh_of(2), [Partial()])


@on_two
def test_partial_gradients_are_summed_once(world):
    twins = Twins("AdamW", [((5, 8), ((2,), [Replicate()]))], max_grad_norm=0.1)
    twins.set_gradients()
    twins.sharded[0].grad = partial(twins.single[0].grad)
    with collectives() as seen:
        twins.optimizer.step()
    twins.reference.step()
    twins.assert_agree()
    assert seen == [("all_reduce", 40)]


@on_two
def test_refusals(world):
    twins = Twins("Sinkhorn", [((5, 8), ROWS)])
    twins.sharded[0].grad = partial(torch.ones(5, 8))
    with pytest.raises(ValueError, match=r"gradient of parameter 0 .*Partial.*redistribute"):
        twins.optimizer.step()
    twins.assert_agree(rtol=0, atol=0)

    with pytest.raises(ValueError, match=r"parameter 0 .* must be sharded or replicated"):
        build("AdamW", [nn.Parameter(partial(torch.ones(4)))])
    rows = 1 + 4 * mesh_of(2).get_local_rank()
    lopsided = DTensor.from_local(torch.ones(rows), mesh_of(2), [Shard(0)], shape=(6,), stride=(1,))
    with pytest.raises(ValueError, match=r"torch.chunk gives \(3,\)"):
        build("AdamW", [nn.Parameter(lopsided)])


@on_two
def test_autograd_notices_a_step_between_forward_and_backward(world):
    twins = Twins("AdamW", [((5, 8), ROWS)])
    loss = twins.sharded[0].square().sum()
    twins.train(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


# The other two paths


@on_two
@pytest.mark.parametrize("name", ["Lamb", "Muon", "Sinkhorn", "custom"])
def test_compiles_to_one_graph(world, name):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    algorithm = optimizer_with(DIRECTIONS["peak"][0]) if name == "custom" else name
    settings = dict(ns_steps=1) if name == "Muon" else {}
    specs = [((1, 6), ROWS), ((5, 8), COLUMNS)] if name in ("Lamb", "Muon") else [((5, 8), ROWS)]
    twins = Twins(algorithm, specs, max_grad_norm=1.0, **settings)
    step = torch.compile(twins.optimizer.step, fullgraph=True, backend=backend)
    for lr in (0.02, 0.01, 0.0):
        twins.optimizer.param_groups[0]["lr"] = twins.reference.param_groups[0]["lr"] = lr
        twins.train(1, step)
        twins.optimizer.load_state_dict(twins.optimizer.state_dict())
    twins.assert_agree()
    assert len(graphs) == 1


@on_two
def test_sophias_estimate_compiles_with_the_step(world):
    twins = Twins("SophiaG", [((3, 4), ROWS)], hessian_interval=None)

    def estimate_and_step(optimizer):
        optimizer.update_hessian()
        optimizer.step()

    twins.set_gradients()
    torch.compile(estimate_and_step, fullgraph=True, backend="aot_eager")(twins.optimizer)
    estimate_and_step(twins.reference)
    twins.assert_agree()


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs the interpreter")
@pytest.mark.parametrize(
    ("world", "name", "all_reduces"), [(2, "AdamW", 1), (2, "Lamb", 2), (4, "Lamb", 4)]
)
def test_fused_kernels_on_shards(world, name, all_reduces):
    specs = [((1, 6), LAYOUTS[world][1]), ((5, 8), LAYOUTS[world][-2])]
    twins = Twins(name, specs, max_grad_norm=1.0, backend="triton").train(1)
    with collectives() as seen:
        twins.train(1)
    twins.assert_agree()
    assert {path.backend for path in twins.optimizer.paths()} == {"triton"}
    assert [kind for kind, _ in seen] == ["all_reduce"] * all_reduces


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs the interpreter")
@on_two
@pytest.mark.parametrize(
    "name", ["Adafactor", "Muon", "Sinkhorn", RowNormalisedMuon, EveryPrimitive]
)
def test_matrix_rules_take_the_kernels_on_shards(world, name):
    specs = [((5, 8), ROWS), ((5, 8), ROWS), ((4, 3), COLUMNS), ((1, 6), ROWS)]
    twins = Twins(name, specs, backend="triton").train(2)
    twins.assert_agree(rtol=1e-4, atol=5e-4 if name in ("Muon", RowNormalisedMuon) else 1e-6)
