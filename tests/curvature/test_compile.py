from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from static_optim import KFAC, Hadron
from tests.curvature.common import assert_same_run, batch, loss_of, network

SETTINGS = {"lr": 0.03, "TCov": 2, "sweeps": 1}
pytestmark = pytest.mark.filterwarnings("error:.*statistics")


def run(model, optimizer, wrap_model=lambda f: f, wrap_step=lambda f: f, shape=(8, 2, 4, 4)):
    def finish():
        optimizer.step()
        optimizer.zero_grad()

    forward, finish = wrap_model(model), wrap_step(finish)
    for step in range(5):
        optimizer.param_groups[0]["damping"] = 0.01 * (step + 1)
        loss_of(forward, batch(step, shape=shape)).backward()
        finish()
    return optimizer


def compiler(backend="aot_eager"):
    counter = CompileCounterWithBackend(backend)
    return counter, lambda function: torch.compile(function, backend=counter, fullgraph=True)


def test_a_hooked_model_compiles_once_even_if_it_was_cast_later():
    counter, compiled = compiler()
    model, twin = network(torch.float32, inplace=True), network()
    optimizer = KFAC(model, **SETTINGS)

    def checkpointed(model):
        return compiled(lambda x: checkpoint(model, x, use_reentrant=False))

    run(model.double(), optimizer, wrap_model=checkpointed)
    assert counter.frame_count == 1
    assert_same_run(optimizer, run(twin, KFAC(twin, **SETTINGS)))


@pytest.mark.parametrize(
    ("algorithm", "settings"), [(Hadron, {"srm_gamma": 0.5}), (KFAC, {"solver": "eigh", "TInv": 3})]
)
def test_the_step_compiles_once_and_branches_in_the_graph(algorithm, settings):
    counter, compiled = compiler()
    runs = []
    for wrap in (compiled, lambda step: step):
        torch.manual_seed(0)
        model = nn.Linear(3, 4).double()
        optimizer = algorithm(model, skip_nonfinite=True, **SETTINGS, **settings)
        runs.append(run(model, optimizer, wrap_step=wrap, shape=(8, 3)))
    (graph,) = counter.graphs
    assert sum(node.target is torch.ops.higher_order.cond for node in graph.graph.nodes) == 2
    assert_same_run(*runs)


def test_inductor_takes_the_hooks_and_a_step_that_batches_equal_factors():
    counter, compiled = compiler("inductor")
    runs = []
    for wrap in (compiled, lambda function: function):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4, bias=False)).double()
        runs.append(run(model, KFAC(model, **SETTINGS), wrap, wrap, shape=(8, 4)))
    assert counter.frame_count == 2
    assert_same_run(*runs)


class WithPositions(nn.Module):
    """Its last line fixes sizes that were still dynamic when the hook saw them."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(2, 3, (2, 1))
        self.register_buffer("positions", torch.rand(3, 5, 4))

    def forward(self, images):
        return self.patches(images) + self.positions


def test_inductor_takes_the_hooks_with_dynamic_sizes_of_which_some_turn_out_constant():
    counter, runs = CompileCounterWithBackend("inductor"), []
    for wrap in (
        partial(torch.compile, backend=counter, fullgraph=True, dynamic=True),
        lambda m: m,
    ):
        torch.manual_seed(0)
        model = WithPositions().double()
        runs.append(KFAC(model, **SETTINGS))
        forward = wrap(model)
        for step in range(3):
            runs[-1].zero_grad()
            loss_of(forward, batch(step, shape=(7 + step, 2, 6, 4))).backward()
            runs[-1].step()
    assert counter.frame_count == 1
    assert_same_run(*runs)


def test_a_compiled_model_under_autocast_with_changing_batch_sizes():
    runs = []
    for wrap in (compiler()[1], lambda model: model):
        model = network(torch.float32)[:2]
        runs.append(KFAC(model, **SETTINGS))
        forward = wrap(model)
        for step in range(3):
            runs[-1].zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = loss_of(forward, batch(step, torch.float32, (2 + step, 2, 4, 4)))
            loss.backward()
            runs[-1].step()
    assert_same_run(*runs)
