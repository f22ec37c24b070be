"""Real models under DDP, FSDP2 and tensor parallelism, and torch.distributed.checkpoint."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.common import assert_same_run, build, mesh_of, whole
from tests.distributed.ranks import ranks_of

VOCABULARY = 7
CLOSE = dict(rtol=1e-7, atol=1e-9)
EXACT = dict(rtol=0, atol=0)
on_two = pytest.mark.parametrize("world", [2])


class Model(nn.Module):
    """Its sizes leave uneven shards, and its expert is never used."""

    def __init__(self, seed=0, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(VOCABULARY, 5)
        self.up, self.down = nn.Linear(5, 6), nn.Linear(6, 5, bias=False)
        self.expert = nn.Linear(5, 6, bias=False)
        self.head = nn.Linear(5, VOCABULARY, bias=False)
        self.to(dtype)

    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.head(x + self.down(self.up(x).tanh()))


def spread(model, strategy, world):
    """The model, and which of how many parts of a batch this rank takes."""
    if strategy == "ddp":
        return DistributedDataParallel(model, find_unused_parameters=True), (dist.get_rank(), world)
    mesh = mesh_of(2, 2) if strategy in ("hsdp", "fsdp+tp") else mesh_of(world)
    if "tp" in strategy:
        styles = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(model, mesh if strategy == "tp" else mesh["tp"], styles)
    if strategy == "tp":
        return model, (0, 1)
    mesh = mesh["dp"] if strategy == "fsdp+tp" else mesh
    part = (dist.get_rank(), world) if strategy == "hsdp" else (mesh.get_local_rank(), mesh.size())
    return fully_shard(model, mesh=mesh), part


def optimizer_for(name, model, **options):
    if name == "Hybrid":
        return build(name, model, sinkhorn=dict(steps=3), **options)
    return build(name, model.parameters(), **options)


def train(model, optimizer, steps, part=(0, 1)):
    for step in steps:
        batch = torch.randint(VOCABULARY, (8, 2), generator=torch.Generator().manual_seed(step))
        tokens, targets = batch.chunk(part[1])[part[0]].T
        F.cross_entropy(model(tokens), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def single_run(name, steps, **options):
    model = Model()
    return train(model, optimizer_for(name, model, **options), range(steps))


@pytest.mark.parametrize(
    ("world", "strategy"), [(2, "ddp"), (2, "fsdp"), (2, "tp"), (4, "hsdp"), (4, "fsdp+tp")]
)
@pytest.mark.parametrize("name", ["Lamb", "Hybrid"])
def test_training_equals_one_process(world, strategy, name):
    options = dict(max_grad_norm=0.5)
    model, part = spread(Model(), strategy, world)
    optimizer = train(model, optimizer_for(name, model, **options), range(3), part)
    assert_same_run(optimizer, single_run(name, 3, **options), **CLOSE)


@pytest.mark.parametrize(("world", "strategy"), [(2, "fsdp"), (2, "tp"), (4, "fsdp+tp")])
def test_state_follows_a_model_that_is_sharded_midway(world, strategy):
    model = Model()
    optimizer = train(model, optimizer_for("AdamW", model), range(2))
    model, part = spread(model, strategy, world)
    train(model, optimizer, range(2, 4), part)
    assert_same_run(optimizer, single_run("AdamW", 4), **CLOSE)
    assert optimizer.state[model.up.weight]["exp_avg"].placements == model.up.weight.placements
    assert len(optimizer.state) == len(list(model.parameters()))


@on_two
@pytest.mark.parametrize("built", ["before sharding", "before materialising"])
def test_state_follows_a_sharded_model_out_of_meta(world, built):
    with torch.device("meta"):
        model = Model()
    optimizer = optimizer_for("Adafactor", model) if built == "before sharding" else None
    model, part = spread(model, "fsdp", world)
    optimizer = optimizer or optimizer_for("Adafactor", model)
    model.to_empty(device="cpu")
    options = StateDictOptions(full_state_dict=True)
    dcp.state_dict.set_model_state_dict(model, Model().state_dict(), options=options)
    train(model, optimizer, range(2), part)
    assert_same_run(optimizer, single_run("Adafactor", 2), **CLOSE)


@on_two
def test_state_follows_a_sharded_model_that_is_cast(world):
    model, part = spread(Model(dtype=torch.float32), "fsdp", world)
    optimizer = optimizer_for("AdamW", model)
    train(model.double(), optimizer, range(2), part)
    assert_same_run(optimizer, single_run("AdamW", 2), **CLOSE)


@on_two
def test_an_evaluation_pass_does_not_mislead_the_optimizer(world):
    """FSDP leaves gathered copies in the model after it."""
    model, part = spread(Model(), "fsdp", world)
    optimizer = train(model, optimizer_for("AdamW", model), range(1), part)
    with torch.no_grad():
        model(torch.zeros(1, dtype=torch.long))
    assert not isinstance(model.up.weight, DTensor)
    optimizer.state_dict()
    train(model, optimizer, range(1, 2), part)
    assert_same_run(optimizer, single_run("AdamW", 2), **CLOSE)


@on_two
def test_a_trainer_may_swap_the_parameters(world):
    """As accelerate does for FSDP2, by way of placeholders."""
    first = Model()
    optimizer = train(first, optimizer_for("Lamb", first), range(2))
    group = optimizer.param_groups[0]
    group["params"][:] = [torch.empty(1) for _ in group["params"]]
    model, part = spread(copy.deepcopy(first), "fsdp", world)
    group["params"] = list(model.parameters())
    train(model, optimizer, range(2, 4), part)
    assert_same_run(optimizer, single_run("Lamb", 4), **CLOSE)
    assert set(optimizer.state) == set(model.parameters())


@on_two
def test_a_sharded_optimizer_can_be_copied(world):
    model, part = spread(Model(), "fsdp", world)
    optimizer = train(model, optimizer_for("AdamW", model), range(1), part)
    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert_same_run(twin, optimizer, **EXACT)
        for param in twin.param_groups[0]["params"]:
            param.grad = torch.ones_like(param)
        twin.step()
        assert (twin.global_step, optimizer.global_step) == (2, 1)


@on_two
def test_replicas_stay_bit_equal(world):
    """Different seeds, half-precision weights and state, and a resume in the middle."""
    model, part = spread(Model(seed=dist.get_rank(), dtype=torch.bfloat16), "ddp", world)
    random_state = torch.get_rng_state()
    first, second = (optimizer_for("AdamW", model, state_dtype=torch.bfloat16) for _ in range(2))
    second.load_state_dict(train(model, first, range(5), part).state_dict())
    train(model, second, range(5, 10), part)
    assert torch.equal(torch.get_rng_state(), random_state)

    state = [tensor for held in second.state.values() for tensor in held.values()]
    own = torch.cat([t.detach().flatten().double() for t in [*model.parameters(), *state]])
    first_ranks = own.clone()
    dist.broadcast(first_ranks, 0)
    assert torch.equal(own, first_ranks)


@on_two
def test_the_first_fsdp_serves_elementwise_rules_and_refuses_others(world):
    single, model = Model(), Model()
    del single.expert, model.expert  # it would give the expert a zero gradient
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    for name, options in (("Lamb", {}), ("AdamW", dict(max_grad_norm=1.0))):
        with pytest.raises(ValueError, match="use fully_shard"):
            optimizer_for(name, model, **options)
    train(model, optimizer_for("AdamW", model), range(2), (dist.get_rank(), world))
    train(single, optimizer_for("AdamW", single), range(2))
    with FullyShardedDataParallel.summon_full_params(model):
        torch.testing.assert_close(list(model.parameters()), list(single.parameters()), **CLOSE)


# torch.distributed.checkpoint


def contents(model, optimizer, **options):
    weights, state = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    return {"model": weights, "optimizer": state}


def restore(model, optimizer, saved, **options):
    states = dict(model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    set_state_dict(model, optimizer, **states, options=StateDictOptions(**options))


def resumed(name, model, folder, no_dist=False, **options):
    optimizer = optimizer_for(name, model, lr=1.0)
    saved = contents(model, optimizer, **options)
    dcp.load(saved, checkpoint_id=folder, no_dist=no_dist)
    restore(model, optimizer, saved, **options)
    return optimizer


def save_after_two_steps(name, folder):
    model, part = spread(Model(), "fsdp", 2)
    optimizer = train(model, optimizer_for(name, model), range(2), part)
    dcp.save(contents(model, optimizer), checkpoint_id=folder)


def resume_on_four(name, folder):
    model, part = spread(Model(seed=1), "fsdp+tp", 4)
    optimizer = train(model, resumed(name, model, folder), range(2, 4), part)
    assert_same_run(optimizer, single_run(name, 4), **CLOSE)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", ["Adafactor", "Hybrid"])
def test_saved_on_two_ranks_resumes_on_four_or_one(tmp_path, name):
    ranks_of(2).run(save_after_two_steps, name=name, folder=tmp_path)
    ranks_of(4).run(resume_on_four, name=name, folder=tmp_path)
    model = Model(seed=1)
    optimizer = train(model, resumed(name, model, tmp_path, no_dist=True), range(2, 4))
    assert_same_run(optimizer, single_run(name, 4), **CLOSE)


@on_two
@pytest.mark.parametrize(("strategy", "flat"), [("ddp", False), ("fsdp", False), ("fsdp", True)])
def test_resumes_exactly_with_an_expert_never_used(world, tmp_path, strategy, flat):
    options = dict(flatten_optimizer_state_dict=flat)
    model, part = spread(Model(dtype=torch.bfloat16), strategy, world)
    optimizer = train(model, optimizer_for("Lamb", model), range(2), part)
    saved = contents(model, optimizer, **options)
    dcp.save(saved, checkpoint_id=tmp_path)
    if not flat:
        expert = saved["optimizer"]["state"]["expert.weight"]
        assert expert.keys() == saved["optimizer"]["state"]["up.weight"].keys()
        assert expert["step"] == 0

    other, part = spread(Model(seed=1, dtype=torch.bfloat16), strategy, world)
    second = train(other, resumed("Lamb", other, tmp_path, **options), range(2, 4), part)
    assert_same_run(second, train(model, optimizer, range(2, 4), part), **EXACT)


@on_two
def test_whole_checkpoints_move_between_one_process_and_shards(world):
    single = Model()
    saved = contents(single, train(single, optimizer_for("Adafactor", single), range(2)))
    model, part = spread(Model(seed=1), "fsdp", world)
    optimizer = optimizer_for("Adafactor", model)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    weights, state = saved.values() if dist.get_rank() == 0 else ({}, {})
    dcp.state_dict.set_model_state_dict(model, weights, options=options)
    dcp.state_dict.set_optimizer_state_dict(model, optimizer, state, options=options)
    train(model, optimizer, range(2, 3), part)

    back = optimizer_for("Adafactor", single)
    single.load_state_dict({name: whole(value) for name, value in model.state_dict().items()})
    back.load_state_dict(optimizer.state_dict())
    assert_same_run(train(single, back, range(3, 4)), single_run("Adafactor", 4), **CLOSE)


@on_two
def test_another_algorithms_distributed_checkpoint_is_refused(world, tmp_path):
    save_after_two_steps("Adam", tmp_path)
    model, _ = spread(Model(), "fsdp", world)
    with pytest.raises(ValueError, match="saved by Adam, not AdamW"):
        resumed("AdamW", model, tmp_path)
