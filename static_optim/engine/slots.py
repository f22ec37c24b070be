"""One parameter with everything that its update needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from static_optim.engine.snapshot import AttachedGradients
from static_optim.hyperparameters import Mirror
from static_optim.rules.algorithm import Rule, Tensors


@dataclass(eq=False)
class Slot:
    """Plain containers only, because Dynamo reads it."""

    name: str
    param: Tensor
    state: Tensors
    scalars: tuple[str, ...]  # state that is one number
    elementwise: tuple[str, ...]  # state that has the parameter's shape
    mirror: Mirror
    rule: Rule
    turn: int = 0  # slots that share memory are updated one after another, as in torch


class Gradients(NamedTuple):
    """One gradient, or None, for each slot."""

    tensors: Sequence[Tensor | None]
    # All are present, with their parameters' dtypes and strides. This spares a kernel the checks.
    regular: bool = False


def share(gradients: Gradients, indices: Sequence[int] | None) -> Gradients:
    """Those of some slots, or of all if `indices` is None."""
    tensors = gradients.tensors
    if indices is None:
        return gradients
    if isinstance(tensors, AttachedGradients):
        return Gradients(AttachedGradients([tensors.params[index] for index in indices]), True)
    return Gradients([tensors[index] for index in indices], gradients.regular)


class Control(NamedTuple):
    """What the whole step has decided, as 0-d tensors. None stands for 1 and for false."""

    multiplier: Tensor | None = None  # of every gradient: unscaling and clipping
    skip: Tensor | None = None
    unscale: Tensor | None = None  # the part of the multiplier that undoes a loss scale


class Runner(Protocol):
    """A way of applying one rule to some slots, which it was given when it was built."""

    def sum_of_squares(self, gradients: Gradients, multiplier: Tensor | None) -> Tensor | None:
        """Of the multiplied gradients, as a 0-d tensor, or None if there are none."""

    def run(self, gradients: Gradients, control: Control) -> None: ...


class Unsupported(Exception):
    """A faster path cannot serve this slot. The message says why."""


def hand_tuned(kernel: str) -> Callable[[Rule], Rule]:
    """Name the CUDA kernel that computes this rule in another, faster way."""

    def mark(rule: Rule) -> Rule:
        rule.kernel = kernel  # type: ignore[attr-defined]
        return rule

    return mark
