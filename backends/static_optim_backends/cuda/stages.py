"""Cutting a program into stages: runs of pointwise work, which end at a reduction or a primitive.

A pointwise value is computed again by every kernel that needs it. It is written to scratch memory
only for an operator that no kernel fuses, or for a larger kernel that broadcasts it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from static_optim.program.graph import Kind, Node, Program, ancestry, aten
from static_optim.rules.state import PARAM


class Spill(NamedTuple):
    """A value in scratch memory. One that has a `consumer` is that primitive's to overwrite."""

    node: Node
    dtype: torch.dtype
    consumer: Node | None = None


@dataclass
class Sweep:
    """One kernel's pass over all the values of one size."""

    spills: list[Spill] = field(default_factory=list)
    stores: dict[str, Node] = field(default_factory=dict)
    reductions: list[Node] = field(default_factory=list)  # of whole tensors

    @property
    def values(self) -> list[Node]:
        reduced = [node.args[0] for node in self.reductions]
        return [*(spill.node for spill in self.spills), *self.stores.values(), *reduced]


@dataclass
class Stage:
    """In the order of its work, after a kernel for the per-tensor scalars."""

    lines: list[Node] = field(default_factory=list)  # reductions of rows or columns
    sweeps: dict[int, Sweep] = field(default_factory=dict)  # by size
    calls: list[Node] = field(default_factory=list)  # of primitives and other operators
    meetings: list[Node] = field(default_factory=list)
    # The computed values that earlier stages have left in memory: as a spill, or as new state
    in_memory: dict[Node, Spill | str] = field(default_factory=dict)

    def leaves(self, values: Iterable[Node]) -> list[Node]:
        """What a kernel that computes `values` must load."""
        return [node for node in ancestry(values, self.loads) if self.loads(node)]

    def loads(self, node: Node) -> bool:
        computed = node.kind in (Kind.POINTWISE, Kind.RESHAPE)
        return node.per_tensor or node in self.in_memory or not computed

    @property
    def values(self) -> list[Node]:
        swept = [value for sweep in self.sweeps.values() for value in sweep.values]
        return swept + [node.args[0] for node in self.lines]

    @property
    def operands(self) -> list[Node]:
        return [each.unshaped for node in self.calls + self.meetings for each in node.operands]


def spill_for(consumer: Node, operand: Node) -> Spill | None:
    """Where a kernel leaves an operand of a call, if it takes a kernel to make it."""
    node = operand.unshaped
    if node.per_tensor:
        return None
    narrow = consumer.op.narrow_dtypes if consumer.kind is Kind.BATCHED else None
    if narrow and operand is consumer.args[0]:
        return Spill(node, narrow[0], consumer)
    is_grad = node.kind is Kind.SOURCE and node.op.kind == "grad"
    return Spill(node, node.dtype) if node.kind is Kind.POINTWISE or is_grad else None


def lacking(operand: Node, node: Node) -> tuple[tuple[int, int], ...]:
    """The runs of dimensions that broadcast an operand, each with the elements after it."""
    if operand.blockwise or node.blockwise:
        return ()
    runs, run, inner = [], 1, 1
    for own, size in zip(
        (*operand.shape[::-1], *[1] * len(node.shape)), node.shape[::-1], strict=False
    ):
        if own != size:
            run *= size
        elif size != 1:
            runs += [(run, inner)] * (run != 1)
            run, inner = 1, inner * size
    return () if operand.per_tensor else (*runs, *[(run, inner)] * (run != 1))


def split(program: Program) -> list[Stage]:
    stages, ready = _place_work(program)
    stores = {n: v for n, v in program.outputs.items() if not program.stored[n].per_tensor}
    last = max([len(stages) - 1, *(ready[node] for node in program.outputs.values())])
    stages += [Stage() for _ in range(last + 1 - len(stages))]
    # Scalars that wait for the last reduction need no pass over memory after it.
    swept = [index for index, stage in enumerate(stages) if stage.values]
    called = [index + 1 for index, stage in enumerate(stages) if stage.operands]
    final = max([0, *swept, *called, *(ready[node] for node in stores.values())])

    # State is written by the first kernel that can, unless a later one needs what it replaces.
    # This is what lets LAMB's second pass read the new moments and leave the gradient alone.
    sizes = {name: _size(program, program.stored[name]) for name in stores}
    when = {
        name: next((i for i in range(ready[node], final) if sizes[name] in stages[i].sweeps), final)
        for name, node in stores.items()
    }
    while True:
        for index, stage in enumerate(stages):
            for sweep in stage.sweeps.values():
                sweep.stores.clear()
            for name in (name for name in stores if when[name] == index):
                stage.sweeps.setdefault(sizes[name], Sweep()).stores[name] = stores[name]
        _note_memory(stages)
        needed = {
            name
            for name in stores
            for stage in stages[when[name] :]
            if program.stored[name] in stage.operands
            or (
                stage is not stages[when[name]]
                and program.stored[name] in stage.leaves(stage.values)
            )
        }
        if not (late := {name for name in needed if when[name] < final}):
            return stages
        when |= dict.fromkeys(late, final)


def _size(program: Program, node: Node) -> int:
    return 0 if program.any_shape else (program.stored[PARAM] if node.blockwise else node).numel


def _place_work(program: Program) -> tuple[list[Stage], dict[Node, int]]:
    """All but the stores. Also the first stage whose kernels can have each value."""
    stages: list[Stage] = []
    ready: dict[Node, int] = {}
    spilled: dict[Spill, int] = {}

    def stage(index: int) -> Stage:
        stages.extend(Stage() for _ in range(index + 1 - len(stages)))
        return stages[index]

    def spill(wanted: Spill | None, index: int) -> None:
        if wanted is not None:
            spilled[wanted] = min(index, spilled.get(wanted, index))

    def for_call(node: Node) -> int:
        """A call can follow another, or a reduction, within its stage."""
        return max(
            [first]
            + [
                ready[each] - (each.unshaped.kind in _ENDS_STAGE and not spill_for(node, each))
                for each in node.operands
            ]
        )

    first = 0
    for segment in program.segments:
        for node in segment.nodes:
            ready[node] = max((ready[each] for each in node.operands), default=0)
            if node.kind is Kind.POINTWISE:
                for each in (each.unshaped for each in node.operands if lacking(each, node)):
                    if each.kind is Kind.POINTWISE:
                        spill(Spill(each, each.dtype), ready[each])
                        ready[node] = max(ready[node], ready[each] + 1)
                for each in () if program.any_shape else filter(_is_cast_to_bytes, node.operands):
                    spill(
                        Spill(each, each.dtype) if ready[each] < ready[node] else None, ready[each]
                    )
            elif node.kind is Kind.REDUCTION:
                own, size = stage(ready[node]), _size(program, node.args[0])
                (
                    own.lines if node.args[1] else own.sweeps.setdefault(size, Sweep()).reductions
                ).append(node)
                ready[node] += 1
            elif node.kind in (Kind.BATCHED, Kind.OTHER):
                # Collectives must keep the program's order, which other ranks' runners follow.
                index = for_call(node)
                first = index if getattr(node.op, "communicates", False) else first
                stage(index).calls.append(node)
                for each in node.operands:
                    spill(spill_for(node, each), index)
                ready[node] = index + 1
        if segment.ends_with:
            index = max(len(stages) - 1, *map(for_call, segment.ends_with))
            stage(index).meetings += segment.ends_with
            for node in segment.ends_with:
                spill(spill_for(node, node.args[0]), index)
                ready[node] = first = index + 1
            stage(first)
    for wanted, index in spilled.items():
        stage(index).sweeps.setdefault(_size(program, wanted.node), Sweep()).spills.append(wanted)
    stage(0)
    return stages, ready


_ENDS_STAGE = (Kind.REDUCTION, Kind.BATCHED, Kind.OTHER)


def _is_cast_to_bytes(node: Node) -> bool:
    """Later stages can read it for less than what it was computed from."""
    return node.op is aten._to_copy.default and node.dtype == torch.int8 and not node.per_tensor


def _note_memory(stages: list[Stage]) -> None:
    in_memory: dict[Node, Spill | str] = {}
    for stage in stages:
        stage.in_memory = dict(in_memory)
        for sweep in stage.sweeps.values():
            in_memory |= {each.node: each for each in sweep.spills if each.consumer is None}
            for name, node in sweep.stores.items():
                if node.unshaped.kind is Kind.POINTWISE and not node.per_tensor:
                    in_memory[node.unshaped] = name
