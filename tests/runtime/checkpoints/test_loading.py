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
@pytest.mark.parametrize("file", pickles.FILES, ids=lambda file: file.stem)
def test_optimizers_that_a_release_pickled_whole_train_on(file):
    for name, (model, optimizer, expected) in torch.load(file, weights_only=False).items():
        actual = pickles.train(model, optimizer)
        torch.testing.assert_close({name: actual}, {name: expected}, rtol=1e-4, atol=1e-5)
        assert optimizer.param_groups[0].get("max_grad_norm") == optimizer.options.max_grad_norm


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_has_no_key_for_an_option(flat, tmp_path):
    """Earlier releases wrote none, and `dcp.load` refuses a checkpoint that lacks a key."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as api

    layout = api.StateDictOptions(flatten_optimizer_state_dict=flat)
    model, options = nn.Linear(3, 2), dict(max_grad_norm=1.0, skip_nonfinite=True, packed=True)
    source = static_optim.AdamW(model.parameters())
    model(torch.ones(3)).sum().backward()
    source.step()
    dcp.save(api.get_optimizer_state_dict(model, source, options=layout), checkpoint_id=tmp_path)
    target = static_optim.AdamW(model.parameters(), state_dtype=torch.float32, **options)
    dcp.load(
        saved := api.get_optimizer_state_dict(model, target, options=layout), checkpoint_id=tmp_path
    )
    api.set_optimizer_state_dict(model, target, saved, options=layout)
    assert snapshot(target)[1] == snapshot(source)[1]
    assert options.items() <= target.param_groups[0].items()


@pytest.mark.parametrize(
    ("algorithm", "flag", "value"),
    [
        ("AdamW", "cautious", True),
        ("AdamW", "cautious_decay", True),
        ("AdamW", "max_grad_norm", 0.1),
        ("AdamW", "skip_nonfinite", True),
        ("Muon", "row_blocks", (1, 2)),
    ],
)
def test_a_load_restores_a_flag_whether_it_was_on_or_off(algorithm, flag, value):
    optimizer = trained(getattr(static_optim, algorithm), shapes=[(3, 2)])
    (group,), off = optimizer.param_groups, copy.deepcopy(optimizer.state_dict())
    group[flag] = value
    on = copy.deepcopy(optimizer.state_dict())
    optimizer.load_state_dict(off)
    assert not group.get(flag)
    optimizer.load_state_dict(on)
    assert group[flag] == value


def test_a_checkpoint_keeps_the_options_that_the_optimizer_was_built_with():
    optimizer = trained(max_grad_norm=2.0, cautious=True)
    optimizer.load_state_dict(trained(torch.optim.AdamW).state_dict())
    assert all(group["cautious"] for group in optimizer.param_groups)
    optimizer.load_state_dict(trained(max_grad_norm=1.0, backend="plain").state_dict())
    assert [(g["max_grad_norm"], g.get("backend")) for g in optimizer.param_groups] == [
        (2, None)
    ] * 2


def test_settings_under_which_the_rule_cannot_run_are_refused_before_the_load():
    optimizer = trained(static_optim.Adam, decoupled_weight_decay=True, cautious_decay=True)
    assert_refused(optimizer, trained(torch.optim.Adam, steps=3).state_dict(), "no effect")


def test_a_value_that_cannot_be_copied_stops_the_load_before_it_begins():
    optimizer, saved = trained(), trained(steps=3, lr=0.5).state_dict()
    before, saved["state"][1]["theirs"] = snapshot(optimizer), (x for x in ())
    with pytest.raises(TypeError, match="generator"):
        optimizer.load_state_dict(saved)
    assert snapshot(optimizer) == before
