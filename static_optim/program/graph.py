"""The program: a rule as a graph in which every value knows its axes."""

import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch

aten = torch.ops.aten
Shape = tuple[int, ...]
Time = tuple[int, int]  # when parameters meet, in an order that all programs share
_serial_numbers = itertools.count()


class Unsupported(Exception):
    """A faster path cannot serve this slot. The message says why."""


class Kind(enum.Enum):
    SOURCE = enum.auto()  # its operator is a `Source`
    POINTWISE = enum.auto()  # with broadcasting
    RESHAPE = enum.auto()
    REDUCTION = enum.auto()  # sum, amax or amin, over all dimensions or a run of them
    BATCHED = enum.auto()  # its operator is a `Batched`
    MEETING = enum.auto()  # its operator is a `Meeting`
    OTHER = enum.auto()


class Source(NamedTuple):
    kind: Literal["stored", "grad", "setting", "multiplier", "numel", "steps_taken"]
    key: Any = None  # the name of a stored tensor, or an index into the settings


@dataclass(frozen=True)
class Batched:
    """A function that takes the operands of a whole bucket at once, stacked along a new axis."""

    primitive: Any
    function: Callable[..., Any]
    # If set, it may overwrite its first operand, which it takes in the first of these dtypes. Its
    # result has the second.
    narrow_dtypes: tuple[torch.dtype, torch.dtype] | None = None
    communicates: bool = False
    is_costly: bool = False  # so that ranks gain by sharing the work and sending the results
    is_shared: bool = False


@dataclass(frozen=True)
class Meeting:
    """A value that needs other parameters, or other ranks, and so ends a segment of the program.

    `settle` takes what all buckets offer, as (slots, stack, detail), and gives each a stack back.
    """

    settle: Callable[[list[Any]], list[torch.Tensor]]
    detail: Any = None
    epoch: int | None = None  # None for as soon as possible
    spans_ranks: bool = False  # other ranks wait at it, even if this one has no gradients


@dataclass(eq=False)
class Node:
    """One value. In a bucket it has one more axis than `shape`, which runs over the parameters."""

    kind: Kind
    op: Any
    args: tuple[Any, ...]
    shape: Shape
    dtype: torch.dtype
    per_tensor: bool = False  # one number for the whole tensor, whatever that tensor's shape
    kwargs: dict[str, Any] = field(default_factory=dict)
    periodic: tuple[int, int] | None = None  # for the `where` of an `every`: its period, which call
    blockwise: bool = False  # it has an entry for each block of the parameter's elements
    after: tuple["Node", ...] = ()  # no operands, but it is not to be computed before them
    serial: int = field(default_factory=_serial_numbers.__next__, init=False)

    @functools.cached_property
    def operands(self) -> list["Node"]:
        found: list[Node] = []
        self.arguments(found.append)
        return found

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def unshaped(self) -> "Node":
        """The node that has the same elements in the same order, before any reshaping."""
        return self.args[0].unshaped if self.kind is Kind.RESHAPE else self

    def arguments(self, convert: Callable[["Node"], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        kwargs = {key: _converted(value, convert) for key, value in self.kwargs.items()}
        return _converted(self.args, convert), kwargs

    def over(self, convert: Callable[["Node"], "Node"], **changes: Any) -> "Node":
        """A copy with other operands."""
        args, kwargs = self.arguments(convert)
        return replace(self, kwargs=kwargs, args=changes.pop("args", args), **changes)


def _converted(value: Any, convert: Callable[[Node], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_converted(part, convert) for part in value])
    return convert(value) if isinstance(value, Node) else value


class Segment(NamedTuple):
    """The work between two meetings."""

    nodes: list[Node]
    ends_with: list[Node]  # the meetings, which are all at one time


class Program:
    """One task, traced for one choice of flags, dtypes and device.

    Attributes:
        outputs: The new value of each stored tensor that changes.
        stored: The source of every stored tensor, whether or not it is read.
        any_shape: It is made of pointwise operators and whole-tensor reductions, and never asked
            for a shape. So it serves parameters of all shapes, and `Node.shape` means nothing.
        primitives: Those that the rule called, the ones that were traced through included.
    """

    def __init__(
        self,
        outputs: Mapping[str, Node],
        meetings: Iterable[Node],
        stored: Mapping[str, Node],
        any_shape: bool,
        primitives: frozenset[Any],
    ) -> None:
        self.stored, self.any_shape, self.primitives = dict(stored), any_shape, primitives
        self.outputs = {
            name: _own_memory(node) for name, node in outputs.items() if node is not stored[name]
        }
        self._meetings = list(meetings)  # kept even if unused: other parameters wait for them
        self.nodes = ancestry([*self.outputs.values(), *self._meetings])
        self.times, self.segments = _segments(self.nodes)

    def of_kind(self, *kinds: Kind) -> list[Node]:
        return [node for node in self.nodes if node.kind in kinds]

    @property
    def is_elementwise(self) -> bool:
        return self.any_shape and not self.of_kind(Kind.REDUCTION, Kind.MEETING)

    @functools.cached_property
    def periods(self) -> tuple[int, ...]:
        return tuple(sorted({node.periodic[0] for node in self.nodes if node.periodic}))

    def rewritten(
        self,
        rewrite: Callable[[Node, Callable[[Node], Node]], Node],
        finish: Callable[[Node, Node], Node] = lambda value, target: value,
    ) -> "Program":
        """With each node replaced by `rewrite(node, what its operands have become)`."""
        new: dict[Node, Node] = {}
        for node in ancestry([*self.nodes, *self.stored.values()]):
            new[node] = rewrite(node, new.__getitem__)
        stored = {name: new[node] for name, node in self.stored.items()}
        outputs = {name: finish(new[node], stored[name]) for name, node in self.outputs.items()}
        meetings = [new[node] for node in self._meetings]
        return Program(outputs, meetings, stored, self.any_shape, self.primitives)

    @functools.cached_property
    def text(self) -> str:
        """Equal for programs that compute the same thing."""
        names = {node: f"v{index}" for index, node in enumerate(self.nodes)}
        lines = [
            f"{names[node]}: {node.dtype}{'' if self.any_shape else list(node.shape)} = "
            f"{node.op}{node.arguments(names.__getitem__)} {node.periodic or ''}"
            for node in self.nodes
        ]
        return "\n".join([*lines, *(f"{key} <- {names[v]}" for key, v in self.outputs.items())])


@functools.lru_cache(maxsize=1024)
def specialized(program: Program, due: frozenset[int]) -> Program:
    """For a step at which these periods are due, and the others are not."""

    def choose(node: Node, new: Callable[[Node], Node]) -> Node:
        if node.periodic is None:
            return node.over(new)
        return new(node.args[1 if node.periodic[0] in due else 2])

    return program.rewritten(choose)


def ancestry(roots: Iterable[Node], is_leaf: Callable[[Node], bool] | None = None) -> list[Node]:
    """`roots` and what they are computed from, in order, without looking behind a leaf."""
    found, unseen = set(), list(roots)
    while unseen:
        if (node := unseen.pop()) not in found:
            found.add(node)
            unseen += [] if is_leaf and is_leaf(node) else node.operands
    return sorted(found, key=lambda node: node.serial)


def _own_memory(node: Node) -> Node:
    """A stored tensor that is handed on under another name must outlive the write to its own."""
    base = node
    while base.kind in (Kind.RESHAPE, Kind.OTHER, Kind.POINTWISE) and _may_alias(base):
        base = base.operands[0]
    if base.kind is not Kind.SOURCE:
        return node
    return Node(
        Kind.POINTWISE, aten.clone.default, (node,), node.shape, node.dtype, node.per_tensor
    )


def _may_alias(node: Node) -> bool:
    return bool(node.operands) and getattr(node.op, "is_view", True)


def _segments(nodes: list[Node]) -> tuple[list[Time], list[Segment]]:
    start: Time = (-1, 0)
    known: dict[Node, Time] = {}  # after which meeting each value is
    for node in nodes:
        earlier = [known[each] for each in (*node.operands, *node.after) if each in known]
        epoch, depth = known[node] = max(earlier, default=start)
        if node.kind is Kind.MEETING:
            known[node] = (epoch, depth + 1) if node.op.epoch is None else (node.op.epoch, 0)
            if known[node] <= (epoch, depth):
                raise Unsupported("the rule exchanges values in an order that others cannot follow")
    meetings = [node for node in nodes if node.kind is Kind.MEETING]
    times = sorted({known[node] for node in meetings})
    return times, [
        Segment(
            [node for node in nodes if known[node] == after and node.kind is not Kind.MEETING],
            [node for node in meetings if known[node] == until],
        )
        for after, until in zip([start, *times], [*times, None], strict=True)
    ]
