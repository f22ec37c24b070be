"""What only a GPU does: counting steps on the host, and replaying."""

import copy

import pytest
import torch
from torch import nn

from static_optim import Hadron
from tests.curvature.common import (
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

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
SETTINGS = {"lr": 0.03, "TCov": 3}


@both
def test_a_model_moved_to_the_gpu_trains_as_on_the_cpu(algorithm):
    model = network()
    optimizer = algorithm(model, **SETTINGS)
    train(model.cuda(), optimizer, 7)
    assert_same_run(optimizer, plain_run(algorithm, 7, **SETTINGS), tolerance=1e-6)


@both
def test_replays_follow_schedules_checkpoints_and_missing_gradients(algorithm, monkeypatch):
    runs, replays, replay = [], [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # it is not deterministic
    monkeypatch.setattr("static_optim_backends.cuda.replay.FEWEST_BUCKETS", 1)
    for records in (True, False):
        if not records:
            monkeypatch.setattr("static_optim_backends.cuda.replay._can_record", lambda *_: False)
        model = network(torch.float32).cuda()
        optimizer = algorithm(model, max_grad_norm=0.5, **SETTINGS)
        for step in range(9):
            optimizer.param_groups[0].update(lr=0.01 * (step + 1), damping=0.1 / (step + 1))
            train(model[:4] if step == 4 else model, optimizer, 1, start=step)
            if step == 1:
                saved = copy.deepcopy(optimizer.state_dict())
            if step == 5:
                optimizer.load_state_dict(saved)
        runs.append(optimizer)
    assert replays
    assert_same_run(*runs, tolerance=1e-6)


@both
def test_overflows_delay_the_schedule_without_draining_the_gpu(algorithm):
    model, twin = network(torch.float32).cuda(), network(torch.float32).cuda()
    optimizer, expected = algorithm(model, **SETTINGS), algorithm(twin, **SETTINGS)
    scaler = torch.amp.GradScaler(init_scale=1024)
    inputs = [batch(step, torch.float32).cuda() for step in range(11)]
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN is not deterministic
        try:
            for step in range(11):
                torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")
                for x in [inputs[step] / 0] * (step in (0, 3, 5, 7)) + [inputs[step]]:
                    optimizer.zero_grad()
                    scaler.scale(loss_of(model, x)).backward()
                    scaler.step(optimizer)
                    scaler.update()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        train(twin, expected, 11)
    assert optimizer.skipped_steps == 4
    assert_same_run(optimizer, expected, tolerance=1e-5)


@both
def test_a_captured_iteration_keeps_the_schedule(algorithm):
    model, stream = network().cuda(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        optimizer = algorithm(model, **SETTINGS)
        train(model, optimizer, 1)
    torch.cuda.synchronize()
    inputs, graph = batch(0).cuda(), torch.cuda.CUDAGraph()
    optimizer.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        loss_of(model, inputs).backward()
        optimizer.step()
    for step in range(1, 6):
        inputs.copy_(batch(step))
        graph.replay()
    train(model, optimizer, 2, start=6)
    assert_same_run(optimizer, plain_run(algorithm, 8, **SETTINGS), tolerance=1e-6)


def test_large_layers_give_the_same_bits_on_every_run():
    snapshots = []
    for _ in range(2):
        torch.manual_seed(0)
        model = nn.Linear(1024, 512).cuda()
        optimizer = Hadron(model, **SETTINGS)
        train(model, optimizer, 5, shape=(512, 1024))
        snapshots.append(snapshot(optimizer))
    assert_identical(*snapshots)
