"""A program over lists of tensors, in torch's operators: for the CPU, and for torch.compile.

Each operator is taken once for a whole bucket, the per-tensor scalars are one short vector, and
equal matrices share their products. Inductor then merges the tensors into a few kernels.
"""

from collections.abc import Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch.compiler import is_dynamo_compiling

from static_optim.backends.dtensor.layout import is_dtensor, local
from static_optim.backends.plain import active
from static_optim.backends.writing import Writer, batched, column, in_memory, in_one_buffer, written
from static_optim.program.clock import select
from static_optim.program.graph import Kind, Node, Program, aten
from static_optim.program.respelling import AMAX, AMIN, SUM
from static_optim.program.schedule import Progress, Runner
from static_optim.program.slots import Control, Gradients, Slot
from static_optim.program.update import write
from static_optim.rules.precision import compute_dtype
from static_optim.rules.state import PARAM, STEP

# The operators that Inductor merges across a list. Any other is applied tensor by tensor.
_FOREACH = {
    name: getattr(torch, f"_foreach_{name}")
    for name in ("abs", "add", "div", "maximum", "minimum", "mul", "neg", "sign", "sqrt", "sub")
}
_OF_ALL = {SUM: aten.sum.default, AMAX: aten.max.default, AMIN: aten.min.default}


class ListRunner(Runner):
    """Slots that share a program and a group."""

    vectorised = True

    def __init__(self, slots: list[Slot], program: Program) -> None:
        super().__init__(slots, program)
        self.device, self.dtype = slots[0].param.device, compute_dtype(slots[0].param.dtype)
        self.any_dtensor = any(is_dtensor(slot.param) for slot in slots)
        self.counts = self.vectorised and _only_counts(program)
        self.outputs = [name for name in program.outputs if not (self.counts and name == STEP)]
        writer = _ListWriter if self.vectorised else _LiteralWriter
        self.segments = written(writer, program, tuple(self.outputs), self.device)

    def begin(self, gradients: Gradients, control: Control) -> Progress | None:
        return active(self.slots, gradients, control)

    def resume(self, segment: int, progress: Progress, answers: Any) -> tuple[Progress, Any]:
        slots, (grads, control, carried) = progress
        function, sources = self.segments[segment]
        operands = [self._operand(kind, key, slots, grads, control) for kind, key in sources]
        carried, results = function(len(slots), *carried, *answers, *operands)
        if segment < len(self.segments) - 1:
            return (slots, (grads, control, carried)), results
        for position, values in enumerate(results):
            self._write(slots, self.outputs[position], values, control)
        if self.counts:  # Reading no temporary, this is launched after the long kernels.
            self._write(slots, STEP, torch._foreach_add(self._stored(slots, STEP), 1), control)
        return progress, []

    def _stored(self, slots: list[Slot], name: str) -> list[Tensor]:
        """Dynamo pays for each call, so this makes none for each tensor unless it must."""
        tensors = [slot.param if name == PARAM else slot.state[name] for slot in slots]
        return [local(tensor) for tensor in tensors] if self.any_dtensor else tensors

    def _write(self, slots: list[Slot], name: str, values: Any, control: Control) -> None:
        """After a foreach copy, Inductor would take a second pass over memory."""
        targets = self._stored(slots, name)
        if name in slots[0].scalars and values[0].ndim != targets[0].ndim:
            values = [value.reshape(targets[0].shape) for value in values]
        for index, target in enumerate(targets):
            write(target, values[index], control)

    def _operand(self, kind: str, key: Any, slots: list[Slot], grads: Any, control: Control) -> Any:
        """A list with an entry for each slot; or for a scalar a vector, which may have just one."""
        if kind == "grad":
            return [grad if grad.dtype == self.dtype else grad.to(self.dtype) for grad in grads]
        if kind == "stored":
            tensors = self._stored(slots, key)
            if key not in slots[0].scalars:
                return tensors
            return _joined(tensors) if self.vectorised else [each.reshape(()) for each in tensors]
        if kind == "numel":
            numels = [slot.param.numel() for slot in slots]
            if self.vectorised:
                return torch.tensor(numels, dtype=self.dtype, device=self.device)
            return [torch.tensor(n, dtype=self.dtype, device=self.device) for n in numels]
        if kind == "setting":
            number = slots[0].settings.number(key)
        elif kind == "steps_taken":
            number = control.clock.count.to(self.device).reshape(())
        elif control.multiplier is None:
            return None
        else:
            number = control.multiplier.to(self.device, self.dtype)
        return number.reshape(1) if self.vectorised else [number] * len(slots)


class LiteralRunner(ListRunner):
    """Each operator for each tensor, just as the rule would call it: for a lazy device."""

    vectorised = False


def _only_counts(program: Program) -> bool:
    count = program.outputs.get(STEP)
    increment = aten.add.Tensor, (program.stored[STEP], 1)
    return count is not None and (count.op, count.args) == increment


class _ListWriter(Writer):
    """The elements are a list of tensors, and the outline is their number."""

    def __init__(self, program: Program, given: list[Node], device: torch.device) -> None:
        super().__init__(program, given, device)
        self._spread: dict[Node, fx.Node] = {}

    def scaled(self, grad: fx.Node, multiplier: fx.Node) -> fx.Node:
        return self.call(_scaled, grad, multiplier)

    def chosen(self, function: Any, due: fx.Node, given: Any, olds: Any) -> fx.Node:
        return self.call(_when, function, due, self.outline, given, olds)

    def elements(self, node: Node) -> fx.Node:
        if node.kind is Kind.BATCHED and (self.vectorised or node.op.communicates):
            rank = len(node.operands[0].shape)
            args, _ = node.arguments(lambda each: self.stacked(each, rank))
            stack = self.call(batched, node.op.function, args, node.op.narrow_dtypes, node.dtype)
            return self.call(_unstack, stack)

        args, kwargs = self.arguments(node, self.as_list)
        if (foreach := self._foreach_form(node)) is not None:
            return self.call(foreach, *args)
        op = node.op.function if node.kind is Kind.BATCHED else node.op
        if node.kind is Kind.REDUCTION and node.per_tensor:  # to XLA, no dimensions means none
            op, args = _OF_ALL[op], args[:1]
        marks = node.arguments(lambda each: True)[0]
        nesting = [_nesting(arg, mark) for arg, mark in zip(node.args, marks, strict=True)]
        each = self.call(_each, op, self.outline, nesting, *args, **kwargs)
        return self.call(torch.stack, each) if self.is_vector(node) else each

    def _foreach_form(self, node: Node) -> Any:
        if not (self.vectorised and node.kind is Kind.POINTWISE and isinstance(node.args[0], Node)):
            return None
        uniform = node.dtype == self.dtype and all(
            self.narrows(each) or (each.dtype, each.shape) == (node.dtype, node.shape)
            for each in node.operands
        )
        name = getattr(node.op, "overloadpacket", node.op).__name__
        return _FOREACH.get(name) if uniform and not node.kwargs else None

    def as_list(self, node: Node) -> fx.Node:
        if not self.is_vector(node):
            return self.values[node]
        if node not in self._spread:
            narrows = self.narrows(node) and self.program.stored[PARAM].shape != ()
            ready = self.scalars_for_elements(node) if narrows else [node]
            together = [each for each in ready if each not in self._spread]
            vectors = [self.values[each] for each in together]
            dtype = self.dtype if narrows else node.dtype
            lists = self.call(_spread, vectors, self.outline, dtype, node.shape)
            self._spread |= {each: self.call(getitem, lists, i) for i, each in enumerate(together)}
        return self._spread[node]

    def stacked(self, node: Node, rank: int | None = None) -> fx.Node:
        if self.is_vector(node):
            shape = [1] * rank if rank and not node.shape else node.shape
            return self.call(column, self.values[node], self.outline, tuple(shape))
        return self.call(_stack, self.values[node])

    def unstack(self, node: Node, stack: fx.Node) -> None:
        self.values[node] = stack if self.is_vector(node) else self.call(_unstack, stack)

    def output(self, name: str) -> fx.Node:
        node = self.program.outputs[name]
        if self.is_vector(node) and self.program.stored[name].per_tensor:
            return self.call(_entries, self.values[node], self.outline)
        return self.as_list(node)


class _LiteralWriter(_ListWriter):
    vectorised = False


def _nesting(arg: Any, mark: Any) -> int:
    """0 for a constant, 1 for a node, 2 for a list of nodes."""
    return 1 if isinstance(arg, Node) else 2 * (isinstance(arg, list | tuple) and mark != arg)


# What the written functions call


def _each(op: Any, count: int, nesting: list[int], *args: Any, **kwargs: Any) -> list[Any]:
    def argument(position: int, index: int) -> Any:
        arg, depth = args[position], nesting[position]
        if depth == 2:
            return [None if part is None else part[index] for part in arg]
        return arg[index] if depth == 1 else arg

    return [op(*[argument(p, index) for p in range(len(args))], **kwargs) for index in range(count)]


def _stack(tensors: list[Tensor]) -> Tensor:
    return tensors[0].unsqueeze(0) if len(tensors) == 1 else torch.stack(tensors)


def _unstack(result: Any) -> list[Any]:
    if isinstance(result, tuple):
        return [[part[index] for part in result] for index in range(result[0].shape[0])]
    return list(result.unbind())


def _when(function: Any, due: Tensor, count: int, given: list[Any], olds: list[Any]) -> list[Any]:
    flat = [tensor for tensors in olds for tensor in tensors]
    chosen = select(
        due.reshape(()),
        lambda: [tensor for tensors in function(count, *given) for tensor in tensors],
        lambda: flat,
    )
    return [list(chosen[start : start + count]) for start in range(0, len(flat), count)]


def _scaled(grads: list[Tensor], multiplier: Any) -> Sequence[Tensor]:
    if multiplier is None:
        return grads
    if isinstance(multiplier, Tensor):
        return torch._foreach_mul(grads, [multiplier.reshape(())] * len(grads))
    return [grad * multiplier[0] for grad in grads]


def _joined(scalars: list[Tensor]) -> Tensor:
    if not is_dynamo_compiling():
        return torch.stack(scalars).reshape(-1)
    # For a `cat`, Inductor would have the host make a view for each entry.
    positions, vector = torch.arange(len(scalars), device=scalars[0].device), scalars[0]
    for index, scalar in enumerate(scalars):
        vector = torch.where(positions == index, scalar, vector)
    return vector


def _spread(vectors: list[Tensor], count: int, dtype: torch.dtype, shape: Any) -> list[Any]:
    """For each vector, a tensor for each slot. Joined, they take one launch between them."""
    parts = [
        part.reshape(-1, *shape) if len(shape) else part for part in in_one_buffer(vectors, dtype)
    ]
    return [[part[0]] * count if part.shape[0] == 1 else list(part.unbind()) for part in parts]


def _entries(vector: Tensor, count: int) -> list[Tensor]:
    """One for each slot. As results of a foreach operator, they are written by one kernel."""
    entries = in_memory(vector).expand(count).split(1)
    merges = is_dynamo_compiling() and vector.dtype != torch.bool
    return list(torch._foreach_mul(entries, 1) if merges else entries)
