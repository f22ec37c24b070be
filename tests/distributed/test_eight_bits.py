"""8-bit state on shards, whose blocks may straddle ranks."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from static_optim import AdamW
from tests.distributed.common import LAYOUTS, Twins, collectives, shard, whole
from tests.distributed.ranks import ranks_of
from tests.support import compile_counted, relative_error

INT8 = dict(state_dtype=torch.int8)
SHAPES = [(7, 128), (1, 64), (9, 11), (75,)]  # whole blocks, an empty shard, and straddling ones


def specs_for(world):
    matrices = [(shape, layout) for shape in SHAPES[:3] for layout in LAYOUTS[world]]
    return [*matrices, (SHAPES[3], ((world,), [Shard(0)]))]


@pytest.mark.parametrize(
    ("world", "name", "path"),
    [
        (2, "AdamW", "auto"),
        (2, "AdamW", "triton"),
        (2, "Lamb", "plain"),
        (2, "Muon", "auto"),
        (4, "AdamW", "auto"),
    ],
)
def test_shards_have_the_scales_of_whole_tensors_and_train_alike(world, name, path):
    specs = specs_for(world)[: -1 if name == "Muon" else None]
    twins = Twins(name, specs, backend=path, **INT8)
    starts = [param.detach().clone() for param in twins.single]
    twins.train(1)
    for sharded, single in zip(twins.sharded, twins.single, strict=True):
        ours, theirs = twins.optimizer.state[sharded], twins.reference.state[single]
        for key in (key for key in theirs if key.endswith("_scales")):
            torch.testing.assert_close(whole(ours[key]), theirs[key], rtol=0, atol=0)
            codes = key.replace("_scales", "_codes")
            assert (whole(ours[codes]).int() - theirs[codes]).abs().max() <= 1
    twins.train(2)
    for sharded, single, start in zip(twins.sharded, twins.single, starts, strict=True):
        assert relative_error(whole(sharded) - start, single - start) < 0.15


@pytest.mark.parametrize("world", [2])
@pytest.mark.parametrize(("shapes", "messages"), [(SHAPES[:2], 0), ([*SHAPES, (130,)], 1)])
def test_only_straddling_blocks_take_a_message_and_all_take_one(world, shapes, messages):
    twins = Twins(
        "AdamW", [(shape, LAYOUTS[2][0]) for shape in shapes], torch.bfloat16, **INT8
    ).train(1)
    assert isinstance(twins.optimizer.state[twins.sharded[0]]["exp_avg_scales"], DTensor)
    with collectives() as seen:
        twins.optimizer.step()
    assert len(seen) == messages


@pytest.mark.parametrize("world", [2])
def test_a_compiled_step_on_shards_is_one_graph(world):
    specs = [(shape, LAYOUTS[2][0]) for shape in (SHAPES[0], SHAPES[3])]
    eager, compiled = (Twins("SGD", specs, **INT8) for _ in range(2))
    step, counter = compile_counted(compiled.optimizer.step)
    torch.testing.assert_close(
        *[list(map(whole, t.sharded)) for t in (eager.train(2), compiled.train(2, step))]
    )
    assert counter.frame_count == 1


def optimizer_on(layout, **options):
    generator = torch.Generator().manual_seed(0)
    params = [
        nn.Parameter(shard(torch.randn(s, generator=generator).bfloat16(), layout)) for s in SHAPES
    ]
    for param in params:
        param.grad = param.detach() * 3
    return AdamW(params, **options)


def all_of(optimizer):
    return [{key: whole(t) for key, t in held.items()} for held in optimizer.state.values()]


def save(folder):
    optimizer = optimizer_on(LAYOUTS[2][0], **INT8)
    optimizer.step()
    dcp.save(optimizer.state_dict(), checkpoint_id=folder)
    expected = all_of(optimizer)
    if torch.distributed.get_rank() == 0:
        torch.save(expected, folder / "expected.pt")


def load(folder, layout):
    optimizer = optimizer_on(layout, **INT8)
    dcp.load(saved := optimizer.state_dict(), checkpoint_id=folder, no_dist=layout is None)
    optimizer.load_state_dict(saved)
    torch.testing.assert_close(
        all_of(optimizer), torch.load(folder / "expected.pt"), rtol=0, atol=0
    )

    wide, again = optimizer_on(layout), optimizer_on(layout, **INT8)
    wide.load_state_dict(optimizer.state_dict())
    again.load_state_dict(wide.state_dict())
    for ours, theirs in zip(all_of(again), all_of(optimizer), strict=True):
        assert (ours["exp_avg_codes"].int() - theirs["exp_avg_codes"]).abs().max() <= 1


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_saved_on_two_ranks_it_loads_on_four_or_one_and_converts_there(tmp_path):
    ranks_of(2).run(save, folder=tmp_path)
    ranks_of(4).run(load, folder=tmp_path, layout=LAYOUTS[4][0])
    load(tmp_path, None)
