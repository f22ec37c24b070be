"""The parts that the keywords `ema` and `statistics` put around any rule."""

import math

import torch
from torch import Tensor

from static_optim.rules.algorithm import Group, Hyperparameters, Part, Tensors, Update
from static_optim.rules.ranges import Range
from static_optim.rules.state import State

EMA, EMA_STEPS = "ema", "ema_steps"
EMA_RANGE = Range(0, 1, optional=True)
GRAD_NORM, WEIGHT_NORM, UPDATE_NORM = NORMS = "grad_norm", "weight_norm", "update_norm"


class Average(Part):
    """`e = ema e + (1 - ema) p`. It counts its own steps, so that it can begin at any."""

    ranges = {EMA: EMA_RANGE}

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        average = State(holds="precise", averaged_over=EMA_STEPS)
        return {EMA: average, EMA_STEPS: State(0, (), torch.int32)}

    @staticmethod
    def finish(
        new: Tensor, param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters
    ) -> Update:
        average = torch.where(state[EMA_STEPS] == 0, param, state[EMA])
        # As two weights, `ema` and `1 - ema` would not add up to 1 in float32.
        average = average + (1 - hp[EMA]) * (new - average)
        return new, {EMA: average, EMA_STEPS: state[EMA_STEPS] + 1}


class Norms(Part):
    """Records the norms of the new weight and of its change. The gradient's is taken beforehand."""

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return dict.fromkeys(NORMS, State(math.nan, shape=()))

    @staticmethod
    def finish(
        new: Tensor, param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters
    ) -> Update:
        return new, {WEIGHT_NORM: norm(new), UPDATE_NORM: norm(new - param)}


class AllNorms(Norms):
    """Takes the gradient's norm in the same sweep, which is right if the step does not clip it."""

    @staticmethod
    def finish(
        new: Tensor, param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters
    ) -> Update:
        return new, {GRAD_NORM: norm(grad), **Norms.finish(new, param, grad, state, hp)[1]}


def norm(tensor: Tensor) -> Tensor:
    return (tensor * tensor).sum().sqrt()
