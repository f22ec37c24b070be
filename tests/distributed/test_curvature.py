"""K-FAC and Hadron on two ranks, against one process with the whole batch."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from static_optim import KFAC, Hadron
from tests.curvature.common import (
    FACTORS,
    assert_identical,
    assert_same_run,
    batch,
    loss_of,
    network,
    plain_run,
    snapshot,
    train,
)

SETTINGS = {"lr": 0.03, "TCov": 2, "stat_decay": 0.5}


@pytest.mark.parametrize("world", [2])
@pytest.mark.parametrize(("algorithm", "wrapped_first"), [(KFAC, True), (Hadron, False)])
def test_it_matches_one_process(world, algorithm, wrapped_first):
    model, rank = network(), dist.get_rank()
    optimizer = None if wrapped_first else algorithm(model, **SETTINGS)
    parallel = DistributedDataParallel(model)
    optimizer = optimizer or algorithm(parallel, **SETTINGS)
    collectives = []
    for step in range(3):
        first, second = batch(step).chunk(2)[rank].chunk(2)
        optimizer.zero_grad()
        with parallel.no_sync():
            (loss_of(parallel, first) / 2).backward()
        (loss_of(parallel, second) / 2).backward()
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            optimizer.step()
        collectives.append(all_reduce.call_count)
    assert collectives == [1, 0, 1]
    assert_same_run(optimizer, alone(algorithm, rank))
    assert_replicas_agree(optimizer)
    assert_replicas_agree(copy.deepcopy(optimizer))


def alone(algorithm, rank):
    """The run on whole batches, in a process group of one."""
    model = network()
    optimizer = algorithm(model.parameters(), **SETTINGS)
    optimizer.attach(model, process_group=[dist.new_group([r]) for r in range(2)][rank])
    train(model, optimizer, 3)
    return optimizer


def assert_replicas_agree(optimizer, names=None):
    snapshots = [None, None]
    dist.all_gather_object(snapshots, snapshot(optimizer, names))
    assert_identical(*snapshots)


@pytest.mark.parametrize("world", [2])
def test_a_layer_idle_on_one_rank_does_not_hang(world):
    model = network()
    optimizer = KFAC(model, **SETTINGS)
    train(model if dist.get_rank() else model[:4], optimizer, 1)
    assert_replicas_agree(optimizer, FACTORS)


@pytest.mark.parametrize("world", [2])
def test_the_compiled_step_pools_too(world):
    runs = []
    for compiled in (True, False):
        torch.manual_seed(0)
        model = nn.Linear(3, 4).double()
        runs.append(KFAC(model, sweeps=1, **SETTINGS))
        if compiled:
            runs[0].step = torch.compile(runs[0].step, backend="aot_eager", fullgraph=True)
        train(model, runs[-1], 3, start=10 * dist.get_rank(), shape=(8, 3))
    assert_same_run(*runs)
    assert_replicas_agree(runs[0], FACTORS)


@pytest.mark.parametrize("world", [2])
def test_sharded_models_are_refused(world):
    model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match=r"DTensor.*DistributedDataParallel"):
        Hadron(model)


@pytest.mark.parametrize("world", [2])
def test_a_group_of_one_rank_pools_nothing(world, run_in_one_process):
    assert_identical(snapshot(alone(KFAC, dist.get_rank())), run_in_one_process)


@pytest.fixture
def run_in_one_process():
    return snapshot(plain_run(KFAC, **SETTINGS))
