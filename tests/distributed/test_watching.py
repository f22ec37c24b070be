"""Spikes and averages on shards."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import load, save
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.fsdp import fully_shard

from static_optim import AdamW, ScheduleFreeAdamW
from tests.distributed.common import LAYOUTS, Twins, assert_same_run, mesh_of
from tests.distributed.test_packed import network
from tests.rules.examples import WATCHING

on_two = pytest.mark.parametrize("world", [2])


@on_two
def test_a_spike_in_one_shard_is_skipped_by_every_rank(world):
    twins = Twins("AdamW", [((6, 8), LAYOUTS[2][0])], skip_spikes=6.0).train(64)
    twins.set_gradients(lambda _, grad: grad.index_fill(0, torch.tensor(0), 50.0))
    twins.optimizer.step()
    twins.reference.step()
    twins.assert_agree()
    assert twins.optimizer.skipped_steps == 1


def train(model, optimizer, seed):
    optimizer.zero_grad()
    model(
        torch.randn(8, 6, generator=torch.Generator().manual_seed(seed))
    ).square().mean().backward()
    optimizer.step()


@on_two
@pytest.mark.parametrize(("algorithm", "ema"), [(AdamW, 0.5), (ScheduleFreeAdamW, None)])
def test_fsdp_evaluates_the_average_and_then_trains_on_its_own_weights(world, algorithm, ema):
    outputs = []
    for model in (
        fully_shard(network(), mesh=mesh_of(world), reshard_after_forward=False),
        network(),
    ):
        optimizer, own = algorithm(model.parameters(), 0.1, ema=ema), []
        for seed in range(3):
            train(model, optimizer, seed)
            with torch.no_grad():
                own.append(model(torch.ones(6)))  # which leaves gathered copies in the model
                with optimizer.averaged():
                    own.append(model(torch.ones(6)))
        outputs.append(own)
    torch.testing.assert_close(*outputs)
    assert not torch.allclose(*own[-2:])


@on_two
@pytest.mark.parametrize("flat", [False, True])
def test_a_distributed_checkpoint_keeps_it_all(world, flat, tmp_path):
    options, runs = dcp.StateDictOptions(flatten_optimizer_state_dict=flat), []
    for _ in range(2):
        model = fully_shard(network(), mesh=mesh_of(world))
        runs.append((model, AdamW(model.parameters(), 0.1, **WATCHING)))
    train(*runs[0], 0)
    save(dict(enumerate(dcp.get_state_dict(*runs[0], options=options))), checkpoint_id=tmp_path)
    dist.barrier()
    weights, state = dcp.get_state_dict(*runs[1], options=options)
    load({0: weights, 1: state}, checkpoint_id=tmp_path)
    dcp.set_state_dict(*runs[1], model_state_dict=weights, optim_state_dict=state, options=options)
    for run in runs:
        train(*run, 1)
    assert_same_run(runs[1][1], runs[0][1], rtol=0, atol=0)
    first, second = (run[1].state_dict()["param_groups"][0]["skip_spikes"] for run in runs)
    torch.testing.assert_close(first, second)
