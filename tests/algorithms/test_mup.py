"""muP, and Hybrid's rate for each purpose."""

import pickle
import warnings

import pytest
import torch
from torch import nn

import static_optim
from static_optim import SGD, AdamW, Hybrid, from_config, mup_groups
from static_optim.schedules import Constant, Scheduler
from static_optim_checks import cli, coordinates, exported_optimizers
from static_optim_checks.models import by_width

UNKNOWN = {"ASGD", "Adadelta", "Hadron", "KFAC", "Prodigy", "Rprop", "SGD"}
# Until these have warmed up, they take another rule's steps.
SETTLED = {"Lamb": ["--arg", "min_coeff=0"], "RAdam": ["--step", "7"]}
CHECK = ["coordinates", "--widths", "32", "192", "--arg", "lr=1e-4"]


@pytest.mark.parametrize("name", exported_optimizers())
def test_every_optimizer_passes_the_coordinate_check_or_warns(name):
    if name in UNKNOWN:
        with pytest.warns(match=f"{name} has no known muP rule"):
            cli.main([*CHECK, name, "--step", "1"])
    else:
        assert cli.main([*CHECK, name, *SETTLED.get(name, [])]) == 0


@pytest.mark.parametrize("name", ["AdamW", "Hybrid"])
def test_the_check_fails_without_mup_and_draws_its_plot(name, tmp_path):
    pytest.importorskip("matplotlib")
    assert cli.main([*CHECK, name, "--no-mup", "--plot", str(tmp_path / "plot.png")]) == 1
    assert (tmp_path / "plot.png").stat().st_size > 0


def test_the_check_takes_another_librarys_optimizer_and_refuses_one_width(capsys):
    assert cli.main([*CHECK, "torch.optim:AdamW"]) == 1
    assert "mlp.branch.1" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        cli.main(["coordinates", "AdamW", "--widths", "64"])
    assert coordinates.spread([0.0, 0.0]) == float("inf")


def test_adam_steps_as_torchs_does_with_the_rate_over_the_width():
    model, batch, loss = by_width(32)
    twin = pickle.loads(pickle.dumps(model))
    ours = AdamW(mup_groups(model, by_width(8).model), lr=0.1)
    rates = {
        n: 0.025 if p.ndim == 2 and "emb" not in n else 0.1 for n, p in twin.named_parameters()
    }
    theirs = torch.optim.AdamW([dict(params=p, lr=rates[n]) for n, p in twin.named_parameters()])
    for own, optimizer in ((model, ours), (twin, theirs)):
        loss(own, batch).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_subclass_with_another_rule_does_not_inherit_the_exponent():
    class Plain(AdamW):
        rule = staticmethod(lambda param, grad, state, hp: (param - hp["lr"] * grad, {}))

    with pytest.warns(match="Plain has no known muP rule"):
        Plain(mup_groups(nn.Linear(8, 8), nn.Linear(4, 4)))


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="base model has no matrix 'weight'"):
        mup_groups(nn.Linear(8, 8), nn.Sequential(nn.Linear(4, 4)))
    with pytest.raises(ValueError, match="width_ratio of group 0"):
        SGD([dict(params=nn.Linear(2, 2).parameters(), width_ratio=0)])


def decoder():
    layers = dict(embedding=nn.Embedding(9, 4), decoder_dense=nn.Linear(4, 4), head=nn.Linear(4, 9))
    return nn.ModuleDict(layers)


def rates_in(optimizer, model):
    rates = {p: group["lr"] for group in optimizer.param_groups for p in group["params"]}
    return [rates[param] for param in model.parameters()]


@pytest.mark.parametrize(("name", "scale"), [("AdamW", 1 / 16), ("Hybrid", 1 / 4)])
def test_modelzoos_scale_becomes_the_algorithms_own(name, scale):
    block = {"adjust_learning_rate": {"decoder_kernel": 1 / 16, "embedding": 2.0}}
    config = {"optimizer": {name: block}, "schedulers": [{"ConstantLR": {"learning_rate": 1.0}}]}
    optimizer, _ = from_config(config, model := decoder())
    assert rates_in(optimizer, model) == pytest.approx([2, scale, 1, 1, 1])


def test_base_sizes_in_the_model_block_are_not_dropped_in_silence():
    config = {"model": {"mup_base_hidden_size": 2}, "optimizer": {"AdamW": {"lr": 0.1}}}
    with pytest.warns(match="model.mup_base_hidden_size: muP is not applied"):
        from_config(config, decoder())
    config["optimizer"]["AdamW"]["adjust_learning_rate"] = {"decoder_kernel": 0.5}
    config["schedulers"] = [{"ConstantLR": {"learning_rate": 1.0}}]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        from_config(config, decoder())


RATES = dict(embedding=0.3, head=0.004, gains=0.015)
EXPECTED = [0.3, 0.01, 0.015, 0.004, 0.015]


@pytest.mark.parametrize("way", ["model", "groups", "config", "pickle"])
def test_each_purpose_has_its_rate_and_keeps_its_ratio_under_a_schedule(way):
    model, arguments = decoder(), dict(lr=0.01, embeddings="adamw", rates=RATES)
    optimizer = Hybrid(model.parameters() if way == "groups" else model, **arguments)
    if way == "groups":
        optimizer.attach(model)
    if way == "config":
        optimizer = from_config({"Hybrid": arguments | {"rates": RATES | {"head": "4e-3"}}}, model)[
            0
        ]
    if way == "pickle":
        model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    assert rates_in(optimizer, model) == EXPECTED
    Scheduler(optimizer, Constant(0.005))
    assert rates_in(optimizer, model) == pytest.approx([rate / 2 for rate in EXPECTED])


def test_a_rate_that_cannot_take_effect_is_reported():
    with pytest.raises(ValueError, match="rates must be a dict with keys from"):
        Hybrid(decoder(), rates={"heads": 0.1})
    with pytest.raises(ValueError, match=r"rates\['head'\] must be"):
        Hybrid(decoder(), rates={"head": -1})
    model = decoder()
    model.head.weight = model.embedding.weight
    with pytest.warns(match="tied to the embedding"):
        assert rates_in(static_optim.Hybrid(model, rates=RATES), model)[0] == 0.3
