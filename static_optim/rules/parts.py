"""Pieces of an update that many algorithms share, and the way to put one around any algorithm."""

import copyreg
import inspect
from abc import ABCMeta
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from static_optim.rules.algorithm import (
    Algorithm,
    Direction,
    Group,
    Hyperparameters,
    Part,
    Tensors,
    declared_with,
    direction_of,
    follows_direction,
)
from static_optim.rules.state import State

Redirect = Callable[[Direction, Tensor, Tensor], Direction]  # takes the parameter and gradient too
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


def wrap(algorithm: Wrapped, part: type[Part] | Redirect) -> Wrapped:
    """A subclass of `algorithm` whose updates pass through `part`.

    That is a subclass of `Part`, or else a function of the direction, parameter and gradient.
    """
    if isinstance(part, Part) or (isinstance(part, type) and not issubclass(part, Part)):
        raise TypeError(f"wrap takes a subclass of Part or a function, got {part!r}")
    if isinstance(part, type):
        prefix, members = part.__name__, _members_for(algorithm, part)
    else:

        def direction(
            param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters
        ) -> Direction:
            return part(direction_of(algorithm, param, grad, state, hp), param, grad)

        prefix = "".join(filter(str.isalnum, getattr(part, "__name__", "wrapped").title()))
        members = {"direction": staticmethod(direction)}
    members |= {"__module__": __name__, "_wrapped": (algorithm, part)}
    if not follows_direction(algorithm):
        members["rule"] = vars(Algorithm)["rule"]
    return cast(Wrapped, _Wrapper(prefix + algorithm.__name__, (algorithm,), members))


def _members_for(algorithm: type[Algorithm], part: type[Part]) -> dict[str, Any]:
    for name in part.ranges.keys() - part.defaults.keys():
        raise TypeError(f"{part.__name__}.defaults has no value for {name!r}")
    taken = {*inspect.signature(algorithm).parameters, *algorithm.ranges}
    for name in part.defaults.keys() & taken:
        raise TypeError(f"{part.__name__} and {algorithm.__name__} both have a setting {name!r}")

    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return declared_with(part, algorithm.declare(param, group), param, group)

    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        given = direction_of(algorithm, param, grad, state, hp)
        own = part.direction(given, param, grad, {**state, **given.state}, hp)
        return Direction(own.tensor, own.rate, {**given.state, **own.state}, own.decay)

    functions = {"declare": staticmethod(declare), "direction": staticmethod(direction)}
    return {"ranges": algorithm.ranges | part.ranges, **functions}
