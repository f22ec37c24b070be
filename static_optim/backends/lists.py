"""A program over lists of tensors, in torch's operators: for the CPU, and for torch.compile.

Each operator is taken once for a whole bucket, the per-tensor scalars are one short vector, and
equal matrices share their products. Inductor then merges the tensors into a few kernels.
"""

import functools
from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch.compiler import is_dynamo_compiling

from static_optim.backends.dtensor.layout import is_dtensor, local
from static_optim.backends.plain import active
from static_optim.program.clock import select
from static_optim.program.graph import Kind, Node, Program, Source, ancestry, aten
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
        self.segments = _segments(program, tuple(self.outputs), self.vectorised, self.device)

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


@functools.lru_cache(maxsize=1024)
def _segments(
    program: Program, outputs: tuple[str, ...], vectorised: bool, device: torch.device
) -> list[tuple[Callable[..., Any], list[tuple[str, Any]]]]:
    """For each segment, a function of the count and of values, and the sources that it takes."""
    results = [program.outputs[name] for name in outputs]
    live = set(ancestry([*results, *program.of_kind(Kind.MEETING)]))
    functions, carried, answers = [], [], []  # type: ignore[var-annotated]
    for index, segment in enumerate(program.segments):
        last = index == len(program.segments) - 1
        nodes = [node for node in segment.nodes if node in live and node.kind is not Kind.SOURCE]
        offered = [node.args[0] for node in segment.ends_with]
        read = [each for node in nodes for each in node.operands] + (results if last else offered)
        sources = list(dict.fromkeys(node for node in read if node.kind is Kind.SOURCE))
        later = [node for each in program.segments[index + 1 :] for node in (*each[0], *each[1])]
        needed = {each for node in later if node in live for each in node.operands} | set(results)

        writer = _Writer(program, [*carried, *answers, *sources], vectorised, device)
        for node in answers:
            writer.unstack(node, writer.values[node])
        writer.compute(nodes)
        carried = [] if last else [n for n in (*carried, *answers, *nodes) if n in needed]
        ends = map(writer.output, outputs) if last else map(writer.stacked, offered)
        function = writer.function(([writer.values[node] for node in carried], list(ends)))
        functions.append((function, [tuple(node.op) for node in sources]))
        answers = segment.ends_with
    return functions


class _Writer:
    """Writes nodes as calls on lists. If `vectorised`, a per-tensor node is a vector instead."""

    def __init__(self, program: Program, given: list[Node], vectorised: bool, device: Any) -> None:
        self.program, self.vectorised, self.device = program, vectorised, device
        self.graph = fx.Graph()
        self.count = self.graph.placeholder("count")
        self.values = {node: self.graph.placeholder(f"given{i}") for i, node in enumerate(given)}
        self._spread: dict[Node, fx.Node] = {}
        self._dtype = compute_dtype(program.stored[PARAM].dtype)
        self._for_elements = {x for n in program.nodes if not n.per_tensor for x in n.operands}

    def function(self, result: Any) -> Callable[..., Any]:
        self.graph.output(result)
        return fx.GraphModule({}, self.graph).forward

    def call(self, function: Any, *args: Any, **kwargs: Any) -> fx.Node:
        if args and callable(first := args[0]) and not isinstance(first, fx.Node):

            def held() -> Any:  # fx writes arguments as text, but keeps a function that it calls
                return first

            args = self.graph.call_function(held), *args[1:]
        return self.graph.call_function(function, args, kwargs)

    def is_vector(self, node: Node) -> bool:
        return self.vectorised and node.per_tensor

    def compute(self, nodes: list[Node]) -> None:
        branches = self._branches(nodes) if self.vectorised else {}
        inside = {node for members in branches.values() for node in members}
        # Scalars come as early as they can, so that Inductor works them out in one kernel.
        depth: dict[Node, int] = {}
        for node in nodes:
            rises = node.kind is not Kind.POINTWISE and node.kind is not Kind.RESHAPE
            depth[node] = max((depth.get(each, 0) for each in node.operands), default=0) + rises
        order = {n: (depth[n], n.kind is not Kind.REDUCTION, not n.per_tensor) for n in nodes}
        reorders = self.program.any_shape and not branches
        for node in sorted(nodes, key=order.__getitem__) if reorders else nodes:
            if node.periodic in branches and node is branches[node.periodic][-1]:
                self._branch(branches[node.periodic])
            elif node not in inside:
                self.values[node] = self._value(node)

    def _value(self, node: Node) -> fx.Node:
        multiplies = Source("multiplier") in [each.op for each in node.operands]
        if multiplies:
            return self.call(_scaled, *[self.values[each] for each in node.args])
        if self.is_vector(node) and node.kind is Kind.RESHAPE:
            return self.values[node.args[0]]
        if self.is_vector(node) and node.kind is Kind.POINTWISE:
            args, kwargs = self._arguments(node, self.values.__getitem__)
            return self.call(_vector, self.call(node.op, *args, **kwargs), node.dtype)
        if node.kind is Kind.BATCHED and self.vectorised:
            rank = len(node.operands[0].shape)
            args, _ = node.arguments(lambda each: self.stacked(each, rank))
            return self.call(_batched, node.op.function, args, node.op.narrow_dtypes, node.dtype)

        args, kwargs = self._arguments(node, self.as_list)
        if (foreach := self._foreach_form(node)) is not None:
            return self.call(foreach, *args)
        if node.kind is Kind.BATCHED and node.op.communicates:
            stacks = node.arguments(self.stacked)[0]
            return self.call(_batched, node.op.function, stacks, None, None)
        op = node.op.function if node.kind is Kind.BATCHED else node.op
        if node.kind is Kind.REDUCTION and node.per_tensor:  # to XLA, no dimensions means none
            op, args = _OF_ALL[op], args[:1]
        marks = node.arguments(lambda each: True)[0]
        nesting = [_nesting(arg, mark) for arg, mark in zip(node.args, marks, strict=True)]
        each = self.call(_each, op, self.count, nesting, *args, **kwargs)
        return self.call(torch.stack, each) if self.is_vector(node) else each

    def _arguments(self, node: Node, convert: Callable[[Node], Any]) -> tuple[Any, Any]:
        args, kwargs = node.arguments(convert)
        return args, {**kwargs, "device": self.device} if "device" in kwargs else kwargs

    def _foreach_form(self, node: Node) -> Any:
        if not (self.vectorised and node.kind is Kind.POINTWISE and isinstance(node.args[0], Node)):
            return None
        uniform = node.dtype == self._dtype and all(
            self._narrows(each) or (each.dtype, each.shape) == (node.dtype, node.shape)
            for each in node.operands
        )
        name = node.op.overloadpacket.__name__
        return _FOREACH.get(name) if uniform and not node.kwargs else None

    def _narrows(self, node: Node) -> bool:
        """Whether it is a 0-d float, which torch would take in the dtype of the elements."""
        return self.is_vector(node) and node.shape == () and node.dtype.is_floating_point

    def as_list(self, node: Node) -> fx.Node:
        if not self.is_vector(node):
            return self.values[node]
        if node not in self._spread:
            narrows = self._narrows(node) and self.program.stored[PARAM].shape != ()
            together = [
                each
                for each in self.values
                if each is node or (narrows and self._narrows(each) and each in self._for_elements)
                if each not in self._spread and each.op != Source("multiplier")
            ]
            vectors = [self.values[each] for each in together]
            dtype = self._dtype if narrows else node.dtype
            lists = self.call(_spread, vectors, self.count, dtype, node.shape)
            self._spread |= {each: self.call(getitem, lists, i) for i, each in enumerate(together)}
        return self._spread[node]

    def stacked(self, node: Node, rank: int | None = None) -> fx.Node:
        """The bucket's values along a new axis. A scalar gets `rank` more, to broadcast."""
        if self.is_vector(node):
            shape = [1] * rank if rank and not node.shape else node.shape
            return self.call(_column, self.values[node], self.count, tuple(shape))
        return self.call(_stack, self.values[node])

    def unstack(self, node: Node, stack: fx.Node) -> None:
        self.values[node] = stack if self.is_vector(node) else self.call(_unstack, stack, None)

    def output(self, name: str) -> fx.Node:
        node = self.program.outputs[name]
        if self.is_vector(node) and self.program.stored[name].per_tensor:
            return self.call(_entries, self.values[node], self.count)
        return self.as_list(node)

    def _branches(self, nodes: list[Node]) -> dict[Any, list[Node]]:
        """For each `every`: the nodes that only its result needs, and then its choices."""
        branches, roots = {}, [*self.program.outputs.values(), *self.program.of_kind(Kind.MEETING)]
        for key in dict.fromkeys(node.periodic for node in nodes if node.periodic):
            choices = [node for node in self.program.nodes if node.periodic == key]
            olds = [each for node in choices for each in (node.args[0], node.args[2])]
            always = set(ancestry([*roots, *olds], choices.__contains__))
            own = [node for node in ancestry(choices) if node not in always]
            own = [node for node in own if node.kind is not Kind.SOURCE]
            simple = not any([n.periodic for n in own] + [n.per_tensor for n in choices])
            if simple and set(nodes).issuperset([*own, *choices]):
                branches[key] = own + choices
        return branches

    def _branch(self, members: list[Node]) -> None:
        choices = [node for node in members if node.periodic]
        own, news = members[: -len(choices)], [node.args[1] for node in choices]
        read = [each for node in own for each in node.operands] + news
        given = list(dict.fromkeys(node for node in read if node not in own))
        inner = _Writer(self.program, given, True, self.device)
        inner.compute(own)
        function = inner.function([inner.values[node] for node in news])
        due, olds = self.values[choices[0].args[0]], [self.values[node.args[2]] for node in choices]
        chosen = self.call(_when, function, due, self.count, [self.values[n] for n in given], olds)
        self.values |= {node: self.call(getitem, chosen, i) for i, node in enumerate(choices)}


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


def _batched(function: Any, args: Any, narrow_dtypes: Any, dtype: Any) -> list[Any]:
    if narrow_dtypes is None:
        return _unstack(function(*args), None)
    return _unstack(function(args[0].to(narrow_dtypes[0], copy=True), *args[1:]), dtype)


def _stack(tensors: list[Tensor]) -> Tensor:
    return tensors[0].unsqueeze(0) if len(tensors) == 1 else torch.stack(tensors)


def _unstack(result: Any, dtype: Any) -> list[Any]:
    if isinstance(result, tuple):
        return [[part[index] for part in result] for index in range(result[0].shape[0])]
    return list((result if dtype is None else result.to(dtype)).unbind())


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


def _vector(result: Tensor, dtype: torch.dtype) -> Tensor:
    result = result if result.ndim == 1 else result.reshape(-1)
    return result if result.dtype == dtype else result.to(dtype)


def _column(vector: Tensor, count: int, shape: tuple[int, ...]) -> Tensor:
    return vector.expand(count).reshape(count, *shape)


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
    joined = _in_memory(torch.cat([vector.to(dtype) for vector in vectors]))
    parts = (joined.reshape(-1, *shape) if len(shape) else joined).split([len(v) for v in vectors])
    return [[part[0]] * count if part.shape[0] == 1 else list(part.unbind()) for part in parts]


def _entries(vector: Tensor, count: int) -> list[Tensor]:
    """One for each slot. As results of a foreach operator, they are written by one kernel."""
    entries = _in_memory(vector).expand(count).split(1)
    merges = is_dynamo_compiling() and vector.dtype != torch.bool
    return list(torch._foreach_mul(entries, 1) if merges else entries)


def _in_memory(vector: Tensor) -> Tensor:
    """The same vector. Inductor stores it, and so does not redo float64 powers for each element."""
    return vector.as_strided(vector.shape, vector.stride()) if is_dynamo_compiling() else vector
