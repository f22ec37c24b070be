"""A program for a compiler that fuses operators: Inductor, or XLA.

Each sweep over the elements is one function, which is called for tensor after tensor. The scalars
of a whole bucket are worked out as vectors, and equal matrices share their products.

There are no foreach operators here. Inductor's fusion of those ignores the order of a read and a
write, so that state could see the new weight, and it crashes beside reductions.
"""

from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from static_optim.backends import gathering
from static_optim.backends.lists import ListRunner, ListWriter
from static_optim.backends.writing import Writer, cast, column, in_memory, scaled, table_of
from static_optim.program.graph import Kind, Node, Program, Source
from static_optim.program.slots import Control, Slot
from static_optim.program.update import write
from static_optim.rules.state import PARAM


class _SweepWriter(Writer):
    """Writes the work on one tensor. It has no outline."""

    vectorised = False

    def scaled(self, grad: fx.Node, multiplier: fx.Node) -> fx.Node:
        return self.call(scaled, grad, multiplier)

    def elements(self, node: Node) -> fx.Node:
        args, kwargs = self.arguments(node, self.values.__getitem__)
        if node.kind is Kind.REDUCTION and node.per_tensor:
            return self.call(_by_rows, node.op, args[0])
        return self.call(node.op, *args, **kwargs)


class _UnrolledWriter(ListWriter):
    """Collects the nodes of a sweep, until something else needs one of them."""

    sorts_by_stage = True

    def __init__(self, program: Program, given: list[Node], device: torch.device) -> None:
        super().__init__(program, given, device)
        self._sweep: list[Node] = []
        self._stacks: dict[Node, fx.Node] = {}

    def compute(self, nodes: list[Node]) -> None:
        super().compute(nodes)
        self._finish_sweep()

    def emit(self, node: Node) -> None:
        joins = node.kind is Kind.REDUCTION or not (node.per_tensor or node.kind is Kind.BATCHED)
        if any(x in self._sweep and (x.per_tensor or not joins) for x in node.operands):
            self._finish_sweep()
        if joins:
            self._sweep.append(node)
        else:
            super().emit(node)

    def elements(self, node: Node) -> fx.Node:
        """Only a batched function gets here."""
        if any(reader.op is getitem and reader.args[0] is node for reader in self.program.nodes):
            return super().elements(node)  # it has several results
        self._stacks[node] = self.batched(node, None)
        return self.call(_unstacked, self._stacks[node], node.dtype)

    def stacked(self, node: Node, rank: int | None = None) -> fx.Node:
        if node in self._stacks:
            return self.call(cast, self._stacks[node], node.dtype)
        return super().stacked(node, rank)

    def branch(self, members: list[Node]) -> None:
        self._finish_sweep()
        super().branch(members)

    def _finish_sweep(self) -> None:
        nodes, self._sweep = self._sweep, []
        if not nodes:
            return
        given = list(dict.fromkeys(x for node in nodes for x in node.operands if x not in nodes))
        read_later = {x for node in self.program.nodes if node not in nodes for x in node.operands}
        results = [x for x in nodes if x in read_later or x in self.program.outputs.values()]

        inner = _SweepWriter(self.program, [], self.device)
        lists = self._operands(inner, given)
        inner.compute(nodes)
        function = inner.function([inner.values[node] for node in results])
        computed = self.call(_for_each_tensor, function, self.outline, lists)
        for index, node in enumerate(results):
            each = self.call(getitem, computed, index)
            self.values[node] = self.call(_finished, node.op, each) if node.per_tensor else each

    def _operands(self, inner: Writer, given: list[Node]) -> list[fx.Node]:
        """Give the sweep its arguments, and return a list over the tensors for each."""
        lists: list[fx.Node] = []

        def argument(values: fx.Node) -> fx.Node:
            lists.append(values)
            return inner.graph.placeholder(f"operand{len(lists)}")

        tables: dict[torch.dtype, list[Node]] = {}
        for node in given:
            if node.op == Source("multiplier"):
                inner.values[node] = argument(self.call(_repeated, self.values[node], self.outline))
            elif node.per_tensor:
                tables.setdefault(self._dtype_in_a_row(node), []).append(node)
            else:
                inner.values[node] = argument(self.values[node])
        rows = [
            argument(self.call(_rows, [self.values[x] for x in scalars], self.outline, dtype))
            for dtype, scalars in tables.items()
        ]
        for row, scalars in zip(rows, tables.values(), strict=True):
            for index, node in enumerate(scalars):
                cell = inner.call(getitem, row, index)
                cell = inner.call(torch.ne, cell, 0) if node.dtype == torch.bool else cell
                inner.values[node] = (
                    inner.call(torch.reshape, cell, node.shape) if node.shape else cell
                )
        return lists

    def _dtype_in_a_row(self, node: Node) -> torch.dtype:
        narrows = self.narrows(node) and self.program.stored[PARAM].shape != ()
        return self.dtype if narrows or node.dtype == torch.bool else node.dtype


class UnrolledRunner(ListRunner):
    """Slots that share a program and a group. It reaches packed scalars through their pack."""

    writer = _UnrolledWriter

    def __init__(self, slots: list[Slot], program: Program) -> None:
        super().__init__(slots, program)
        # Dynamo guards each object on the way to a tensor, so these are kept within short reach.
        self.tensors = {name: [s.state[name] for s in slots] for name in slots[0].elementwise}
        self.tensors[PARAM] = [slot.param for slot in slots]
        pack, first = slots[0].scalar_pack, slots[0].row
        in_a_run = [(s.scalar_pack, s.row - i) for i, s in enumerate(slots)] == [
            (pack, first)
        ] * len(slots)
        self.vectors = pack.buffers if pack and in_a_run else None
        self.rows = None if pack and pack.count == len(slots) else (first, first + len(slots))
        if gathering.must_write_apart(program, self.device):
            self.copy = gathering.write_apart

    def stored(self, slots: list[Slot], name: str) -> list[Tensor]:
        if name in slots[0].scalars:
            return [slot.cell(name) for slot in slots]
        are_all = len(slots) == len(self.slots) and name in self.tensors and not self.any_dtensor
        return self.tensors[name] if are_all else super().stored(slots, name)

    def scalars(self, slots: list[Slot], name: str) -> Tensor:
        if self.vectors is None or len(slots) < len(self.slots):
            return super().scalars(slots, name)
        vector = self.vectors[name].view(-1)
        return vector if self.rows is None else vector[self.rows[0] : self.rows[1]]

    def write_scalars(self, slots: list[Slot], name: str, vector: Tensor, control: Control) -> None:
        if self.vectors is None or len(slots) < len(self.slots):
            if control.skip is not None:
                vector = torch.where(
                    control.skip.to(self.device), self.scalars(slots, name), vector
                )
            cells = self.stored(slots, name)
            for index, row in enumerate(gathering.separate_rows(column(vector, len(slots), (1,)))):
                cells[index].copy_(row.reshape(cells[index].shape))
        else:
            write(self.scalars(slots, name), vector, control)


# What the written functions call


def _for_each_tensor(function: Any, count: int, lists: list[Any]) -> list[list[Any]]:
    results = [function(None, *[each[index] for each in lists]) for index in range(count)]
    return [[own[position] for own in results] for position in range(len(results[0]))]


def _repeated(value: Any, count: int) -> list[Any]:
    return [None if value is None else value.reshape(())] * count


def _rows(vectors: list[Tensor], count: int, dtype: torch.dtype) -> list[Tensor]:
    """For each tensor, its entry of each vector.

    Inductor would merge tensors that read the same scalars, until a kernel ran out of registers.
    """
    table = table_of(vectors, dtype).expand(count, -1).contiguous()
    return gathering.separate_rows(in_memory(table))


def _unstacked(stack: Tensor, dtype: torch.dtype) -> list[Tensor]:
    return [each.to(dtype) for each in gathering.separate_rows(stack)]


def _finished(op: Any, shares: list[Tensor]) -> Tensor:
    """The reduction of each tensor, from those of its rows. Equal neighbours take one launch."""
    starts = [i for i, x in enumerate(shares) if i == 0 or x.shape != shares[i - 1].shape]
    runs = [shares[start:stop] for start, stop in zip(starts, [*starts[1:], len(shares)])]  # noqa: B905
    return torch.cat([op(torch.stack(run).reshape(len(run), -1), [1]) for run in runs])


def _by_rows(op: Any, tensor: Tensor) -> Tensor:
    """Inductor would split a long reduction in a way that it cannot fuse with what feeds it."""
    if tensor.numel() == 0:  # only a sum has a value then
        return op(tensor.reshape(0), [0])
    return tensor if tensor.ndim == 0 else op(tensor, list(range(tensor.ndim > 1, tensor.ndim)))
