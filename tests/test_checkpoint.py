"""Checkpoints that must be refused, and committed ones that every release must load."""

import copy

import pytest
import torch
from torch import nn

import static_optim
from static_optim.runtime.checkpoints.writing import FORMAT_VERSION
from tests.fixtures import checkpoints, pickles


def trained(algorithm=static_optim.AdamW, shapes=((3, 2), (4,)), steps=1, **settings):
    params = [nn.Parameter(torch.ones(shape)) for shape in shapes]
    optimizer = algorithm([{"params": [param]} for param in params], **settings)
    for _ in range(steps):
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer.step()
    return optimizer


def snapshot(optimizer):
    saved = copy.deepcopy(optimizer.state_dict())
    groups = [{key: repr(value) for key, value in g.items()} for g in saved["param_groups"]]
    return groups, {key: {n: t.tolist() for n, t in s.items()} for key, s in saved["state"].items()}


def assert_refused(optimizer, saved, message):
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=f"{type(optimizer).__name__} cannot load .*{message}"):
        optimizer.load_state_dict(saved)
    assert snapshot(optimizer) == before


def last_group(saved):
    return saved["param_groups"][-1]


# Each is done to the end of the checkpoint, by when a careless load would have changed something.
DAMAGE = {
    "no 'state'": lambda s: s.pop("state"),
    "no 'param_groups'": lambda s: s.pop("param_groups"),
    "1 groups and the optimizer has 2": lambda s: s["param_groups"].pop(),
    "group 1 is a NoneType": lambda s: s["param_groups"].__setitem__(1, None),
    "no list of 'params'": lambda s: last_group(s).pop("params"),
    "has 0 parameters": lambda s: last_group(s)["params"].clear(),
    r"lacks \['betas'\]: it is cut short": lambda s: last_group(s).pop("betas"),
    r"lacks \['global_step'\]: it is cut short": lambda s: last_group(s).pop("global_step"),
    r"lacks state \['exp_avg_sq'\]: it is cut short": lambda s: s["state"][1].pop("exp_avg_sq"),
    "0 of group 1 lacks state .*cut short": lambda s: s["state"].pop(1),
    "not a dict for each parameter": lambda s: s["state"].update({1: torch.ones(4)}),
    r"'exp_avg' .* has shape \(3,\)": lambda s: s["state"][1].update(exp_avg=torch.ones(3)),
    "'exp_avg' .* must be a tensor": lambda s: s["state"][1].update(exp_avg="0"),
    "dense and real": lambda s: s["state"][1].update(exp_avg=torch.ones(4).to_sparse()),
    "holds no values": lambda s: s["state"][1].update(exp_avg=torch.ones(4, device="meta")),
    "step count .* got -1": lambda s: s["state"][1]["step"].fill_(-1),
    "step count .* got nan": lambda s: s["state"][1].update(step=torch.tensor(torch.nan)),
    "step count .* got 1.5": lambda s: s["state"][1].update(step=1.5),
    "global_step must be a whole": lambda s: last_group(s).update(global_step=-3),
    "amsgrad of group 1 must be True": lambda s: last_group(s).update(amsgrad="false"),
    "maximize of group 1 must be True": lambda s: last_group(s).update(maximize=None),
    "lr must": lambda s: last_group(s).update(lr=float("nan")),
    "unknown format version, '1'": lambda s: last_group(s).update(format_version="1"),
    "'stateless' must": lambda s: last_group(s).update(stateless=None),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_refused(message):
    saved = copy.deepcopy(trained(steps=2, lr=0.5).state_dict())
    DAMAGE[message](saved)
    assert_refused(trained(), saved, message)


@pytest.mark.parametrize("saved", [None, [], nn.Linear(1, 1).state_dict()], ids=type)
def test_what_is_no_optimizers_checkpoint_is_refused(saved):
    assert_refused(trained(), saved, "not an optimizer's")


def test_a_newer_format_is_refused_whatever_it_holds():
    newer = {"saved_by": "AdamW", "format_version": FORMAT_VERSION + 1}
    assert_refused(trained(), {"param_groups": [newer]}, "newer than .* upgrade static_optim")


def test_other_shapes_are_refused():
    saved = trained(shapes=((2, 3), (4,))).state_dict()
    assert_refused(trained(), saved, r"shape \(2, 3\), expected \(3, 2\)")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("AdamW", "SGD"),
        ("AdamW", "Adam"),
        ("Adam", "NAdam"),
        ("Adam", "RAdam"),
        ("RAdam", "Adam"),
        ("Adamax", "Adam"),
        ("Lamb", "AdamW"),
        ("Lion", "AdamW"),
        ("SGD", "RMSprop"),
        ("Adafactor", "Adagrad"),
    ],
)
def test_torchs_checkpoint_of_another_algorithm_is_refused(ours, theirs):
    saved = trained(getattr(torch.optim, theirs)).state_dict()
    if (ours, theirs) == ("AdamW", "Adam") and torch.__version__ < "2.6":
        pytest.skip("this torch saves the two alike")
    assert_refused(trained(getattr(static_optim, ours)), saved, "")


@pytest.mark.parametrize("name", checkpoints.NAMES)
def test_every_other_algorithms_checkpoint_is_refused_by_name(name):
    optimizer = checkpoints.build(name)[1]
    for other in set(checkpoints.NAMES) - {name}:
        saved = checkpoints.load(other)["optimizer"]
        assert_refused(optimizer, saved, f"saved by {saved['param_groups'][0]['saved_by']}")


def test_loading_shares_nothing_with_the_checkpoint():
    rate = torch.tensor(0.1)
    source, target = trained(lr=torch.tensor(0.5)), trained(lr=rate)
    source.param_groups[0]["tags"] = ["a"]
    target.load_state_dict(source.state_dict())
    assert target.param_groups[0]["lr"] is rate  # its owner may go on writing to it
    assert rate == 0.5

    before = snapshot(source)
    rate.fill_(0.25)
    target.param_groups[0]["tags"].append("b")
    target.step()
    assert snapshot(source) == before


def test_groups_that_share_a_tensor_get_their_own_rates():
    source, target = trained(lr=0.5), trained(lr=torch.tensor(0.1))
    source.param_groups[1]["lr"] = 0.25
    target.load_state_dict(source.state_dict())
    assert [group["lr"] for group in target.param_groups] == [0.5, 0.25]


def test_a_frozen_parameter_is_not_taken_for_a_lost_one():
    def optimizer_of(trainable):
        params = [nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2), trainable)]
        params[0].grad = torch.ones(2)
        return static_optim.AdamW(params)

    source, target = optimizer_of(trainable=False), optimizer_of(trainable=True)
    source.step()
    target.load_state_dict(source.state_dict())
    assert [int(held["step"]) for held in target.state.values()] == [1, 0]


@pytest.mark.parametrize("name", checkpoints.NAMES + checkpoints.VARIANTS)
def test_a_committed_checkpoint_resumes_with_the_recorded_steps(name):
    fixture = checkpoints.load(name)
    model, optimizer = checkpoints.build(name, resuming=True)
    model.load_state_dict(fixture["model"])
    optimizer.load_state_dict(fixture["optimizer"])
    before = checkpoints.weights(model, optimizer)
    for batch, expected in zip(fixture["batches"], fixture["weights"], strict=True):
        checkpoints.step(model, optimizer, batch)
        actual = checkpoints.weights(model, optimizer)
        torch.testing.assert_close(actual - before, expected - before, rtol=1e-3, atol=1e-6)
    assert optimizer.global_step == checkpoints.STEPS_BEFORE + len(fixture["batches"])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older torch cannot unpickle the models")
@pytest.mark.parametrize("name", ["AdamW", "Hadron", "Hybrid"])
def test_an_optimizer_that_a_release_pickled_whole_trains_on(name):
    model, optimizer, expected = torch.load(pickles.FILE, weights_only=False)[name]
    torch.testing.assert_close(pickles.train(model, optimizer), expected, rtol=1e-4, atol=1e-5)
