"""One run of the race."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from benchmarks.race.model import GPT
from benchmarks.race.recipes import WARMUP, Recipe
from benchmarks.timing import seconds

BATCH = 64
VALIDATION_BATCHES = 8
UNTIMED = 12  # the first steps, in which kernels compile. They count at the pace of the next ones.


class Point(NamedTuple):
    step: int
    seconds: float
    loss: float


def train(
    recipe: Recipe, rate: float, steps: int, seed: int, windows: Tensor, model: GPT
) -> list[Point]:
    """The validation loss every 100 steps. The rate falls linearly over the second half."""
    held, rest = windows.tensor_split([VALIDATION_BATCHES * BATCH])
    order = torch.randperm(len(rest), generator=torch.Generator().manual_seed(seed))
    batches = iter(rest[order.to(rest.device)].split(BATCH))
    loss_on = torch.compile(model) if recipe.compiles and windows.is_cuda else model
    optimizers = recipe.build(model, rate, steps)
    schedulers = [
        LambdaLR(each, lambda step: min((step + 1) / WARMUP, 1, 2 * (1 - step / steps)))
        for each in optimizers
        if recipe.is_scheduled
    ]

    def take(count: int) -> None:
        for _ in range(count):
            loss_on(next(batches)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            for scheduler in schedulers:
                scheduler.step()

    def validation_loss() -> float:
        averaging = [each for each in optimizers if hasattr(each, "eval")]
        for optimizer in averaging:
            optimizer.eval()
        loss = sum(loss_on(batch).item() for batch in held.split(BATCH)) / VALIDATION_BATCHES
        for optimizer in averaging:
            optimizer.train()
        return loss if math.isfinite(loss) else math.inf

    take(done := min(UNTIMED, steps - 1))
    curve, elapsed = [], 0.0
    for stop in [*range(100, steps, 100), steps]:
        pace = seconds(lambda: take(stop - done)) / (stop - done)  # noqa: B023
        elapsed += pace * (stop - (done if curve else 0))
        curve.append(Point(done := stop, elapsed, validation_loss()))
    return curve
