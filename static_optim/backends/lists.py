"""A program over lists of tensors, in torch's operators: for eager code without our kernels.

Each operator is taken once for a whole bucket, the per-tensor scalars are one short vector, and
equal matrices share their products.
"""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from static_optim.backends.dtensor.layout import is_dtensor, local
from static_optim.backends.plain import active
from static_optim.backends.writing import Writer, batched, column, in_one_buffer, written
from static_optim.program.clock import select
from static_optim.program.graph import Kind, Node, Program, aten
from static_optim.program.respelling import AMAX, AMIN, SUM
from static_optim.program.schedule import Progress, Runner
from static_optim.program.slots import Control, Gradients, Slot
from static_optim.program.update import write
from static_optim.rules.precision import compute_dtype
from static_optim.rules.state import PARAM

# The operators that torch applies to a whole list in one call. Any other goes tensor by tensor.
_FOREACH = {
    name: getattr(torch, f"_foreach_{name}")
    for name in ("abs", "add", "div", "maximum", "minimum", "mul", "neg", "sign", "sqrt", "sub")
}
_OF_ALL = {SUM: aten.sum.default, AMAX: aten.max.default, AMIN: aten.min.default}


class ListWriter(Writer):
    """The elements are a list of tensors, and the outline is their number."""

    batches = True  # equal matrices share their products

    def __init__(self, program: Program, given: list[Node], device: torch.device) -> None:
        super().__init__(program, given, device)
        self._spread: dict[Node, fx.Node] = {}

    def scaled(self, grad: fx.Node, multiplier: fx.Node) -> fx.Node:
        return self.call(_scaled, grad, multiplier)

    def chosen(self, function: Any, due: fx.Node, given: Any, olds: Any) -> fx.Node:
        return self.call(_when, function, due, self.outline, given, olds)

    def elements(self, node: Node) -> fx.Node:
        if node.kind is Kind.BATCHED and (self.batches or node.op.communicates):
            return self.call(_unstack, self.batched(node, node.dtype))
        args, kwargs = self.arguments(node, self.as_list)
        op = node.op.function if node.kind is Kind.BATCHED else node.op
        if node.kind is Kind.REDUCTION and node.per_tensor:  # to XLA, no dimensions means none
            op, args = _OF_ALL[op], args[:1]
        marks = node.arguments(lambda each: True)[0]
        nesting = [_nesting(arg, mark) for arg, mark in zip(node.args, marks, strict=True)]
        each = self.call(_each, op, self.outline, nesting, *args, **kwargs)
        return self.call(torch.stack, each) if self.is_vector(node) else each

    def batched(self, node: Node, dtype: torch.dtype | None) -> fx.Node:
        """The stack of results. Without `dtype`, it is as narrow as its function made it."""
        first, narrow = node.operands[0], node.op.narrow_dtypes

        def stacked(operand: Node) -> fx.Node:
            if narrow and operand is first and not self.is_vector(first):  # half the bytes to stack
                return self.call(_stack, self.values[first], narrow[0])
            return self.stacked(operand, len(first.shape))

        return self.call(batched, node.op.function, node.arguments(stacked)[0], narrow, dtype)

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
        return self.values[node] if self.program.stored[name].per_tensor else self.as_list(node)


class _ForeachWriter(ListWriter):
    def scaled(self, grad: fx.Node, multiplier: fx.Node) -> fx.Node:
        return self.call(_scaled_at_once, grad, multiplier)

    def elements(self, node: Node) -> fx.Node:
        if (foreach := self._foreach_form(node)) is None:
            return super().elements(node)
        return self.call(foreach, *self.arguments(node, self.as_list)[0])

    def _foreach_form(self, node: Node) -> Any:
        if not (node.kind is Kind.POINTWISE and isinstance(node.args[0], Node)):
            return None
        uniform = node.dtype == self.dtype and all(
            self.narrows(each) or (each.dtype, each.shape) == (node.dtype, node.shape)
            for each in node.operands
        )
        name = getattr(node.op, "overloadpacket", node.op).__name__
        return _FOREACH.get(name) if uniform and not node.kwargs else None


class _LiteralWriter(ListWriter):
    vectorised = batches = False


class ListRunner(Runner):
    """Slots that share a program and a group."""

    writer: type[ListWriter] = _ForeachWriter

    def __init__(self, slots: list[Slot], program: Program, device: Any = None) -> None:
        super().__init__(slots, program)
        self.device, self.dtype = (
            device or slots[0].param.device,
            compute_dtype(slots[0].param.dtype),
        )
        self.copy: Callable[..., None] | None = None  # in place of `copy_`
        self.any_dtensor = any(is_dtensor(slot.param) for slot in slots)
        self.vectorised, self.outputs = self.writer.vectorised, list(program.outputs)
        self.segments = written(self.writer, program, tuple(self.outputs), self.device)  # type: ignore[arg-type]

    def begin(self, gradients: Gradients, control: Control) -> Progress | None:
        return active(self.slots, gradients, control)

    def resume(self, segment: int, progress: Progress, answers: Any) -> tuple[Progress, Any]:
        slots, (grads, control, carried) = progress
        function, sources = self.segments[segment]
        operands = [self._operand(kind, key, slots, grads, control) for kind, key in sources]
        carried, results = function(len(slots), *carried, *answers, *operands)
        if segment < len(self.segments) - 1:
            return (slots, (grads, control, carried)), results
        for position, name in enumerate(self.outputs):
            self.store(slots, name, results[position], control)
        return progress, []

    def store(self, slots: list[Slot], name: str, values: Any, control: Control) -> None:
        if self.vectorised and name in slots[0].scalars:
            self.write_scalars(slots, name, values, control)
        else:
            self._write(self.stored(slots, name), values, control)

    def stored(self, slots: list[Slot], name: str) -> list[Tensor]:
        """Dynamo pays for each call, so this makes none for each tensor unless it must."""
        tensors = [slot.param if name == PARAM else slot.state[name] for slot in slots]
        return [local(tensor) for tensor in tensors] if self.any_dtensor else tensors

    def scalars(self, slots: list[Slot], name: str) -> Tensor:
        """State of one number for each slot, as a vector."""
        return torch.stack(self.stored(slots, name)).reshape(-1)

    def write_scalars(self, slots: list[Slot], name: str, vector: Tensor, control: Control) -> None:
        self._write(self.stored(slots, name), vector.expand(len(slots)).split(1), control)

    def _write(self, targets: list[Tensor], values: Any, control: Control) -> None:
        if values[0].ndim != targets[0].ndim and values[0].numel() == targets[0].numel() == 1:
            values = [value.reshape(targets[index].shape) for index, value in enumerate(values)]
        for index, target in enumerate(targets):
            write(target, values[index], control, self.copy)

    def _operand(self, kind: str, key: Any, slots: list[Slot], grads: Any, control: Control) -> Any:
        """A list with an entry for each slot; or for a scalar a vector, which may have just one."""
        if kind == "grad":
            return [grad if grad.dtype == self.dtype else grad.to(self.dtype) for grad in grads]
        if kind == "stored":
            if key not in slots[0].scalars:
                return self.stored(slots, key)
            if self.vectorised:
                return self.scalars(slots, key)
            return [each.reshape(()) for each in self.stored(slots, key)]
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

    writer = _LiteralWriter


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


def _stack(tensors: list[Tensor], dtype: torch.dtype | None = None) -> Tensor:
    tensors = tensors if dtype is None else [tensor.to(dtype) for tensor in tensors]
    return tensors[0].unsqueeze(0) if len(tensors) == 1 else torch.stack(tensors)


def _unstack(result: Any) -> list[Any]:
    if isinstance(result, tuple):
        return [[part[index] for part in result] for index in range(result[0].shape[0])]
    return list(result.unbind())


def _when(function: Any, due: Tensor, count: int, given: list[Any], olds: list[Any]) -> list[Any]:
    flat = [tensor for tensors in olds for tensor in tensors]
    chosen = select(
        due.reshape(()),
        lambda *own: [tensor for tensors in function(count, *own) for tensor in tensors],
        given,
        flat,
    )
    return [list(chosen[start : start + count]) for start in range(0, len(flat), count)]


def _scaled(grads: list[Tensor], multiplier: Any) -> Sequence[Tensor]:
    """The multiplier is a vector or a list, of equal numbers."""
    if multiplier is None:
        return grads
    number = multiplier[0]
    return [grad * number for grad in grads]


def _scaled_at_once(grads: list[Tensor], multiplier: Tensor | None) -> Sequence[Tensor]:
    if multiplier is None:
        return grads
    return torch._foreach_mul(grads, [multiplier.reshape(())] * len(grads))


def _spread(vectors: list[Tensor], count: int, dtype: torch.dtype, shape: Any) -> list[Any]:
    """For each vector, a tensor for each slot. Joined, they take one launch between them."""
    parts = [
        part.reshape(-1, *shape) if len(shape) else part for part in in_one_buffer(vectors, dtype)
    ]
    return [[part[0]] * count if part.shape[0] == 1 else list(part.unbind()) for part in parts]
