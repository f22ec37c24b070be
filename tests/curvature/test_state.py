"""Factors under checkpoints, copies, moves and loss scaling."""

import copy
import io
import pickle

import pytest
import torch

from static_optim import Hadron
from tests.curvature.common import (
    FACTORS,
    assert_identical,
    assert_same_run,
    batch,
    both,
    loss_of,
    network,
    plain_run,
    snapshot,
    train,
)

SETTINGS = {"lr": 0.03, "TCov": 2, "TInv": 4}
pytestmark = pytest.mark.filterwarnings("error:.*statistics")


@both
@pytest.mark.parametrize("solver", ["tracking", "eigh"])
@pytest.mark.parametrize("attach_first", [True, False])
def test_resuming_between_updates_is_exact(algorithm, solver, attach_first):
    model, file = network(), io.BytesIO()
    optimizer = algorithm(model, solver=solver, **SETTINGS)
    train(model, optimizer, 3)
    torch.save(optimizer.state_dict(), file)
    twin = copy.deepcopy(model)
    resumed = algorithm(twin if attach_first else twin.parameters())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    if not attach_first:
        resumed.attach(twin)
    train(model, optimizer, 3, start=3)
    train(twin, resumed, 3, start=3)
    assert_identical(snapshot(resumed), snapshot(optimizer))


@both
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_on_like_the_original_and_apart_from_it(algorithm, duplicate):
    model = network()
    model.optimizer = algorithm(model, **SETTINGS)  # a cycle, as Lightning makes
    train(model, model.optimizer, 3)
    twin = duplicate(model)
    assert len(twin[0]._forward_hooks) == 1
    for step in range(3, 6):
        train(twin, twin.optimizer, 1, start=step)
        train(model, model.optimizer, 1, start=step)
    assert_identical(snapshot(twin.optimizer), snapshot(model.optimizer))


@both
def test_state_follows_a_cast_model(algorithm):
    model = network(torch.float32)
    optimizer = algorithm(model, **SETTINGS)
    train(model.double(), optimizer, 3)
    assert_identical(snapshot(optimizer), snapshot(plain_run(algorithm, **SETTINGS)))


def test_state_follows_a_model_materialised_from_meta():
    model = network().to("meta")
    optimizer = Hadron(model, **SETTINGS)
    model.to_empty(device="cpu").load_state_dict(network().state_dict())
    train(model, optimizer, 3)
    assert_identical(snapshot(optimizer), snapshot(plain_run(Hadron, **SETTINGS)))


@both
@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16])
def test_bfloat16_weights_have_float32_factors(algorithm, state_dtype):
    runs = []
    for dtype in (torch.bfloat16, torch.float32):
        model = network(dtype)[0]
        runs.append(algorithm(model, lr=0.03, TCov=1, stat_decay=0.5, state_dtype=state_dtype))
        train(model, runs[-1], 3)
    torch.testing.assert_close(*(snapshot(run, FACTORS) for run in runs), rtol=0.02, atol=0.005)


def scaled_step(model, optimizer, scaler, inputs, unscale):
    optimizer.zero_grad()
    scaler.scale(loss_of(model, inputs)).backward()
    if unscale:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()


@both
@pytest.mark.parametrize("unscale", [False, True])
def test_the_loss_scale_and_overflows_leave_no_trace(algorithm, unscale):
    model = network(torch.float32)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=1)
    optimizer = algorithm(model, **SETTINGS)
    for step in range(5):
        if step in (0, 2, 3):
            before = snapshot(optimizer)
            scaled_step(model, optimizer, scaler, batch(step, torch.float32) / 0, unscale)
            assert_identical(snapshot(optimizer), before)
        scaled_step(model, optimizer, scaler, batch(step, torch.float32), unscale)
    assert optimizer.skipped_steps == 3
    assert_identical(
        snapshot(optimizer), snapshot(plain_run(algorithm, 5, torch.float32, **SETTINGS))
    )


@both
def test_a_skipped_step_drops_its_finite_statistics_too(algorithm):
    model = network()
    optimizer = algorithm(model, skip_nonfinite=True, **SETTINGS)
    loss_of(model, batch(9)).backward()
    model[6].weight.grad[0] = torch.inf
    optimizer.step()
    for step in range(3):
        model.zero_grad()
        loss_of(model, batch(step)).backward()
        optimizer.step()
    assert_same_run(optimizer, plain_run(algorithm, **SETTINGS), tolerance=0)
