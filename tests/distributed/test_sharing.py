"""Ranks that divide the matrix work get one process's result."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import static_optim
from static_optim.rules import eigenbasis, matrices
from tests.distributed.common import LAYOUTS, Twins, assert_same_run, collectives, mesh_of
from tests.support import compile_counted

on_two, on_four = (pytest.mark.parametrize("world", [world]) for world in (2, 4))


def observed_step(twins, module, function):
    """The collectives of a step, and the size of each stack that `function` got in it."""
    sizes, original = [], getattr(module, function)
    twins.train(1).set_gradients()
    with pytest.MonkeyPatch.context() as patch, collectives() as seen:
        patch.setattr(module, function, lambda x, *rest: sizes.append(len(x)) or original(x, *rest))
        twins.optimizer.step()
    twins.reference.step()
    twins.assert_agree(rtol=1e-4, atol=1e-5)
    return seen, sizes


@on_four
@pytest.mark.parametrize("name", ["Muon", "NorMuon"])
def test_each_rank_orthogonalises_its_share_of_a_bucket(world, name):
    twins = Twins(name, [((8, 6), None)] * 7 + [((4, 5), None)] * 2)
    twins.optimizer.share_matrix_work(dist.group.WORLD)
    seen, sizes = observed_step(twins, matrices, "_iterate")
    assert sizes == [[2, 2, 2, 1][dist.get_rank()], 1]  # two ranks have no share of the second
    assert seen == [("all_to_all", world * 2 * 48), ("all_to_all", world * 20)]
    assert "ranks share the costly work" in twins.optimizer.paths()[0].reason

    twins.optimizer.share_matrix_work(None)
    assert observed_step(twins, matrices, "_iterate") == ([], [7, 2])


@on_two
def test_each_rank_tracks_its_share_of_the_bases(world):
    twins = Twins("SOAP", [((4, 5), None)] * 4)
    twins.optimizer.share_matrix_work(dist.group.WORLD)
    seen, sizes = observed_step(twins, eigenbasis, "_jacobi_turn")
    assert sizes == [2, 2] and seen == [("all_to_all", 4 * 16), ("all_to_all", 4 * 25)]


@on_four
def test_replicas_of_shards_share_what_their_shards_own(world):
    twins = Twins("Muon", [((5, 6), ((2, 2), [Replicate(), Shard(0)]))] * 4)
    with pytest.raises(ValueError, match="hold different shards"):
        twins.optimizer.share_matrix_work(dist.group.WORLD)
    twins.optimizer.share_matrix_work(mesh_of(2, 2).get_group(0))
    seen, sizes = observed_step(twins, matrices, "_iterate")
    assert sizes == [1] and len(seen) == 3


@on_two
@pytest.mark.parametrize("name", ["Muon", "SOAP"])
def test_on_the_kernels_and_in_one_graph(world, name):
    settings = dict(ns_steps=1) if name == "Muon" else dict(precondition_frequency=2)
    for backend in ("triton", "plain"):
        twins = Twins(name, [((4, 5), None)] * 3, backend=backend, **settings)
        twins.optimizer.share_matrix_work(dist.group.WORLD)
        step, counter = compile_counted(twins.optimizer.step)
        twins.train(3, step if backend == "plain" else None).assert_agree(rtol=1e-3, atol=5e-4)
    assert counter.frame_count == 1


@on_two
@pytest.mark.parametrize("solver", ["tracking", "eigh"])
def test_hadron_under_ddp(world, solver):
    torch.manual_seed(0)
    model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(3)]).double()
    optimizers = []
    for shares in (True, False):
        replica = DistributedDataParallel(copy.deepcopy(model))
        optimizers.append(static_optim.Hadron(replica, lr=0.1, TCov=2, TInv=2, solver=solver))
        optimizers[-1].share_matrix_work(replica.process_group if shares else None)
        torch.manual_seed(dist.get_rank())
        for _ in range(3):
            replica(torch.randn(8, 4).double()).square().mean().backward()
            optimizers[-1].step()
            optimizers[-1].zero_grad()
    assert_same_run(*optimizers)


@on_two
def test_ranks_with_other_parameters_are_refused(world):
    optimizer = static_optim.Muon([nn.Parameter(torch.ones(3, 3 + dist.get_rank()))])
    with pytest.raises(ValueError, match="parameters of different shapes"):
        optimizer.share_matrix_work(dist.group.WORLD)


@on_four
@pytest.mark.parametrize("name", ["Muon", "NorMuon"])
def test_row_blocks_and_masks_on_uneven_and_empty_shards(world, name):
    settings = dict(row_blocks=(3, 2), cautious=True, cautious_decay=True)
    specs = [((5, 6), LAYOUTS[4][0]), ((5, 6), LAYOUTS[4][1])]
    Twins(name, specs, **settings).train(2).assert_agree()
