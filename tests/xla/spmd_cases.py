"""SPMD on four CPU devices. test_processes.py runs this file."""

import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch_xla
from torch import nn
from torch_xla import runtime
from torch_xla.core import xla_model
from torch_xla.distributed import spmd
from torch_xla.experimental import distributed_checkpoint as planners
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

from static_optim.runtime.store import allocation
from static_optim_backends.xla.sharding import is_marked
from static_optim_checks.subject import Training
from tests.xla.common import (
    IN_FLOAT32,
    OPTIMIZERS,
    assert_matches_eager,
    compiles,
    subject_of,
    train,
)

runtime.use_spmd()
MESH = spmd.Mesh(range(4), (2, 2), ("data", "model"))
SPECS = [("data", "model"), (None, "model")]


def shard(model, specs=SPECS):
    for param, spec in zip(model.parameters(), specs, strict=False):
        spmd.mark_sharding(param, MESH, spec)


def sharded_training(subject, **specs):
    def shard_and_build(model):
        shard(model, **specs)
        return subject.new_optimizer(model)

    training = Training(replace(subject, factory=shard_and_build, arguments={}), "xla")
    training.subject = subject
    for tensor in training.batch:
        spmd.mark_sharding(tensor, MESH, ("data", None))
    return training


def shard_shape(tensor):
    xla_model.wait_device_ops()
    return spmd.XLAShardedTensor(tensor).local_shards[0].data.shape


def assert_state_is_sharded(training, shapes=((4, 3), (4, 4))):
    for param, shape in zip(training.model.parameters(), shapes, strict=True):
        assert shard_shape(param) == shape
        for key, tensor in training.optimizer.state[param].items():
            expected = shape if tensor.shape == param.shape else tensor.shape
            assert shard_shape(tensor) == expected, key


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_is_sharded_and_one_graph_matches_one_device(name):
    training = sharded_training(subject_of(name, steps=4))
    with compiles(at_most=1):
        train(training, range(4))
    assert_state_is_sharded(training)
    assert_matches_eager(training)


def test_a_parameter_left_unmarked_costs_no_compile():
    training = sharded_training(subject_of("AdamW", steps=3), specs=[("data", None)])
    with compiles(at_most=1):
        train(training, range(3))
    assert_state_is_sharded(training, shapes=[(4, 6), (4, 8)])


def test_state_follows_a_model_that_is_sharded_after_training_began():
    training = Training(subject_of("AdamW", steps=5), "xla")
    train(training, range(2))
    xla_model.wait_device_ops()
    shard(training.model)
    train(training, [2])
    assert_state_is_sharded(training)
    with compiles(at_most=0):
        train(training, [3, 4])
    assert_matches_eager(training)


def test_state_follows_a_change_of_sharding():
    training = sharded_training(subject_of("AdamW", steps=4))
    train(training, range(2))
    xla_model.wait_device_ops()
    spmd.clear_sharding(training.model[0].weight)
    shard(training.model, [(None, "data")])
    train(training, range(2, 4))
    assert_state_is_sharded(training, shapes=[(8, 3), (4, 4)])
    assert_matches_eager(training)


@pytest.mark.parametrize("shard_first", [True, False])
def test_a_checkpoint_of_one_device_resumes_sharded(shard_first):
    subject = subject_of("AdamW", steps=5)
    whole = Training(subject)
    sharded = sharded_training(subject, specs=SPECS if shard_first else [])
    train(whole, range(2))
    sharded.model.load_state_dict(whole.model.state_dict())
    sharded.optimizer.load_state_dict(whole.optimizer.state_dict())
    shard(sharded.model)
    train(sharded, range(2, 5))
    assert_state_is_sharded(sharded)
    assert_matches_eager(sharded)
    assert torch.equal(sharded.optimizer.global_step.cpu(), torch.tensor([5]))


def test_an_optimizer_built_before_sharding_holds_one_whole_state_at_a_time(monkeypatch):
    made, whole, allocate = [], [], allocation.allocate

    def counting(spec, param, value):
        whole.append(sum(not is_marked(tensor) for tensor in made))
        made.append(allocate(spec, param, value))
        return made[-1]

    monkeypatch.setattr(allocation, "allocate", counting)
    training = Training(subject_of("AdamW", steps=3), "xla")
    assert not made
    shard(training.model)
    with compiles(at_most=1):
        train(training, range(3))
    monkeypatch.undo()
    assert len(made) == 6 and max(whole) <= 2  # the rest of the same parameter's
    assert_state_is_sharded(training)
    assert_matches_eager(training)


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_fsdp_v2_trains_as_one_device_and_resumes_from_a_distributed_checkpoint(name, tmp_path):
    def build(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8, False), nn.Tanh(), nn.Linear(8, 4, False))
        if device == "xla":
            model = SpmdFullyShardedDataParallel(model, mesh=spmd.Mesh(range(4), (4,), ("fsdp",)))
        return model, OPTIMIZERS[name](model.parameters(), 0.05, **IN_FLOAT32.get(name, {})), device

    def take_two_steps(model, optimizer, device):
        for _ in range(2):
            model(torch.linspace(-1, 1, 64).view(8, 8).sin().to(device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
        xla_model.wait_device_ops()  # the planner raises for a step that is still running
        return dict(model=model.state_dict(), optimizer=optimizer.state_dict())

    whole, first, second = build("cpu"), build("xla"), build("xla")
    take_two_steps(*whole)
    dcp.save(take_two_steps(*first), checkpoint_id=tmp_path, planner=planners.SPMDSavePlanner())
    saved = dict(model=second[0].state_dict(), optimizer=second[1].state_dict())
    dcp.load(saved, checkpoint_id=tmp_path, planner=planners.SPMDLoadPlanner())
    second[0].load_state_dict(saved["model"])
    second[1].load_state_dict(saved["optimizer"])
    for run in (whole, second):
        take_two_steps(*run)
    for param, expected in zip(second[0].parameters(), whole[0].parameters(), strict=True):
        torch.testing.assert_close(param.cpu(), expected, rtol=0, atol=1e-3)
        moments = [each for each in second[1].state[param].values() if each.ndim == 2]
        assert moments and all(
            shard_shape(each) == shard_shape(param) != each.shape for each in moments
        )
    assert second[1].global_step.item() == 4


def test_its_helpers_take_a_state_dict_before_the_first_step(tmp_path):
    training = Training(subject_of("AdamW", steps=3), "xla")
    xla_model.save(training.optimizer.state_dict(), tmp_path / "optimizer.pt")
    for saved in (torch.load(tmp_path / "optimizer.pt"), training.optimizer.state_dict()):
        xla_model.send_cpu_data_to_device(saved, torch_xla.device())  # as Accelerate's prepare does
        training.optimizer.load_state_dict(saved)
    shard(training.model)
    train(training, range(3))
    assert_state_is_sharded(training)
    assert_matches_eager(training)


@pytest.mark.parametrize("name", ["Muon", "NorMuon", "SOAP"])
def test_stacks_that_are_sharded_between_their_matrices_are_never_gathered(name):
    def compiled_programs():
        return set(Path(os.environ["XLA_DUMPS"]).glob("*after_optimizations.txt"))

    mesh = spmd.Mesh(range(4), (4,), ("expert",))
    params = [nn.Parameter(torch.randn(8, 16, 32).to("xla")) for _ in range(2)]
    for param in params:
        param.grad = torch.randn(8, 16, 32).to("xla")
        for tensor in (param, param.grad):
            spmd.mark_sharding(tensor, mesh, ("expert", None, None))
    optimizer, before = OPTIMIZERS[name](params, stacked=True), compiled_programs()
    optimizer.step()
    torch_xla.sync(wait=True)
    text = "".join(path.read_text() for path in compiled_programs() - before)
    assert "dot" in text
    assert not re.search(r"all-gather|all-to-all|collective-permute", text)
