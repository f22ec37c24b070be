"""One parameter with everything that its update needs, and what a step decides for all of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from static_optim.program.clock import Clock
from static_optim.program.packs import Pack
from static_optim.program.settings import DeviceSettings
from static_optim.rules.algorithm import Algorithm, Part, Rule, Tensors


class Task(NamedTuple):
    """A rule, and how it is applied."""

    rule: Rule
    counts: bool = True  # as a step, unlike an update of statistics
    anchors: tuple[str, ...] = ()  # state that starts as the parameter
    coded: tuple[tuple[str, str], ...] = ()  # state in 8-bit blocks, with what it holds
    facts: tuple[tuple[str, Any], ...] = ()  # about this parameter; the rule finds them in `hp`
    parts: tuple[type[Part], ...] = ()  # that keywords have asked for; they finish its update


@dataclass(eq=False)
class Slot:
    """Plain containers only, because Dynamo reads it."""

    name: str
    param: Tensor
    state: Tensors
    scalars: tuple[str, ...]  # state that is one number
    elementwise: tuple[str, ...]  # state that has the parameter's shape
    settings: DeviceSettings
    algorithm: type[Algorithm]
    task: Task
    layer: str = ""  # the same for a weight and its bias, if their rules exchange values
    borrowed: tuple[str, ...] = ()  # state that autograd writes, and that must stay where it is
    turn: int = 0  # slots that share memory are updated one after another, as in torch
    pack: Pack | None = None
    scalar_pack: Pack | None = None  # of a slot that is too large for `pack`; `row` is its place
    row: int = 0
    shared: tuple[str, ...] = ()  # scalars that are the same for all the algorithm's slots
    replicas: Any = None  # the axis of the ranks that share its costly work
    stages: Any = None  # the axis of the ranks that hold the rest of the model
    divided: tuple[str, ...] = ()  # state that is sharded although the rule needs all of it
    is_movable: bool = False  # nobody would notice if its state went into a pack

    @property
    def size(self) -> int:
        return max(tensor.numel() for tensor in (self.param, *self.state.values()))

    @property
    def precedence(self) -> tuple[Any, ...]:
        """Sorts the largest first, so that a GPU is soon busy, and equal shapes together."""
        return -self.param.numel(), tuple(self.param.shape)

    def cell(self, name: str) -> Tensor:
        """A scalar of state. A graph must not take both a buffer and its views as inputs."""
        return (
            self.state[name]
            if self.scalar_pack is None
            else self.scalar_pack.buffers[name][self.row]
        )


class Gradients(NamedTuple):
    """One gradient, or None, for each slot."""

    tensors: Sequence[Tensor | None]
    # All are present, with their parameters' dtypes and strides. This spares a kernel the checks.
    regular: bool = False


class AttachedGradients(Sequence[Tensor | None]):
    """The gradients that `params` hold. A kernel gets their addresses without Python objects."""

    def __init__(self, params: list[Tensor]) -> None:
        self.params = params

    def __len__(self) -> int:
        return len(self.params)

    def __getitem__(self, index: Any) -> Any:
        return self.params[index].grad

    def __iter__(self) -> Iterator[Tensor | None]:
        return (param.grad for param in self.params)


class FixedGradients(list[Tensor | None]):
    """Gradients that lie where they did, for as long as this same object is handed out."""

    def __init__(self, grads: Iterable[Tensor | None]) -> None:
        super().__init__(grads)
        self._shares: dict[int, tuple[Sequence[int], FixedGradients]] = {}

    def share(self, indices: Sequence[int]) -> "FixedGradients":
        if id(indices) not in self._shares:
            self._shares[id(indices)] = indices, FixedGradients(self[index] for index in indices)
        return self._shares[id(indices)][1]


def share(gradients: Gradients, indices: Sequence[int] | None) -> Gradients:
    """Those of some slots, or of all if `indices` is None."""
    tensors = gradients.tensors
    if indices is None:
        return gradients
    if isinstance(tensors, AttachedGradients):
        return Gradients(AttachedGradients([tensors.params[index] for index in indices]), True)
    if isinstance(tensors, FixedGradients):
        return Gradients(tensors.share(indices), True)
    return Gradients([tensors[index] for index in indices], gradients.regular)


class Control(NamedTuple):
    """What the whole step has decided, as 0-d tensors. None stands for 1 and for false."""

    clock: Clock
    multiplier: Tensor | None  # of every gradient: unscaling and clipping
    skip: Tensor | None
    unscale: Tensor | None  # the part of the multiplier that undoes a loss scale
