"""`specialize=True`: one graph with the periodic work, and one without."""

import copy

import pytest
import torch
from torch import nn

from static_optim import KFAC, AdamW
from tests.support import DEVICE, compile_counted, random_tensors, through_a_file

SETTINGS = dict(lr=0.1, TCov=3, sweeps=1, stat_decay=0.5)
(BATCH,) = random_tensors([(16, 7)], 0, torch.float64)


def build(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 3)).to(DEVICE, torch.float64)
    return model, KFAC(model, **SETTINGS, **options)


def train(forward, optimizer, steps, update=None, scale=1.0):
    for _ in range(steps):
        (forward(BATCH).square().mean() * scale).backward()
        if update is None:
            optimizer.step()
            optimizer.zero_grad()
        else:
            update()


def assert_trained_for(model, steps):
    reference, optimizer = build()
    train(reference, optimizer, steps)
    torch.testing.assert_close(list(model.parameters()), list(reference.parameters()))


def test_a_compiled_step_and_model_take_two_graphs_each_and_no_branch():
    model, optimizer = build(specialize=True)

    def update():
        optimizer.step()
        optimizer.zero_grad()

    (step, steps), (forward, forwards) = compile_counted(update), compile_counted(model)
    train(forward, optimizer, 4, step)
    train(model, optimizer, 1)  # an eager step counts too
    train(forward, optimizer, 3, step)
    assert (steps.frame_count, forwards.frame_count) == (2, 2)
    codes = [graph.code for graph in steps.graphs]
    assert ["track_eigenbasis" in code or "atan" in code for code in codes] == [True, False]
    assert not any("cond" in code for code in codes)
    assert_trained_for(model, 8)


@pytest.mark.parametrize("way", ["checkpoint", "copy"])
def test_the_hosts_count_resumes(way):
    model, optimizer = build(specialize=True)
    train(model, optimizer, 2)
    if way == "copy":
        model, optimizer = copy.deepcopy((model, optimizer))
    else:
        weights, saved = through_a_file((model.state_dict(), optimizer.state_dict()))
        model, optimizer = build(specialize=True)
        model.load_state_dict(weights)
        optimizer.load_state_dict(saved)
    train(model, optimizer, 3)
    assert_trained_for(model, 5)


def test_the_host_counts_a_skipped_step():
    model, optimizer = build(specialize=True, skip_nonfinite=True)
    changed = []
    for scale in (1, torch.inf, 1, 1, 1):
        before = optimizer.state[model[0].weight]["input_factor"].clone()
        train(model, optimizer, 1, scale=scale)
        optimizer.load_state_dict(optimizer.state_dict())
        changed.append(not torch.equal(before, optimizer.state[model[0].weight]["input_factor"]))
    assert changed == [True, False, False, True, False]


def test_two_steps_in_one_graph_are_refused():
    model, _ = build()
    optimizer = AdamW(model.parameters(), specialize=True)
    model(BATCH).sum().backward()
    with pytest.raises(Exception, match="one step in a compiled graph"):
        compile_counted(lambda: [optimizer.step(), optimizer.step()])[0]()


def test_graphed_says_what_it_needs():
    with pytest.raises(ValueError, match="needs specialize=True"):
        build()[1].graphed(lambda: None)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_graphed_replays_two_cuda_graphs(dtype):
    runs, batch = [], BATCH.to(dtype)
    for graphed in (False, True):
        model, optimizer = build(specialize=graphed)
        model.to(dtype)
        calls = []

        def iteration(model=model, optimizer=optimizer, calls=calls):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            calls.append(None)

        run = optimizer.graphed(iteration) if graphed else iteration
        for _ in range(11):
            run()
        runs.append(list(model.parameters()))
    assert (len(calls), len(run.graphs), optimizer.global_step) == (4, 2, 11)
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
def test_a_capture_of_the_users_own_holds_all_the_work():
    model, optimizer = build(specialize=True)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train(model, optimizer, 1)
    with torch.cuda.graph(graph, stream=stream):
        train(model, optimizer, 1)
    for _ in range(6):
        graph.replay()
    assert_trained_for(model, 7)
