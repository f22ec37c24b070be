"""Hybrid with other algorithms than its default three."""

import copy

import pytest
import torch
from torch import nn

import static_optim
from static_optim import AdamW, Hadron, Hybrid, Lion
from static_optim.authoring import cautious, wrap
from tests.rules.examples import RowNormalisedMuon
from tests.support import DEVICE, compile_counted, through_a_file

IN_HYBRID = dict(adjust_lr_fn="match_rms_adamw", kl_clip=None)


def network():
    torch.manual_seed(0)
    layers = dict(table=nn.Embedding(9, 4), hidden=nn.Linear(4, 6), norm=nn.LayerNorm(6))
    return nn.Sequential(*layers.values(), nn.Linear(6, 9, bias=False)).to(DEVICE)


def train(model, steps, start=0):
    for seed in range(start, start + 3):
        tokens = torch.randint(9, (2, 16), generator=torch.Generator().manual_seed(seed)).to(DEVICE)
        model.zero_grad()
        nn.functional.cross_entropy(model(tokens[0]), tokens[1]).backward()
        for step in steps:
            step()
    return model.state_dict()


def apart(model, for_matrices):
    """What Hybrid should amount to, when AdamW takes all but the hidden layer."""
    groups = [
        dict(params=[model[0].weight, model[3].weight]),
        dict(params=model[2].parameters(), weight_decay=0.0),
    ]
    if not isinstance(for_matrices, Hadron):
        groups.append(dict(params=[model[1].bias], weight_decay=0.0))
    return [for_matrices.step, AdamW(groups, lr=0.01, weight_decay=0.1).step]


@pytest.mark.parametrize("compiled", [False, True])
def test_hadron_for_matrices_and_adamw_for_the_rest(compiled):
    model, twin = network(), network()
    optimizer = Hybrid(model, 0.01, embeddings="adamw", matrices={Hadron: dict(TCov=2)})
    step, counter = compile_counted(optimizer.step) if compiled else (optimizer.step, None)
    expected = train(
        twin, apart(twin, Hadron(twin[1], lr=0.01, weight_decay=0.1, TCov=2, **IN_HYBRID))
    )
    tolerance = dict(rtol=0, atol=1e-3) if compiled and DEVICE == "cuda" else {}
    torch.testing.assert_close(train(model, [step]), expected, **tolerance)
    assert counter is None or counter.frame_count == 1


def test_it_is_one_yaml_block():
    hadron = {"Hadron": {"TCov": 2, "weight_decay": 0}}
    block = {"Hybrid": dict(lr=0.01, embeddings="AdamW", matrices=hadron)}
    model, twin = network(), network()
    optimizer = static_optim.from_config({"optimizer": block}, model)[0]
    expected = train(twin, apart(twin, Hadron(twin[1], lr=0.01, TCov=2, **IN_HYBRID)))
    torch.testing.assert_close(train(model, [optimizer.step]), expected)


def test_a_users_class_takes_a_role_a_glob_or_a_group():
    twin = network()
    expected = train(twin, apart(twin, RowNormalisedMuon([twin[1].weight], lr=0.01)))

    def by_groups(model):
        groups = [dict(params=[model[1].weight], algorithm=RowNormalisedMuon)]
        groups += [dict(params=[p for p in model.parameters() if p is not model[1].weight])]
        optimizer = Hybrid(groups, 0.01, embeddings=AdamW)
        optimizer.attach(model)
        return optimizer

    for build in (
        lambda model: Hybrid(model, 0.01, embeddings=AdamW, matrices=RowNormalisedMuon),
        lambda model: Hybrid(model, 0.01, embeddings=AdamW, routing={"1.w*": RowNormalisedMuon}),
        by_groups,
    ):
        torch.testing.assert_close(train(model := network(), [build(model).step]), expected)


@pytest.mark.parametrize("matrices", ["kfac", RowNormalisedMuon, wrap(Lion, cautious)])
def test_it_resumes_and_copies(matrices):
    model = network()
    optimizer = Hybrid(model, 0.01, matrices=matrices, others="lion")
    train(model, [optimizer.step])
    copied_model, copied = copy.deepcopy((model, optimizer))
    resumed = Hybrid(resumed_model := network(), 0.01, matrices=matrices, others="lion")
    resumed_model.load_state_dict(model.state_dict())
    saved = through_a_file(optimizer.state_dict())
    resumed.load_state_dict(saved)
    expected = train(model, [optimizer.step], 3)
    torch.testing.assert_close(train(copied_model, [copied.step], 3), expected)
    torch.testing.assert_close(train(resumed_model, [resumed.step], 3), expected)
    with pytest.raises(ValueError, match="cannot load this checkpoint"):
        Hybrid(network()).load_state_dict(saved)


class Stepping(AdamW):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(matrices=torch.optim.AdamW), "subclass of static_optim.Optimizer"),
        (dict(matrices=Hybrid), "has more to it"),
        (dict(matrices=Stepping), "has more to it"),
        (dict(others="muon"), "Muon cannot update parameter '1.bias'"),
        (dict(others={"sophiag": dict(bs=8)}), "needs hessian_interval"),
        (dict(others={"adamw": dict(eps=1)}, adamw=dict(eps=2)), "arguments twice"),
    ],
)
def test_what_it_cannot_run_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Hybrid(network(), **arguments)
