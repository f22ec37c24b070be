"""Each namesake of a torch optimizer takes over its state_dict in the middle of a run."""

import copy

import pytest
import torch

import static_optim
from tests.namesakes import CASES, assert_same, build, copy_weights, train, weights

NAMES = sorted({case.values[0] for case in CASES})


def take_over(theirs, name, **arguments):
    """Our optimizer has its defaults, so every setting must come from the checkpoint."""
    ours = build(static_optim, name, {}, **arguments)
    copy_weights(theirs, ours)
    ours.load_state_dict(theirs.state_dict())
    return ours


def test_the_cases_cover_every_namesake():
    assert set(static_optim.__all__) & set(dir(torch.optim)) == {*NAMES, "Muon", "Optimizer"}


# After 0 steps torch has no state yet, and after 1 it has none for the parameter that sat out.
@pytest.mark.parametrize("handover", [0, 1, 7])
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_continues_as_torch_does(name, settings, handover):
    theirs = build(torch.optim, name, settings, torch.float64)
    train(theirs, range(handover))
    ours = take_over(theirs, name, dtype=torch.float64)
    for optimizer in (ours, theirs):
        train(optimizer, range(handover, 14))
    assert_same(ours, theirs)


def test_muon_continues_as_torch_does():
    shapes = [(16, 24), (24, 16), (12, 20)]
    settings = {"lr": 0.02, "momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"}
    theirs = build(torch.optim, "Muon", settings, shapes=shapes)
    train(theirs, range(7))
    ours = take_over(theirs, "Muon", shapes=shapes)
    start = copy.deepcopy(weights(theirs))
    for optimizer in (ours, theirs):
        train(optimizer, range(7, 10))
    for got, expected, before in zip(weights(ours), weights(theirs), start, strict=True):
        # torch orthogonalises in bfloat16.
        assert (got - expected).norm() < 0.03 * (expected - before).norm()


@pytest.mark.parametrize("name", [*NAMES, "Lion", "Lamb"])
def test_refuses_every_other_algorithm(name):
    # torch's Adam can decouple its decay, and so can continue AdamW's run.
    for other in set(NAMES) - {name} - ({"AdamW"} if name == "Adam" else set()):
        theirs, ours = build(torch.optim, other, {}), build(static_optim, name, {})
        train(theirs, range(2))
        before = copy.deepcopy(ours.state_dict())
        with pytest.raises(ValueError, match=f"{name} cannot load this checkpoint"):
            ours.load_state_dict(theirs.state_dict())
        torch.testing.assert_close(ours.state_dict()["state"], before["state"], rtol=0, atol=0)
        assert ours.state_dict()["param_groups"] == before["param_groups"]
