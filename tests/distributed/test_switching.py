"""`load_distributed` on shards, from the checkpoints of torch's optimizers and of ours."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from static_optim import interop
from tests.distributed.common import assert_same_run, whole
from tests.distributed.ranks import ranks_of
from tests.distributed.test_models import (
    CLOSE,
    EXACT,
    Model,
    contents,
    optimizer_for,
    restore,
    single_run,
    spread,
    train,
)

on_two = pytest.mark.parametrize("world", [2])


def torchs_adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.02)


def save_on_two(name, folder, flat=False, **options):
    model, part = spread(Model(), "fsdp", 2)
    optimizer = torchs_adamw(model) if name == "torch" else optimizer_for(name, model, **options)
    train(model, optimizer, range(2), part)
    dcp.save(contents(model, optimizer, flatten_optimizer_state_dict=flat), checkpoint_id=folder)
    return optimizer


def switched(name, folder, strategy, world, **options):
    model, part = spread(Model(seed=1), strategy, world)
    saved = {"model": get_model_state_dict(model)}
    dcp.load(saved, checkpoint_id=folder)
    set_model_state_dict(model, saved["model"])
    optimizer = optimizer_for(name, model, lr=1.0, **options)
    interop.load_distributed(folder, model, optimizer)
    return model, optimizer, part


def go_on(name, folder, strategy, world):
    model, optimizer, part = switched(name, folder, strategy, world)
    train(model, optimizer, range(2, 4), part)
    assert_same_run(optimizer, single_run(name, 4), **CLOSE)


@pytest.mark.parametrize(
    ("saved_by", "name", "flat", "strategy", "ranks"),
    [
        ("torch", "AdamW", False, "fsdp+tp", 4),
        ("torch", "AdamW", True, "ddp", 2),
        ("Hybrid", "Hybrid", False, "hsdp", 4),
        ("Hybrid", "Hybrid", True, "fsdp", 2),
        ("SOAP", "SOAP", True, "fsdp+tp", 4),
    ],
)
def test_a_run_goes_on_with_other_shards(tmp_path, saved_by, name, flat, strategy, ranks):
    ranks_of(2).run(save_on_two, name=saved_by, folder=tmp_path, flat=flat)
    ranks_of(ranks).run(go_on, name=name, folder=tmp_path, strategy=strategy, world=ranks)


@on_two
@pytest.mark.parametrize(("saved", "live"), [(torch.int8, None), (None, torch.int8)])
def test_shards_change_their_storage(world, tmp_path, saved, live):
    first = save_on_two("AdamW", tmp_path, state_dtype=saved)
    model, optimizer, _ = switched("AdamW", tmp_path, "fsdp", world, state_dtype=live)
    expected = optimizer_for("AdamW", model, state_dtype=live)
    expected.load_state_dict(first.state_dict())
    assert_same_run(optimizer, expected, **EXACT)


@on_two
def test_shards_go_back_to_torch(world, tmp_path):
    model, part = spread(Model(), "fsdp", world)
    model.expert.requires_grad_(False)
    ours = train(model, optimizer_for("AdamW", model), range(2), part)
    dcp.save(contents(model, interop.to_torch(ours)), checkpoint_id=tmp_path)

    model, part = spread(Model(seed=1), "fsdp", world)
    model.expert.requires_grad_(False)
    saved = contents(model, theirs := torchs_adamw(model))
    dcp.load(saved, checkpoint_id=tmp_path)
    restore(model, theirs, saved)
    train(model, theirs, range(2, 4), part)
    expected = single_run("AdamW", 4).param_groups[0]["params"]
    torch.testing.assert_close([whole(p) for p in model.parameters()], expected, **CLOSE)
