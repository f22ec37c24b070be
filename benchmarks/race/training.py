"""One run of the race."""

import math
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from benchmarks.race.model import GPT
from benchmarks.race.recipes import WARMUP, Rates, Recipe
from benchmarks.timing import seconds

BATCH = 64
VALIDATION_BATCHES = 8
UNTIMED = 12  # the first steps, in which kernels compile. They count at the pace of the next ones.


class Point(NamedTuple):
    step: int
    seconds: float
    loss: float


def captured_backward(model: nn.Module, like: Tensor) -> Callable[[Tensor], None]:
    """Both passes as a CUDA graph, so that the race does not measure the host."""
    batch, graph, stream = like.clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            model(batch).backward()
            model.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        model(batch).backward()

    def replay(windows: Tensor) -> None:
        batch.copy_(windows)
        graph.replay()

    return replay


def train(
    recipe: Recipe, rates: Rates, steps: int, seed: int, windows: Tensor, model: GPT
) -> list[Point]:
    """The validation loss every 100 steps. The rate falls linearly over the second half."""
    held, rest = windows.tensor_split([VALIDATION_BATCHES * BATCH])
    order = torch.randperm(len(rest), generator=torch.Generator().manual_seed(seed))
    batches = enumerate(rest[order.to(rest.device)].split(BATCH))
    loss_on = torch.compile(model) if windows.is_cuda else model
    replay = captured_backward(loss_on, held[:BATCH]) if windows.is_cuda else None
    optimizer = recipe.build(model, rates)
    scheduler = LambdaLR(
        optimizer, lambda step: min((step + 1) / WARMUP, 1, 2 * (1 - step / steps))
    )

    def take(count: int) -> None:
        for step, batch in islice(batches, count):
            if replay and not (recipe.hooks_every and step % recipe.hooks_every == 0):
                replay(batch)
            else:
                model.zero_grad(set_to_none=False)
                model(batch).backward()
            optimizer.step()
            scheduler.step()

    def validation_loss() -> float:
        loss = sum(loss_on(batch).item() for batch in held.split(BATCH)) / VALIDATION_BATCHES
        return loss if math.isfinite(loss) else math.inf

    take(done := min(UNTIMED, steps - 1))
    curve, elapsed = [], 0.0
    for stop in [*range(100, steps, 100), steps]:
        pace = seconds(lambda: take(stop - done)) / (stop - done)  # noqa: B023
        elapsed += pace * (stop - (done if curve else 0))
        curve.append(Point(done := stop, elapsed, validation_loss()))
    return curve
