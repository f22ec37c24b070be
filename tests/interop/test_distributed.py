"""`load_distributed` in one process, and `to_torch`. tests/distributed has them on shards."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import static_optim
from static_optim.algorithms import exported
from static_optim.interop import load_distributed, to_torch
from tests import namesakes
from tests.support import MATRICES_ONLY, assert_identical, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
either_form = pytest.mark.parametrize("flat", [False, True], ids=["nested", "flat"])


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 9)).double()


def by_rank(model):
    params = list(model.parameters())
    vectors = {"params": [p for p in params if p.ndim == 1], "lr": 0.003}
    return [{"params": [p for p in params if p.ndim > 1]}, vectors]


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(torch.arange(6) + step % 3).sin().sum().backward()
        optimizer.step()
    return optimizer


def state_of(model, optimizer, flat):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    return get_optimizer_state_dict(model, optimizer, options=options)


def save(folder, model, optimizer, flat=False):
    dcp.save({"optimizer": state_of(model, optimizer, flat)}, checkpoint_id=folder)


@either_form
@pytest.mark.parametrize(("name", "settings"), [c for c in namesakes.CASES if c.id[-1] == "1"])
def test_every_namesake_goes_on_as_torch_does(tmp_path, name, settings, flat):
    model = network()
    theirs = train(model, getattr(torch.optim, name)(by_rank(model), **settings), range(3))
    save(tmp_path, model, theirs, flat)
    other = copy.deepcopy(model)
    load_distributed(tmp_path, other, ours := getattr(static_optim, name)(by_rank(other)))
    namesakes.assert_same(train(other, ours, range(3, 6)), train(model, theirs, range(3, 6)))


@either_form
@pytest.mark.parametrize("name", exported())
def test_each_of_ours_comes_back_exactly(tmp_path, name, flat):
    def built(model, **settings):
        params = by_rank(model)[:1] if name in MATRICES_ONLY else by_rank(model)
        needed = dict(bs=4) if name == "SophiaG" else {}
        optimizer = exported()[name](params, ema=0.5, **needed, **settings)
        getattr(optimizer, "attach", len)(model)
        return optimizer

    model = network()
    save(tmp_path, model, first := train(model, built(model, lr=0.01), range(2)), flat)
    other = network()
    other.load_state_dict(model.state_dict())
    load_distributed(tmp_path, other, second := built(other, lr=1.0))
    train(model, first, range(2, 4)), train(other, second, range(2, 4))
    assert_identical(snapshot(second), snapshot(first))


def test_the_key_may_be_nested_or_empty_and_the_model_wrapped(tmp_path):
    model = network()
    theirs = train(model, torch.optim.AdamW(model.parameters()), range(2))
    saved = state_of(model, theirs, flat=False)
    for key, everything in (("", saved), ("app.optim", {"app": {"optim": saved}})):
        dcp.save(everything, checkpoint_id=tmp_path / f"in_{key}")
        ours = static_optim.AdamW(list(model.parameters())[::-1])
        load_distributed(tmp_path / f"in_{key}", torch.compile(model), ours, key)
        for param in model.parameters():
            assert torch.equal(ours.state[param]["exp_avg"], theirs.state[param]["exp_avg"])


def another_size():
    return nn.Sequential(*network()[:3], nn.Linear(6, 8).double())


@pytest.mark.parametrize(
    ("model_of", "algorithm", "groups_of", "key", "message"),
    [
        (network, "AdamW", by_rank, "optim", r"no optimizer under 'optim'.*\['optimizer'\]"),
        (network, "Lion", by_rank, "optimizer", "Lion cannot load"),
        (network, "AdamW", nn.Module.parameters, "optimizer", "different values of lr"),
        (another_size, "AdamW", by_rank, "optimizer", r"has shape \(9, 6\), expected \(8, 6\)"),
        (lambda: nn.Sequential(network()), "AdamW", by_rank, "optimizer", "no parameter '0.0."),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(
    tmp_path, model_of, algorithm, groups_of, key, message
):
    model = network()
    save(tmp_path, model, train(model, torch.optim.AdamW(by_rank(model)), range(2)))
    model = model_of()
    ours = train(model, getattr(static_optim, algorithm)(groups_of(model)), range(1))
    before = snapshot(ours)
    with pytest.raises(ValueError, match=message):
        load_distributed(tmp_path, model, ours, key)
    assert_identical(snapshot(ours), before)


@either_form
@pytest.mark.parametrize("groups_of", [nn.Module.parameters, by_rank])
def test_hybrid_from_groups_loads_with_torchs_own_functions(tmp_path, groups_of, flat):
    def built(keep_empty_groups=None):
        optimizer = static_optim.Hybrid(groups_of(model := network()))
        optimizer.attach(model, keep_empty_groups=keep_empty_groups)
        return model, optimizer

    # Releases kept the empty groups, and so numbered the others as this one does.
    for kept in (True, None):
        model, first = built(kept)
        save(folder := tmp_path / str(kept), model, train(model, first, range(2)), flat)
        other, second = built()
        assert all(group["params"] for group in second.param_groups)
        other.load_state_dict(model.state_dict())
        dcp.load(saved := {"optimizer": state_of(other, second, flat)}, checkpoint_id=folder)
        options = StateDictOptions(flatten_optimizer_state_dict=flat)
        set_optimizer_state_dict(other, second, saved["optimizer"], options=options)
        train(model, first, range(2, 4)), train(other, second, range(2, 4))
        assert_identical(snapshot(second), snapshot(first))


@pytest.mark.parametrize(("name", "settings"), namesakes.CASES)
def test_torch_goes_on_from_ours(name, settings):
    ours, reference = (
        namesakes.build(library, name, settings, torch.float64)
        for library in (static_optim, torch.optim)
    )
    namesakes.train(ours, range(4)), namesakes.train(reference, range(9))
    namesakes.train(theirs := to_torch(ours), range(4, 9))
    assert type(theirs) is type(reference)
    namesakes.assert_same(theirs, reference)


def test_torch_gets_eight_bits_as_floats():
    model = network().float()
    ours = train(model, static_optim.AdamW(model.parameters(), state_dtype=torch.int8), range(2))
    wide = static_optim.AdamW(model.parameters())
    wide.load_state_dict(ours.state_dict())
    for param, held in to_torch(ours).state.items():
        assert_identical(held["exp_avg_sq"], wide.state[param]["exp_avg_sq"])


def test_what_torch_cannot_go_on_with_is_named():
    params = list(network().parameters())
    with pytest.raises(ValueError, match=r"torch\.optim has no Lion"):
        to_torch(static_optim.Lion(params))
    with pytest.raises(ValueError, match="cannot go on with this cautious"):
        to_torch(static_optim.AdamW(params, cautious=True))
    with pytest.warns(UserWarning, match="goes on without max_grad_norm"):
        to_torch(static_optim.AdamW(params, max_grad_norm=1.0))
