"""A program over the buffers of a pack. Its operators do not depend on the number of tensors."""

import functools
import math
from collections.abc import Iterable
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F

from static_optim import torch_private
from static_optim.backends import gathering
from static_optim.backends.writing import (
    Writer,
    batched,
    column,
    in_memory,
    in_one_buffer,
    scaled,
    written,
)
from static_optim.program.clock import select
from static_optim.program.graph import Kind, Node, Program, Unsupported, aten
from static_optim.program.packs import GRAD, Pack
from static_optim.program.respelling import AMAX, AMIN, SUM
from static_optim.program.schedule import Progress, Runner
from static_optim.program.slots import Control, Gradients, Slot
from static_optim.program.tracing import trace
from static_optim.rules import codes
from static_optim.rules.precision import compute_dtype
from static_optim.rules.state import PARAM

_REDUCTIONS = {SUM: "sum", AMAX: "amax", AMIN: "amin"}
_ALONG_A_DIMENSION = (aten.cat.default, aten.slice.Tensor, aten.select.int)  # their second argument
_ON_STACKS = (getitem, aten.permute.default, aten.new_zeros.default, *_ALONG_A_DIMENSION)


def program_for_a_pack(slot: Slot) -> Program | None:
    """None if the rule has an operator that cannot take a whole stack."""
    try:
        program = trace(slot)
    except Unsupported:
        return None
    if codes.dither in program.primitives and not slot.param.is_contiguous():
        return None  # blocks are runs of elements in row-major order, and rows lie as memory does
    others = [node for node in program.of_kind(Kind.OTHER) if node.operands]
    return program if all(node.op in _ON_STACKS for node in others) else None


def runnable(slots: Iterable[Slot]) -> set[Pack]:
    """The packs that are among these slots whole, and under one program that suits their layout."""
    members: dict[Pack, list[Slot]] = {}
    for slot in slots:
        if slot.pack is not None and slot.pack.has_state:
            members.setdefault(slot.pack, []).append(slot)
    return {pack for pack, own in members.items() if len(own) == pack.count and _fits(pack, own)}


def _fits(pack: Pack, slots: list[Slot]) -> bool:
    program, *others = dict.fromkeys(map(program_for_a_pack, slots))
    if program is None or others:
        return False
    held = program.stored.keys() - {PARAM, *slots[0].borrowed}
    return program.any_shape or (len(set(pack.orders)) == 1 and held <= pack.buffers.keys())


class Rows(NamedTuple):
    """How the rows that a program runs on belong to tensors. `Pack` explains the fields."""

    count: int  # type: ignore[assignment]
    rows: int
    width: int
    owners: Tensor | None
    filled: Tensor | None
    first_rows: Tensor
    lengths: Tensor


def _rows_of(pack: Pack, width: int) -> Rows:
    """With each of the pack's rows cut into rows of this width."""
    owners, filled, parts = pack.owners, pack.filled, pack.width // width
    if parts == 1:
        return Rows(pack.count, pack.rows, width, owners, filled, pack.first_rows, pack.lengths)
    owners = torch.arange(pack.count, device=pack.lengths.device) if owners is None else owners
    if filled is not None:
        filled = (filled[:, None] - width * torch.arange(parts, device=filled.device)).reshape(-1)
    owners = owners[:, None].expand(-1, parts).reshape(-1)
    starts, lengths = pack.first_rows * parts, pack.lengths * parts
    return Rows(pack.count, pack.rows * parts, width, owners, filled, starts, lengths)


class PackedRunner(Runner):
    """Weights and gradients that are not in the pack are gathered into rows for the step."""

    program: Program

    def __init__(self, slots: list[Slot], program: Program) -> None:
        super().__init__(slots, program)
        first = slots[0]
        assert first.pack is not None
        self.pack, self.settings, self.scalars = first.pack, first.settings, first.scalars
        self.device, self.dtype = first.param.device, first.param.dtype
        self.shapes = {name: node.shape for name, node in program.stored.items()}
        self.like_params, self.any_shape = (PARAM, GRAD, *first.elementwise), program.any_shape
        self.params = [slot.param for slot in slots]
        # Only with a row for each block does Inductor decode, update and encode in one kernel.
        in_blocks = program.any_shape and codes.spread in program.primitives
        self.width = codes.BLOCK if in_blocks else self.pack.width
        borrowed = [name for name in first.borrowed if name in program.stored]
        self.borrowed = {name: [slot.state[name] for slot in slots] for name in borrowed}
        self.scales = [name for name, node in program.stored.items() if node.blockwise]
        self.outputs = list(program.outputs)
        self.writes_apart = gathering.must_write_apart(program, self.device)
        self.reads_weights = program.stored[PARAM] in program.nodes or PARAM in program.outputs
        self.segments = written(_PackWriter, program, tuple(self.outputs), self.device)
        # Inductor fuses a write to one of its inputs, but not a write to a view of one.
        self.held = {
            name: self.pack.alias(name, self._view(name, self.pack.buffers))
            for name in program.stored
            if name in self.pack.buffers and name not in self.scalars
        }

    def begin(self, gradients: Gradients, control: Control) -> Progress | None:
        rows = dict(self.held)
        if GRAD in self.pack.buffers and (gradients.regular or not is_dynamo_compiling()):
            rows[GRAD] = self._view(GRAD, self.pack.buffers)
            return self.slots, (rows, None, None, control, [])
        slots, params, given, places = self.slots, self.params, gradients.tensors, None
        grads = [params[place] if grad is None else grad for place, grad in enumerate(given)]
        if len([grad for grad in given if grad is None]) > 0:
            places = [place for place, grad in enumerate(given) if grad is not None]
            slots = [slots[place] for place in places]
        if len(slots) == 0:
            return None
        is_uniform = all([grad.dtype == self.dtype for grad in grads])  # noqa: C419 (for Dynamo)
        copies = {
            GRAD: self._gathered(grads, self.dtype if is_uniform else compute_dtype(self.dtype))
        }
        if self.reads_weights:
            copies[PARAM] = self._gathered(params, self.dtype)
        rows.update({name: self._view(name, copies) for name in copies})
        present = None if places is None else torch.tensor(places, device=self.device)
        return slots, (rows, params, present, control, [])

    def resume(self, segment: int, progress: Progress, answers: Any) -> tuple[Progress, Any]:
        slots, (rows, params, present, control, carried) = progress
        if present is not None:
            count = self.pack.count
            answers = [x.new_zeros(count, *x.shape[1:]).index_copy(0, present, x) for x in answers]
        function, sources = self.segments[segment]
        operands = [self._operand(kind, key, rows, control) for kind, key in sources]
        carried, results = function(_rows_of(self.pack, self.width), *carried, *answers, *operands)
        if segment < len(self.segments) - 1:
            offers = results if present is None else [stack[present] for stack in results]
            return (slots, (rows, params, present, control, carried)), offers

        idle = None if control.skip is None else control.skip.to(self.device).reshape(1)
        if present is not None:
            absent = torch.ones_like(self.pack.numels, dtype=torch.bool).index_fill(
                0, present, False
            )
            idle = absent if idle is None else absent | idle
        for position, name in enumerate(self.outputs):
            self._write(name, results[position], rows, idle, params if name == PARAM else None)
        if params is None and PARAM in self.outputs and not is_dynamo_compiling():
            torch_private.increment_versions(self.params)
        return progress, []

    def _write(self, name: str, value: Tensor, rows: Any, idle: Any, params: Any) -> None:
        target = self._view(name, self.pack.buffers) if name in self.scalars else rows[name]
        if idle is not None:
            outline = _rows_of(self.pack, self.width)
            by_row = idle if name in self.scalars else _for_rows(outline, idle, target.ndim)
            value = torch.where(by_row, target, value)
        if params is not None:
            gathering.scatter(self._in_order(params), self._as_rows(value, target), self.pack)
        elif self.writes_apart and name not in self.scalars:
            gathering.write_apart(target, value)
        else:
            target.copy_(value)

    def _as_rows(self, value: Tensor, like: Tensor) -> Tensor:
        """New weights, laid out as `_gathered` gives the old ones."""
        pack, value = self.pack, value.to(self.dtype).expand(like.shape)
        if self.any_shape:  # in the shape of the other results, they all take one kernel
            value = in_memory(value.contiguous())
        elif pack.orders[0] is not None:
            value = value.permute(0, *[1 + dim for dim in pack.orders[0]])
        value = value.reshape(pack.rows, -1)
        missing = pack.width - value.shape[1]
        return F.pad(value, (0, missing)) if missing else value

    def _gathered(self, tensors: list[Any], dtype: torch.dtype) -> Tensor:
        return gathering.gather(self._in_order(tensors), self.pack, dtype)

    def _in_order(self, tensors: list[Tensor]) -> list[Tensor]:
        if self.pack.is_contiguous:
            return tensors
        orders: Any = self.pack.orders
        return [x.permute(orders[i]) if orders[i] else x for i, x in enumerate(tensors)]

    def _view(self, name: str, rows: dict[str, Tensor]) -> Tensor:
        """Rows as they are, if the program serves any shape, or else a stack of tensors."""
        pack, buffer = self.pack, rows[name]
        if name in self.scalars:
            return buffer.view(-1)
        if self.any_shape and self.width != pack.width:
            return buffer.view(pack.rows * pack.width // self.width, -1)
        if self.any_shape or name in self.scales:
            return buffer
        shape = self.shapes[PARAM if name == GRAD else name]
        order = pack.orders[0] if name in self.like_params else None
        if name in self.like_params and pack.filled is not None:
            buffer = buffer[:, : pack.elements // pack.count]
        if order is None:
            return buffer.view(pack.count, *shape)
        inverse = [1 + order.index(dim) for dim in range(len(order))]
        return buffer.view(pack.count, *[shape[dim] for dim in order]).permute(0, *inverse)

    def _operand(self, kind: str, key: Any, rows: dict[str, Tensor], control: Control) -> Any:
        wide = compute_dtype(self.dtype)
        if kind == "stored" and key in self.borrowed:
            return self.borrowed[key]
        if kind == "stored":
            return self._view(key, self.pack.buffers) if key in self.scalars else rows[key]
        if kind == "grad":
            return rows[GRAD].to(wide)
        if kind == "numel":
            return self.pack.numels.to(wide)
        if kind == "setting":
            return self.settings.number(key).reshape(1)
        if kind == "steps_taken":
            return control.clock.count.to(self.device)
        return None if control.multiplier is None else control.multiplier.to(self.device, wide)


class _PackWriter(Writer):
    """The elements are rows or a stack, and the outline is their `Rows`."""

    def __init__(self, program: Program, given: list[Node], device: torch.device) -> None:
        super().__init__(program, given, device)
        self._in_memory: dict[tuple[Node, torch.dtype], fx.Node] = {}
        self._after: tuple[Node, ...] = ()
        self._as_given = dict(self.values)
        for node in given:
            if node.kind is Kind.SOURCE and node.op.kind == "stored" and not node.per_tensor:
                self.values[node] = self.call(_as_stack, self.values[node])

    def for_a_branch(self, node: Node) -> fx.Node:
        """Tensors outside the pack are then gathered only when the branch is taken."""
        is_source = node.kind is Kind.SOURCE
        return self._as_given[node] if is_source else self.values[node]

    def scaled(self, grad: fx.Node, multiplier: fx.Node) -> fx.Node:
        return self.call(scaled, grad, multiplier)

    def chosen(self, function: Any, due: fx.Node, given: Any, olds: Any) -> fx.Node:
        return self.call(_when, function, due, self.outline, given, olds)

    def elements(self, node: Node) -> fx.Node:
        if node.after != self._after:  # or Inductor would do this sweep's work in the one before
            self._after, self._in_memory = node.after, {}
        if node.op in _IN_ROWS:
            args = node.arguments(self.values.__getitem__)[0]
            return self.call(_IN_ROWS[node.op], self.outline, *args)
        if node.kind is Kind.POINTWISE:
            return self._pointwise(node)
        if not node.operands:
            args, kwargs = self.arguments(node, self.values.__getitem__)
            return self.call(_repeated, self.outline, self.call(node.op, *args, **kwargs))
        first = node.operands[0]
        if node.kind is Kind.BATCHED:
            args, _ = node.arguments(lambda each: self.stacked(each, len(first.shape)))
            return self.call(batched, node.op.function, args, node.op.narrow_dtypes, node.dtype)
        if node.op is getitem:
            return self.call(getitem, self.values[first], node.args[1])
        if node.op in _ALONG_A_DIMENSION:
            stack, dim, *others = (*node.arguments(self.stacked)[0], 0)[: max(2, len(node.args))]
            return self.call(node.op, stack, dim + (dim >= 0), *others)
        value = self.stacked(first)
        if node.op is aten.new_zeros.default:
            return self.call(_zeros, value, node.shape, node.dtype)
        if node.kind is Kind.RESHAPE:
            return value if self.program.any_shape else self.call(_shaped, value, node.shape)
        if node.kind is Kind.OTHER:
            return self.call(torch.permute, value, [0, *(d + (d >= 0) for d in node.args[1])])
        if self.program.any_shape:
            return self.call(_reduced_rows, self.outline, value, _REDUCTIONS[node.op])
        if node.per_tensor:
            return self.call(node.op, self.call(_shaped, value, (first.numel,)), [1])
        return self.call(node.op, value, [1 + dim for dim in node.args[1]], True)

    def _pointwise(self, node: Node) -> fx.Node:
        rank = 1 if self.program.any_shape else len(node.shape)
        # A 0-d operand does not widen the others, but its column would.
        likes = [
            torch.empty([1] * bool(x.shape), dtype=x.dtype, device="meta") for x in node.operands
        ]
        common = functools.reduce(lambda a, b: torch.where(likes[0].bool(), a, b), likes).dtype

        def aligned(operand: Node) -> fx.Node:
            dtype = operand.dtype if operand.dtype == torch.bool or operand.shape else common
            return self._broadcast(operand, rank, dtype)

        args, kwargs = self.arguments(node, aligned)
        if node.op is aten.expand.default:
            return self.call(_expanded, self.outline, args[0], node.shape)
        if node.op is aten.masked_fill.Tensor:  # which takes only a 0-d value
            return self.call(_filled, *args)
        return self.call(node.op, *args, **kwargs)

    def _broadcast(self, node: Node, rank: int, dtype: torch.dtype) -> fx.Node:
        if node.per_tensor:
            return self.call(_for_rows, self.outline, self._stored(node, dtype), rank + 1)
        if self.program.any_shape or (len(node.shape), node.dtype) == (rank, dtype):
            return self.values[node]
        shape = (1,) * (rank - len(node.shape)) + node.shape
        return self.call(_shaped, self.values[node], shape, dtype)

    def _stored(self, node: Node, dtype: torch.dtype) -> fx.Node:
        """A scalar in memory. Those that are ready go there together, in one launch."""
        if (node, dtype) not in self._in_memory:
            ready = [
                x for x in self.scalars_for_elements(node) if (x, dtype) not in self._in_memory
            ]
            together = [x for x in ready if x is node or dtype == self.dtype]
            vectors = self.call(in_one_buffer, [self.values[x] for x in together], dtype)
            self._in_memory |= {
                (x, dtype): self.call(getitem, vectors, i) for i, x in enumerate(together)
            }
        return self._in_memory[node, dtype]

    def stacked(self, node: Node, rank: int | None = None) -> fx.Node:
        if not node.per_tensor:
            return self.values[node]
        shape = (1,) * rank if rank and not node.shape else node.shape
        return self.call(
            column, self.values[node], self.call(getattr, self.outline, "count"), shape
        )

    def output(self, name: str) -> fx.Node:
        node, target = self.program.outputs[name], self.program.stored[name]
        if target.per_tensor or target.blockwise:
            return self.values[node]
        return self._broadcast(node, 1 if self.program.any_shape else len(target.shape), node.dtype)


# What the written functions call


def _for_rows(pack: Rows, vector: Tensor, ndim: int) -> Tensor:
    by_row = vector if pack.owners is None or vector.shape[0] == 1 else vector[pack.owners]
    return by_row.reshape(-1, *[1] * (ndim - 1))


def _reduced_rows(pack: Rows, rows: Tensor, name: str) -> Tensor:
    """In a fixed order, so that replicas stay the same."""
    far = math.inf if rows.is_floating_point() else 2**63 - 1
    neutral = {"sum": 0, "amax": -far, "amin": far}[name]
    shares = getattr(torch, name)(_masked(pack, rows, neutral), 1)
    if pack.owners is None:
        return shares
    if not rows.is_floating_point():
        start = shares.new_full((pack.count,), neutral)
        return start.scatter_reduce(0, pack.owners.long(), shares, name)
    whole = aten.segment_reduce(shares.double(), name[-3:], lengths=pack.lengths, unsafe=True)
    return whole.to(rows.dtype)


def _spread_scales(pack: Rows, scales: Tensor, like: Tensor) -> Tensor:
    return codes.spread_in_rows(scales, math.prod(like.shape[1:])).reshape(like.shape)


def _block_scales(pack: Rows, sizes: Tensor, like: Tensor) -> Tensor:
    rows = sizes.reshape(pack.rows, -1)
    return codes.scales_in_rows(_masked(pack, rows, 0) if rows.shape[1] == pack.width else rows)


def _dither(pack: Rows, like: Tensor, steps: Tensor, stream: int) -> Tensor:
    dtype = codes.hash_dtype(like)
    index = torch.arange(math.prod(like.shape[1:]), dtype=dtype, device=like.device)[None]
    if pack.owners is not None:
        rows = torch.arange(pack.rows, device=like.device) - pack.first_rows[pack.owners]
        index = index + rows[:, None].to(dtype) * pack.width
    return codes.hashed(index, _for_rows(pack, steps, 2), stream).reshape(like.shape)


_IN_ROWS = {codes.spread: _spread_scales, codes.block_scales: _block_scales, codes.dither: _dither}


def _masked(pack: Rows, rows: Tensor, padding: float) -> Tensor:
    if pack.filled is None:
        return rows
    inside = torch.arange(pack.width, device=rows.device) < pack.filled[:, None]
    return torch.where(inside, rows, padding)


def _shaped(stack: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    return stack.reshape(stack.shape[0], *shape).to(dtype or stack.dtype)


def _as_stack(held: Tensor | list[Tensor]) -> Tensor:
    return held if isinstance(held, Tensor) else gathering.stack(held)


def _zeros(stack: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return stack.new_zeros((stack.shape[0], *shape), dtype=dtype)


def _repeated(pack: Rows, tensor: Tensor) -> Tensor:
    return tensor.expand(pack.count, *tensor.shape)


def _expanded(pack: Rows, stack: Tensor, shape: tuple[int, ...]) -> Tensor:
    return stack.expand(pack.count, *shape)


def _filled(tensor: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    return torch.where(mask, value.to(tensor.dtype), tensor)


def _when(function: Any, due: Tensor, pack: Rows, given: Any, olds: Any) -> Any:
    return select(due.reshape(()), lambda *own: function(pack, *own), given, olds)
