"""Ranks that hold different parameters: torch's pipeline schedules, and its ZeRO."""

import copy
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn import functional as F

import static_optim
from tests.distributed.common import build, collectives, mesh_of, whole
from tests.support import compile_counted

WORDS, MICRO_BATCHES = 7, 4
CLOSE = dict(rtol=1e-6, atol=1e-8)
on_two, on_four = (pytest.mark.parametrize("world", [world]) for world in (2, 4))


def model_in(count):
    """A language model in that many stages, whose sizes leave uneven shards."""
    torch.manual_seed(0)
    stages = [nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(count)]
    stages[0].insert(0, nn.Embedding(WORDS, 5))
    stages[-1].append(nn.Linear(5, WORDS))
    return nn.Sequential(*stages).double()


def batch(step):
    return torch.randint(WORDS, (2, 16), generator=torch.Generator().manual_seed(step))


def optimizer_for(name, parts, **options):
    params = [param for part in parts for param in part.parameters()]
    if name != "Hybrid":
        return build(name, params, **options)
    return build(name, list(parts), sinkhorn=dict(steps=3), **options)


def train_alone(model, optimizer):
    for step in range(3):
        tokens, targets = batch(step)
        F.cross_entropy(model(tokens), targets).backward()
        optimizer.step()
        optimizer.zero_grad()


def train_pipeline(model, places, optimizer, group, share=(0, 1)):
    stages = [
        pipelining.PipelineStage(model[i], i, len(model), torch.device("cpu"), group=group)
        for i in places
    ]
    if len(stages) == 1:
        schedule = pipelining.Schedule1F1B(stages[0], MICRO_BATCHES, F.cross_entropy)
    else:
        schedule = pipelining.ScheduleInterleaved1F1B(stages, MICRO_BATCHES, F.cross_entropy)
    for step in range(3):
        tokens, targets = batch(step).chunk(share[1], 1)[share[0]]
        optimizer.zero_grad()
        schedule.step(tokens) if 0 in places else schedule.step(target=targets)
        optimizer.step()


def assert_same_weights(parts, expected):
    actual = [whole(param) for part in parts for param in part.parameters()]
    torch.testing.assert_close(actual, [p for part in expected for p in part.parameters()], **CLOSE)


@on_four
@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Prodigy", "Hybrid"])
def test_two_stages_by_two_shards_equal_one_process(world, name):
    single, model, mesh = model_in(2), model_in(2), mesh_of(2, 2)
    reference = optimizer_for(name, single, max_grad_norm=0.05)
    train_alone(single, reference)

    place, shard = mesh.get_coordinate()
    optimizer = optimizer_for(
        name, [fully_shard(model[place], mesh=mesh["tp"])], max_grad_norm=0.05
    )
    optimizer.span_ranks(mesh.get_group(0))
    train_pipeline(model, [place], optimizer, mesh.get_group(0), (shard, 2))
    assert_same_weights([model[place]], [single[place]])
    assert optimizer.grad_norm.item() == pytest.approx(reference.grad_norm.item())
    assert reference.grad_norm > 0.05


@on_two
@pytest.mark.parametrize("name", ["Prodigy", "Hybrid"])
def test_a_rank_may_hold_several_stages(world, name):
    single, model, places = model_in(4), model_in(4), range(dist.get_rank(), 4, 2)
    options = dict(max_grad_norm=0.05, statistics=True)
    train_alone(single, optimizer_for(name, single, **options))
    optimizer = optimizer_for(name, [model[i] for i in places], **options)
    optimizer.span_ranks(dist.group.WORLD)
    train_pipeline(model, places, optimizer, dist.group.WORLD)
    assert_same_weights([model[i] for i in places], [single[i] for i in places])


@pytest.mark.parametrize(("world", "name"), [(2, "Hadron"), (2, "KFAC"), (4, "Hadron")])
def test_stages_with_curvature_equal_one_process(world, name):
    """On four ranks each stage has two replicas, which pool their statistics."""
    single, model, mesh = model_in(2), model_in(2), mesh_of(2, world // 2)
    settings = dict(TCov=1, stat_decay=0.5, max_grad_norm=0.05)
    place, replica = mesh.get_coordinate()
    reference = build(name, single.parameters(), **settings)
    reference.attach(single, [dist.new_group([r]) for r in range(world)][dist.get_rank()])
    train_alone(single, reference)

    def average_gradients(*_):
        for param in model[place].parameters():
            dist.all_reduce(param.grad.div_(world // 2), group=mesh.get_group(1))

    optimizer = build(name, model[place].parameters(), **settings)
    optimizer.attach(model[place], mesh.get_group(1), gradient_scale=1 / MICRO_BATCHES)
    optimizer.span_ranks(mesh.get_group(0))
    optimizer.register_step_pre_hook(average_gradients)
    train_pipeline(model, [place], optimizer, mesh.get_group(0), (replica, world // 2))
    assert_same_weights([model[place]], [single[place]])


@on_two
def test_stages_do_not_pool_their_statistics_unasked(world):
    stage = model_in(4)[1 + dist.get_rank()]  # with equal names and shapes
    optimizer, before = static_optim.KFAC(stage), copy.deepcopy(stage)
    stage(torch.ones(3, 5).double()).sum().backward()
    with pytest.raises(ValueError, match=r"different layers or weights.*process_group"):
        optimizer.step()
    assert_same_weights([stage], [before])


class Halves:
    """Each rank has one of two weights, beside an optimizer of both."""

    def __init__(self, name, **options):
        self.both = [nn.Parameter(torch.linspace(1, 2, 6 + i).double()) for i in range(2)]
        self.own = copy.deepcopy(self.both[dist.get_rank()])
        self.reference = build(name, self.both, **options | dict(backend="plain"))
        self.optimizer = build(name, [self.own], **options)
        self.optimizer.span_ranks(dist.group.WORLD)

    def step(self, *values, take=None):
        for param, value in zip(self.both, values, strict=True):
            param.grad = None if value is None else torch.full_like(param, value)
        self.own.grad = copy.deepcopy(self.both[dist.get_rank()].grad)
        (take or self.optimizer.step)()
        self.reference.step()
        torch.testing.assert_close(self.own, self.both[dist.get_rank()], **CLOSE)
        assert self.optimizer.skipped_steps == self.reference.skipped_steps


@on_two
def test_one_stages_overflow_or_spike_is_skipped_by_all(world):
    halves = Halves("AdamW", skip_nonfinite=True, skip_spikes=6.0)
    for step in range(140):
        halves.step(1 + step % 3 / 10, 1.0)
    halves.step(1.0, math.inf)
    halves.step(1e3, 1.0)
    halves.step(1.0, 1.0)
    assert halves.optimizer.skipped_steps == 2


@on_two
def test_a_scaler_skips_on_every_stage(world):
    halves, scaler = Halves("AdamW"), torch.amp.GradScaler("cpu")
    before = halves.own.detach().clone()
    scaler.scale(halves.own.sum() * (math.inf if dist.get_rank() else 1.0)).backward()
    scaler.step(halves.optimizer)
    assert torch.equal(halves.own, before) and halves.optimizer.skipped_steps == 1


@on_two
@pytest.mark.parametrize("path", ["auto", "compiled"])
def test_a_stage_without_gradients_joins_the_sums_and_learns_the_shared_numbers(world, path):
    warnings.filterwarnings("ignore", "No parameter has a gradient")
    halves = Halves("Prodigy", max_grad_norm=1.0)
    take = compile_counted(halves.optimizer.step)[0] if path == "compiled" else None
    for values in ((1.0, 2.0), (3.0, 1.0), (1.0, None), (None, None), (2.0, 1.0)):
        halves.step(*values, take=take)


@on_two
def test_spanning_costs_a_few_numbers_and_only_if_a_step_needs_them(world):
    for options, expected in (({}, []), (dict(max_grad_norm=1.0), [("all_reduce", 1)])):
        halves = Halves("Lamb", **options)
        with collectives() as seen:
            halves.step(1.0, 2.0)
        assert seen == expected
    prodigy = Halves("Prodigy")
    with collectives() as seen:
        prodigy.step(1.0, 2.0)
    assert seen == [("all_reduce", 1), ("all_reduce", 1), ("all_reduce", 4)]
    halves.optimizer.span_ranks(None)
    with collectives() as seen:
        halves.optimizer.step()
    assert seen == []


@on_two
def test_groups_that_cannot_be_spanned_are_refused_on_every_rank(world):
    sharded = optimizer_for("AdamW", [fully_shard(model_in(2), mesh=mesh_of(2))])
    with pytest.raises(ValueError, match="share a mesh"):
        sharded.span_ranks(dist.group.WORLD)
    with pytest.raises(TypeError, match="expected a process group"):
        sharded.span_ranks([0, 1])
    unlike = optimizer_for(["AdamW", "Prodigy"][dist.get_rank()], model_in(2))
    with pytest.raises(ValueError, match=r"Prodigy.*every rank must have some"):
        unlike.span_ranks(dist.group.WORLD)


@on_two
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Lamb", dict(max_grad_norm=0.05)),
        ("Prodigy", dict(d0=0.02)),
        ("AdamW", dict(skip_nonfinite=True, statistics=True)),
    ],
)
def test_torchs_zero_equals_one_process_and_is_refused_until_it_spans(world, name, options):
    single, model, algorithm = model_in(2), model_in(2), getattr(static_optim, name)
    train_alone(single, algorithm(single.parameters(), lr=0.5, **options))
    zero = ZeroRedundancyOptimizer(model.parameters(), algorithm, lr=0.5, **options)
    with pytest.raises(RuntimeError, match="span_ranks"):
        train_alone(model, zero)
    zero.zero_grad()
    zero.optim.span_ranks(zero.process_group)
    train_alone(model, zero)
    assert_same_weights([model], [single])


@on_two
def test_under_torchs_zero_all_ranks_skip_what_one_finds_and_it_names_the_tensor(world):
    model = model_in(2)
    before, matrices = copy.deepcopy(model), [p for p in model.parameters() if p.ndim == 2]
    zero = ZeroRedundancyOptimizer(
        matrices, static_optim.Muon, skip_nonfinite=True, statistics=True
    )
    zero.optim.span_ranks(zero.process_group)
    for matrix in matrices:
        matrix.grad = torch.full_like(matrix, math.inf if matrix is matrices[0] else 1.0)
    zero.step()
    assert zero.optim.skipped_steps == 1
    assert_same_weights([model], [before])
    overflowed = zero.optim.statistics()["grad_norm"].isinf().tolist()
    assert overflowed == [each is matrices[0] for each in zero.optim.param_groups[0]["params"]]

    train_alone(before, static_optim.Muon([p for p in before.parameters() if p.ndim == 2]))
    zero.zero_grad()
    train_alone(model, zero)
    assert_same_weights([model], [before])


@on_two
def test_torchs_zero_refuses_what_it_would_get_wrong(world):
    model = model_in(2)
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
        ZeroRedundancyOptimizer(model.parameters(), static_optim.KFAC).optim.attach(model)
    zero = ZeroRedundancyOptimizer(model.parameters(), static_optim.AdamW, ema=0.9)
    with pytest.raises(RuntimeError, match="every ZeRO"), zero.optim.averaged():
        pass
