"""What every exported optimizer promises. Exporting one enrols it here.

The promise of one graph is in checks/test_matrix.py, which enrols it likewise.
"""

import copy

import pytest
import torch
from torch import nn

from static_optim_checks.catalogue import exported_optimizers
from tests.support import DEVICE, assert_identical, random_tensors, snapshot, through_a_file

pytestmark = pytest.mark.parametrize("name", exported_optimizers())
TAKE_A_MODEL = ("Hadron", "Hybrid", "KFAC")


def build(name, dtype=torch.float32, **options):
    torch.manual_seed(0)
    layers = nn.Linear(6, 5, bias=False), nn.Tanh(), nn.Linear(5, 3, bias=False)
    model = nn.Sequential(*layers).to(DEVICE, dtype)
    subject = model if name in TAKE_A_MODEL else model.parameters()
    return model, exported_optimizers()[name](subject, lr=0.01, **options)


def backward(model, seed, scale=lambda loss: loss):
    model.zero_grad()
    (inputs,) = random_tensors([(8, 6)], seed, model[0].weight.dtype)
    scale(model(inputs).square().mean()).backward()


def train(model, optimizer, seeds):
    for seed in seeds:
        backward(model, seed)
        optimizer.step()


def addresses(optimizer):
    return [{key: t.data_ptr() for key, t in held.items()} for held in optimizer.state.values()]


def test_state_is_complete_before_the_first_step_and_stays_in_place(name):
    model, optimizer = build(name)
    before, weights = addresses(optimizer), copy.deepcopy(list(model.parameters()))
    assert len(before) == 2
    train(model, optimizer, range(3))
    optimizer.preinitialize()
    assert addresses(optimizer) == before
    assert not any(map(torch.equal, weights, model.parameters()))
    assert [int(held["step"]) for held in optimizer.state.values()] == [3, 3]
    assert optimizer.global_step == 3


def test_a_step_leaves_the_gradients_alone(name):
    model, optimizer = build(name, max_grad_norm=1e-3, maximize=True)
    backward(model, 0)
    before = [param.grad.clone() for param in model.parameters()]
    optimizer.step()
    assert_identical([param.grad for param in model.parameters()], before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resumes_exactly(name, dtype):
    model, optimizer = build(name, dtype)
    train(model, optimizer, range(5))
    weights, saved = through_a_file((model.state_dict(), optimizer.state_dict()))
    train(model, optimizer, range(5, 12))

    resumed_model, resumed = build(name, dtype)
    before = addresses(resumed)
    resumed_model.load_state_dict(weights)
    resumed.load_state_dict(saved)
    train(resumed_model, resumed, range(5, 12))
    assert_identical(snapshot(resumed), snapshot(optimizer))
    assert addresses(resumed) == before


def test_a_non_finite_step_changes_nothing_and_is_counted(name):
    model, optimizer = build(name, skip_nonfinite=True)
    for seed in range(4):
        overflows = seed in (0, 3)
        before = snapshot(optimizer)
        backward(
            model, seed, lambda loss, overflows=overflows: loss * (torch.inf if overflows else 1)
        )
        optimizer.step()
        if overflows:
            assert_identical(snapshot(optimizer), before)
    assert (optimizer.global_step, optimizer.skipped_steps) == (2, 2)


def test_a_loss_scale_makes_no_difference(name):
    runs = []
    for scale in (1.0, 1024.0):
        model, optimizer = build(name, max_grad_norm=0.1)
        scaler = torch.amp.GradScaler(DEVICE, init_scale=scale)
        for seed in range(3):
            backward(model, seed, scaler.scale)
            scaler.step(optimizer)
            scaler.update()
        runs.append(snapshot(optimizer))
    torch.testing.assert_close(*runs)


def test_sparsity_covers_only_state_that_is_aligned_with_the_weights(name):
    model, optimizer = build(name)
    names = set(optimizer.state_names_to_sparsify())
    for param in model.parameters():
        held = optimizer.state[param]
        rotated = {"exp_avg_sq"} if name == "SOAP" else set()
        shaped = {key for key in held if held[key].shape == param.shape}
        assert shaped - rotated == names & held.keys()


@pytest.mark.parametrize("bad", [-1.0, float("nan"), float("inf")])
def test_a_bad_rate_is_refused_before_anything_changes(name, bad):
    model, optimizer = build(name)
    backward(model, 0)
    before = snapshot(optimizer)
    optimizer.param_groups[-1]["lr"] = bad
    with pytest.raises(ValueError, match=r"group \d: lr must be"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)
