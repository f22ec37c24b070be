"""A rule over lists of tensors, for torch.compile.

Dynamo then traces each operator once for a whole group rather than once for each tensor, the
per-tensor scalars become one short vector, and Inductor merges the tensors into a few kernels.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from static_optim.engine.dispatch import Batch
from static_optim.engine.memory import is_ordinary
from static_optim.engine.plain import PlainRunner
from static_optim.engine.program import SUM, Input, Program, dtype_of, kwargs_on, trace
from static_optim.engine.slots import Control, Gradients, Slot, Unsupported
from static_optim.engine.update import write
from static_optim.rules.algorithm import Rule
from static_optim.rules.precision import compute_dtype
from static_optim.rules.state import PARAM, STEP

# The operators that Inductor merges across a list. Any other is applied tensor by tensor.
_FOREACH = {
    name: getattr(torch, f"_foreach_{name}")
    for name in ("abs", "add", "div", "maximum", "minimum", "mul", "neg", "sign", "sqrt", "sub")
}


def compiled_batches(slots: list[Slot], rule: Rule | None) -> list[Batch]:
    """A list for each set of slots that can share one, and the rule as written for the rest."""
    alike: dict[Hashable, list[int]] = {}
    for index, slot in enumerate(slots):
        if is_ordinary(slot.param) and slot.turn == 0:
            with suppress(Unsupported):
                program = trace(slot, rule or slot.rule, counts=rule is None)
                alike.setdefault((program.identity, slot.mirror), []).append(index)
    lists = [indices for indices in alike.values() if len(indices) > 1]
    rest = sorted(set(range(len(slots))).difference(*lists))
    if len(lists) == 1 and not rest:  # with no indices for Dynamo to guard
        return [Batch(ListwiseRunner(slots, rule), None)]
    batches = [Batch(ListwiseRunner([slots[i] for i in own], rule), own) for own in lists]
    return [*batches, Batch(PlainRunner([slots[i] for i in rest], rule), rest)]


class ListwiseRunner(PlainRunner):
    """Slots that share a program and a group."""

    def __init__(self, slots: list[Slot], rule: Rule | None) -> None:
        super().__init__(slots, rule)
        program = trace(slots[0], rule or slots[0].rule, counts=rule is None)
        self.dtype = compute_dtype(slots[0].param.dtype)
        self.inputs = [tuple(source) for node, source in program.inputs.items() if node.users]
        self.outputs = [name for name in program.outputs if name != _plain_count(program)]
        self.counts = _plain_count(program) is not None
        self.function = _over_lists(program, self.dtype, slots[0].param.device)

    def run(self, gradients: Gradients, control: Control) -> None:
        present = [index for index, grad in enumerate(gradients.tensors) if grad is not None]
        if not present:
            return
        slots = [self.slots[index] for index in present]
        grads = [gradients.tensors[index] for index in present]
        operands = [self._operand(kind, key, slots, grads, control) for kind, key in self.inputs]
        for position, values in enumerate(self.function(len(slots), *operands)):
            _write_each(_stored(slots, self.outputs[position]), values, control)
        if self.counts:  # Reading no temporary, this is launched after the long kernels.
            steps = _stored(slots, STEP)
            _write_each(steps, torch._foreach_add(steps, 1), control)

    def _operand(self, kind: str, key: Any, slots: list[Slot], grads: Any, control: Control) -> Any:
        """A list for elements; for scalars, a vector with one entry or one for each tensor."""
        mirror = slots[0].mirror
        if kind == "elements":
            return _stored(slots, key)
        if kind == "grad":
            return [grad if grad.dtype == self.dtype else grad.to(self.dtype) for grad in grads]
        if kind == "scalar":
            return _joined(_stored(slots, key))
        if kind == "hyperparameter":
            return mirror.number(key).reshape(1)
        if kind == "multiplier":
            given = control.multiplier
            return None if given is None else given.to(mirror.vector.device, self.dtype)
        numels = [slot.param.numel() for slot in slots]
        return torch.tensor(numels, dtype=self.dtype, device=mirror.vector.device)


def _plain_count(program: Program) -> str | None:
    """The name of the step count, if the program only adds 1 to it."""
    count = program.outputs.get(STEP)
    if count is None or count.target is not torch.ops.aten.add.Tensor or count.args[1] != 1:
        return None
    return STEP if program.inputs.get(count.all_input_nodes[0]) == ("scalar", STEP) else None


def _stored(slots: list[Slot], name: str) -> list[Tensor]:
    return [slot.param if name == PARAM else slot.state[name] for slot in slots]


def _write_each(targets: list[Tensor], values: Sequence[Tensor], control: Control) -> None:
    """After a foreach copy, Inductor would take a second pass over memory."""
    for index, target in enumerate(targets):
        write(target, values[index] if target.ndim else values[index].reshape(()), control)


@functools.lru_cache(maxsize=256)  # a new function would fail Dynamo's guards
def _over_lists(program: Program, dtype: torch.dtype, device: torch.device) -> Callable[..., Any]:
    """The program as a function of the number of tensors and of `ListwiseRunner`'s operands."""
    graph = fx.Graph()
    count = graph.placeholder("count")
    values = {node: graph.placeholder(node.name) for node in program.inputs if node.users}
    spread: dict[fx.Node, fx.Node] = {}

    def as_list(node: fx.Node) -> fx.Node:
        if node in program.varying:
            return values[node]
        if node not in spread:
            floats = dtype_of(node).is_floating_point
            together = [node, *_companions(node, program)] if floats else [node]
            narrowed = dtype if floats else dtype_of(node)
            lists = graph.call_function(_spread, ([values[n] for n in together], count, narrowed))
            for index, member in enumerate(together):
                spread[member] = graph.call_function(getitem, (lists, index))
        return spread[node]

    # Each stage's scalars come before its elements.
    for node in sorted(program.nodes, key=lambda n: (program.stage[n], n in program.varying)):
        if node in program.inputs:
            continue
        op: Any = node.target
        kwargs = kwargs_on(device, node)
        if op is SUM:
            values[node] = graph.call_function(_sums, (values[node.all_input_nodes[0]],))
        elif program.applies_multiplier(node):
            values[node] = graph.call_function(_scaled, fx.map_arg(node.args, values.__getitem__))
        elif node not in program.varying:
            args, kwargs = fx.map_arg((node.args, kwargs), values.__getitem__)
            result = graph.call_function(op, args, kwargs)
            values[node] = graph.call_method("reshape", (result, -1))
        else:
            args, kwargs = fx.map_arg((node.args, kwargs), as_list)
            if (foreach := _foreach_form(node, program, dtype)) is not None:
                values[node] = graph.call_function(foreach, args)
            else:
                values[node] = graph.call_function(_each, (op, count, *args), kwargs)

    def output(name: str, node: fx.Node) -> fx.Node:
        if Input("scalar", name) in program.inputs.values():
            return graph.call_function(_entries, (values[node], count))
        return as_list(node)

    graph.output(
        [
            output(name, node)
            for name, node in program.outputs.items()
            if name != _plain_count(program)
        ]
    )
    return fx.GraphModule({}, graph).forward


def _companions(scalar: fx.Node, program: Program) -> list[fx.Node]:
    """The other floats of its stage that elements depend on."""
    return [
        node
        for node in program.nodes
        if node is not scalar
        and node not in program.varying
        and program.inputs.get(node) != Input("multiplier")
        and program.stage[node] == program.stage[scalar]
        and dtype_of(node).is_floating_point
        and not program.varying.isdisjoint(node.users)
    ]


def _foreach_form(node: fx.Node, program: Program, dtype: torch.dtype) -> Any:
    uniform = all(
        dtype_of(operand) == dtype
        or (operand not in program.varying and dtype_of(operand).is_floating_point)
        for operand in node.all_input_nodes
    )
    if node.kwargs or not uniform or not isinstance(node.args[0], fx.Node):
        return None
    return _FOREACH.get(node.target.overloadpacket.__name__)  # type: ignore[union-attr]


def _each(op: Any, count: int, *args: Any, **kwargs: Any) -> list[Tensor]:
    return [
        op(*[arg[index] if isinstance(arg, (list, tuple)) else arg for arg in args], **kwargs)
        for index in range(count)
    ]


def _scaled(grads: list[Tensor], multiplier: Tensor | None) -> Sequence[Tensor]:
    return grads if multiplier is None else torch._foreach_mul(grads, [multiplier] * len(grads))


def _joined(scalars: list[Tensor]) -> Tensor:
    """`torch.cat`, for which Inductor would have the host make a view for each entry."""
    positions, vector = torch.arange(len(scalars), device=scalars[0].device), scalars[0]
    for index, scalar in enumerate(scalars):
        vector = torch.where(positions == index, scalar, vector)
    return vector


def _sums(tensors: list[Tensor]) -> Tensor:
    return torch.stack([tensor.sum() for tensor in tensors])


def _spread(vectors: list[Tensor], count: int, dtype: torch.dtype) -> list[list[Tensor]]:
    """For each vector, a 0-d tensor for each slot. Joined, they take one launch between them."""
    joined = _in_memory(torch.cat([vector.to(dtype) for vector in vectors]))
    parts = joined.split([vector.shape[0] for vector in vectors])
    return [[part[0]] * count if part.shape[0] == 1 else list(part.unbind()) for part in parts]


def _entries(vector: Tensor, count: int) -> list[Tensor]:
    """One for each slot. As results of a foreach operator, they are written by one kernel."""
    return list(torch._foreach_mul(_in_memory(vector).expand(count).split(1), 1))


def _in_memory(vector: Tensor) -> Tensor:
    """The same vector. Inductor stores it, and so does not redo float64 powers for each element."""
    return vector.as_strided(vector.shape, vector.stride())
