"""Pieces of an update that many algorithms share, and the way to put one around any algorithm."""

import copyreg
from abc import ABCMeta
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from static_optim.rules.algorithm import (
    Algorithm,
    Direction,
    Hyperparameters,
    Tensors,
    direction_of,
    follows_direction,
)

Part = Callable[[Direction, Tensor, Tensor], Direction]  # also takes the parameter and the gradient
Wrapped = TypeVar("Wrapped", bound=type[Algorithm])


def moving_average(average: Tensor, sample: Tensor, beta: Tensor | float) -> Tensor:
    return beta * average + (1 - beta) * sample


def momentum(
    buffer: Tensor, grad: Tensor, beta: Tensor, nesterov: bool = True
) -> tuple[Tensor, Tensor]:
    """The new moving average of the gradient, and the direction that it gives."""
    buffer = moving_average(buffer, grad, beta)
    return buffer, moving_average(buffer, grad, beta) if nesterov else buffer


def l2_penalty(param: Tensor, hp: Hyperparameters) -> Tensor:
    """What coupled weight decay adds to the gradient: without decay 0, at infinite weights too."""
    return torch.where(hp["weight_decay"] == 0, 0.0, hp["weight_decay"] * param)


def decoupled_decay(hp: Hyperparameters) -> Tensor:
    """The share of each weight that a step takes away, for `Direction.decay`."""
    return hp["lr"] * hp["weight_decay"]


class _Wrapper(ABCMeta):
    """The type of what `wrap` makes. No module holds such a class, so a pickle wraps anew."""

    def reduced(cls) -> Any:
        operands = vars(cls).get("_wrapped")
        return cls.__qualname__ if operands is None else (wrap, operands)


copyreg.pickle(_Wrapper, _Wrapper.reduced)


def wrap(algorithm: Wrapped, part: Part) -> Wrapped:
    """A subclass of `algorithm` whose direction passes through `part`."""

    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        return part(direction_of(algorithm, param, grad, state, hp), param, grad)

    members: dict[str, Any] = {"direction": staticmethod(direction), "__module__": __name__}
    members["_wrapped"] = algorithm, part
    if not follows_direction(algorithm):
        members["rule"] = vars(Algorithm)["rule"]
    prefix = "".join(filter(str.isalnum, getattr(part, "__name__", "wrapped").title()))
    return cast(Wrapped, _Wrapper(prefix + algorithm.__name__, (algorithm,), members))
