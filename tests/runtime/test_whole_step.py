"""Forward, backward and step as one graph under Inductor."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from static_optim import AdamW
from static_optim.schedules import Linear
from tests.support import DEVICE, compile_counted, random_tensors

pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="Dynamo cannot trace backward")
RATE = Linear(0.1, 0.01, total_iters=3)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)).to(DEVICE)


def iteration(model, optimizer, batches, set_to_none, zero_first):
    if zero_first:
        optimizer.zero_grad(set_to_none)
    for batch in batches:
        model(batch).square().mean().backward()
    optimizer.step()
    if not zero_first:
        optimizer.zero_grad(set_to_none)


@pytest.mark.parametrize(
    ("set_to_none", "zero_first", "packed"),
    [(True, False, False), (False, False, False), (True, False, True), (True, True, True)],
)
def test_one_graph_accumulates_and_trains_as_torch_does(set_to_none, zero_first, packed):
    model, twin = network(), network()
    optimizer = AdamW(model.parameters(), lr=RATE, packed=packed)
    reference = torch.optim.AdamW(twin.parameters())
    for param in model.parameters() if not set_to_none else ():
        param.grad = torch.zeros_like(param)  # or the first step would be unlike the others
    step, counter = compile_counted(
        lambda x: iteration(model, optimizer, x, set_to_none, zero_first), "inductor"
    )
    for seed in range(4):
        if zero_first:
            model.zero_grad()  # which drops the views
        batches = random_tensors([(8, 6)] * 2, seed)
        with torch._dynamo.config.patch(trace_autograd_ops=True):
            step(batches)
        reference.param_groups[0]["lr"] = RATE(seed)
        iteration(twin, reference, batches, True, True)
    assert counter.frame_count == 1
    torch.testing.assert_close(list(model.parameters()), list(twin.parameters()))


@pytest.mark.gpu  # on two cores, Inductor takes minutes over it
def test_the_example_learns():
    example = Path(__file__).parents[2] / "examples" / "whole_step.py"
    command = [sys.executable, example, "--steps", "40", "--depth", "1"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    first, *_, last = (float(line.split()[-1]) for line in lines)
    assert last < 0.7 * first
