"""The source of a program's Triton kernels. Each is launched once for a whole bucket.

A scalar kernel has a program for each tensor: it works out bias corrections and the like, in
float64, and leaves them in a table. A sweep has a program for each block of elements, and a line
kernel for each tile of rows or columns. Sizes and shape-dependent constants are read from a table
of numbers, so that buckets of other shapes get the same source, and compile nothing.
"""

import functools
import math
import struct
import textwrap
from dataclasses import dataclass, field
from typing import Any

import torch

from static_optim.backends.plain import part_of
from static_optim.program.graph import (
    Kind,
    Node,
    Program,
    Shape,
    Source,
    Unsupported,
    ancestry,
    aten,
)
from static_optim.program.slots import Slot
from static_optim.rules import codes
from static_optim.rules.primitives import positions
from static_optim.rules.state import PARAM
from static_optim_backends.cuda.operators import DTYPES, cast, expression, literal, working_dtype
from static_optim_backends.cuda.stages import Stage, Sweep, lacking, spill_for, split

BLOCK = 1024  # elements for each program of a sweep
CODED_BLOCK = 256  # with 8-bit state, whose threads wait for each other: one warp waits least
# A tensor's row in the table starts with these, and goes on with the address of each stored tensor.
COLUMNS = ("<numel>", "<first block>", "<whole numel>", "<settings>")
ARGUMENTS = ("table", "grads", "owners", "scalars", "numbers", "multiplier", "skip", "steps_taken")
# Scratch follows in sets of this many, since Triton builds a launcher in C for each signature.
SCRATCH = 4

_HEAD = """
@triton.jit(do_not_specialize={names})
def kernel({signature}):
    numbers, program = at(numbers, tl.int64), tl.program_id(0)
    tensor = {tensor}
    row = at(table, tl.int64) + tensor * {width}
    shared = at(scalars, tl.int64) + tensor * {shared}
"""

_SCALARS = """\
    active = (tl.load(at(grads, tl.int64) + tensor) != 0) & (tl.load(at(skip, tl.int8)) == 0)
    tl.store(shared, active.to(tl.int64))
    if active:
{body}
"""

_SWEEP = """\
    start = (program - {first_block}) * {block}
    count = tl.minimum({numel} - start, {block}).to(tl.int32)
{addresses}
    if tl.load(shared) != 0:
        if (({combined}) % 16 == 0) & (count % 8 == 0):
            block({arguments}, True)
        else:
            block({arguments}, False)

@triton.jit
def block({arguments}, ALIGNED: tl.constexpr):
    offsets = tl.arange(0, {block})
    mask = within(offsets, count, ALIGNED)
{body}
"""

_LINES = """\
    outputs, run, inner, tiles, splits = {sizes}
    kept = program % tiles * {outputs} + tl.arange(0, {outputs})
    first = tl.expand_dims(kept // inner * run * inner + kept % inner, {axis})
    term = program // tiles % splits * {terms}
    start = 0
{addresses}
    if tl.load(shared) != 0:
        total = tl.zeros({tile}, {dtype}) + {neutral}
        while term < run:
            terms = tl.expand_dims(term + tl.arange(0, {terms}), 1 - {axis})
            offsets = first + terms * inner
            mask = tl.expand_dims(kept < outputs, {axis}) & (terms < run)
{body}
            total = combined(total, tl.where(mask, {value}, {neutral}), "{op}")
            term += splits * {terms}
        place = at({result}, {dtype}) + (program // tiles).to(tl.int64) * outputs + kept
        tl.store(place, reduced(total, "{op}", {axis}), kept < outputs)
"""


Strides = tuple[tuple[str, Shape], ...]
"""Those of the stored tensors that are not contiguous, if the order of elements matters."""


def strides_of(slot: Slot, program: Program) -> Strides:
    parts = {} if program.any_shape else {name: part_of(slot, name) for name in program.stored}
    return tuple((name, part.stride()) for name, part in parts.items() if not part.is_contiguous())


@dataclass(eq=False)
class Launch:
    source: str = ""
    scratch: list[Any] = field(default_factory=list)  # a spill, or the node that left it there
    programs: int | None = 1  # for each tensor; None for one in each block of its elements
    warps: int = 4
    results: dict[Any, tuple[tuple[int, ...], torch.dtype]] = field(default_factory=dict)
    """The scratch that it fills, with a shape for each tensor."""
    partials: list[list[Node]] = field(default_factory=list)
    """Whole-tensor reductions, alike in operator and dtype. Each block leaves its share."""


@dataclass
class Kernels:
    stages: list[tuple[Stage, list[Launch]]]
    shared: dict[Node, tuple[int, torch.dtype]]  # where each scalar is in a tensor's row
    numbers: list[int]
    grad_dtype: torch.dtype
    strides: dict[str, Shape]
    is_coded: bool  # some state is in 8-bit blocks

    @property
    def block(self) -> int:
        return CODED_BLOCK if self.is_coded else BLOCK

    @functools.cached_property
    def segment_ends(self) -> list[int]:
        ends = [index + 1 for index, (stage, _) in enumerate(self.stages) if stage.meetings]
        return [*ends, len(self.stages)]

    @functools.cached_property
    def needed_after(self) -> list[set[Any]]:
        """For each stage, the scratch that later ones read."""
        reads = [
            {key for launch in launches for key in launch.scratch}
            | {
                spill_for(n, x) or x.unshaped
                for n in stage.calls + stage.meetings
                for x in n.operands
            }
            for stage, launches in self.stages
        ]
        return [set().union(*reads[index + 1 :]) for index in range(len(reads))]


@functools.lru_cache(maxsize=1024)
def generate(program: Program, grad_dtype: torch.dtype, strides: Strides) -> Kernels:
    stages = split(program)
    if unknown := {node.dtype for node in program.nodes} - DTYPES.keys():
        raise Unsupported(f"the rule computes in {unknown.pop()}")
    is_coded = any(node.blockwise for node in program.stored.values())
    kernels = Kernels([], {}, [0], grad_dtype, dict(strides), is_coded)
    exports = [_exports(stage) for stage in stages]
    doubles = {
        x
        for n in program.of_kind(Kind.POINTWISE)
        if not n.per_tensor and working_dtype(n) == torch.float64
        for x in n.operands
    }
    for node in dict.fromkeys(node for own in exports for node in own):
        narrows = node.dtype == torch.float64 and node not in {each.unshaped for each in doubles}
        kernels.shared[node] = 1 + len(kernels.shared), torch.float32 if narrows else node.dtype

    # Scalar state is written last, so that every stage may start again from the old values.
    stores = {n: v for n, v in program.outputs.items() if program.stored[n].per_tensor}
    exported: set[Node] = set()
    for stage, own in zip(stages, exports, strict=True):
        writer = functools.partial(_Writer, program, kernels, stage)
        fresh, due = [n for n in own if n not in exported], stores if stage is stages[-1] else {}
        exported.update(fresh)
        launches = [writer().scalars(fresh, due)] if fresh or due or stage is stages[0] else []
        launches += [writer().lines(node) for node in stage.lines]
        # The larger first: they may broadcast old state that the smaller are about to replace.
        sweeps = sorted(stage.sweeps.items(), key=lambda pair: -pair[0])
        launches += [writer().sweep(size, sweep) for size, sweep in sweeps if sweep.values]
        kernels.stages.append((stage, launches))
    return kernels


def _exports(stage: Stage) -> list[Node]:
    wanted = [*stage.leaves(stage.values), *stage.operands]
    computed = [node for node in stage.operands if node.kind in (Kind.REDUCTION, Kind.MEETING)]
    return [
        n.unshaped
        for n in wanted
        if n.per_tensor and (n not in computed or n in stage.leaves(stage.values))
    ]


def neutral(node: Node) -> Any:
    name = node.op.overloadpacket.__name__
    far = math.inf if node.dtype.is_floating_point else 2**63 - 1
    return {"sum": 0, "amax": -far, "amin": far}[name]


def empty_kernel() -> str:
    names = [*ARGUMENTS, *(f"scratch{index}" for index in range(SCRATCH))]
    signature = ", ".join(f"{name}: tl.int64" for name in names)
    return f"@triton.jit(do_not_specialize={names})\ndef kernel({signature}):\n    pass\n"


class _Writer:
    """Writes one kernel."""

    def __init__(self, program: Program, kernels: Kernels, stage: Stage) -> None:
        self.program, self.kernels, self.stage = program, kernels, stage
        self.launch = Launch()
        self.has_wide_elements = False  # Triton 3.6 can fail to vectorise these beside others
        self.is_sweep = False
        self.columns = [*COLUMNS, *program.stored]
        self.addresses: dict[str, str] = {}  # how to work each out, and its variable
        self.loads: list[str] = []
        self.body: list[str] = []
        self._variables: dict[Any, str] = {}

    # The three kinds of kernel

    def scalars(self, exports: list[Node], stores: dict[str, Node]) -> Launch:
        number = literal if self.program.any_shape else self._number
        for node in ancestry([*exports, *stores.values()], lambda n: n.kind not in _COMPUTED):
            if node.kind is Kind.POINTWISE:
                self._assign(node, expression(node, lambda x: self._variables[x.unshaped], number))
            elif node.kind is not Kind.RESHAPE:
                self._assign(node, self._scalar_source(node))
        for node in exports:
            self.body.append(
                _store(self._shared(node), self._variables[node], self._dtype_of(node))
            )
        for name, node in stores.items():
            place = f"at({self._cell(name)}, {_in_memory(node.dtype)})"
            self.body.append(_store(place, self._variables[node.unshaped], node.dtype))
        self.launch.warps = 1
        return self._finish("program", _SCALARS, body=_indent(self.body, 2))

    def sweep(self, size: int, sweep: Sweep) -> Launch:
        self.is_sweep, self.launch.warps = True, self.kernels.block // 256
        values = [self._value(node) for node in sweep.values]
        for spill, value in zip(sweep.spills, values, strict=False):
            self.launch.results[spill] = spill.node.shape, spill.dtype
            place = self._pointer(self._stacked(spill, spill.node, spill.dtype), spill.dtype)
            self.body.append(_store(place, value, spill.dtype, "mask"))
        for name, node in sweep.stores.items():
            if node.blockwise:
                place = self._part(self._cell(name))
                self.body.append(f"store_scales({place}, start, count, {self._value(node)})")
                continue
            place = self._pointer(self._cell(name), node.dtype, name)
            self.body.append(
                _store(place, self._value(node), node.dtype, self._changed(name, node))
            )
        alike: dict[Any, list[Node]] = {}
        for node in sweep.reductions:
            alike.setdefault((node.op, node.dtype), []).append(node)
        self.launch.partials = list(alike.values())
        for nodes in alike.values():
            dtype, name = DTYPES[nodes[0].dtype], nodes[0].op.overloadpacket.__name__
            partials = self._scratch(tuple(nodes))
            for index, node in enumerate(nodes):
                terms = (
                    f"tl.where(mask, {self._value(node.args[0])}, {literal(neutral(node), dtype)})"
                )
                place = f"at({partials}, {dtype}) + {index} * tl.num_programs(0) + tl.program_id(0)"
                self.body.append(f'tl.store({place}, reduced({terms}, "{name}", 0))')

        if self.kernels.is_coded:
            # The loads that are needed last go first, and the rest cannot overtake them. Threads
            # share scales, so all must have read them before any writes.
            self.loads = [*reversed(self.loads), "tl.debug_barrier()"]
        if self.program.any_shape:
            self.launch.programs = None
            tensor = "tl.load(at(owners, tl.int32) + program)"
            first_block, numel = self._cell("<first block>"), self._cell("<numel>")
        else:
            self.launch.programs = -(-size // self.kernels.block)
            blocks, numel = self._size(self.launch.programs, 32), self._size(size)
            tensor, first_block = f"program // {blocks}", f"(tensor * {blocks}).to(tl.int64)"
        whole = [name for name in self.addresses.values() if "whole" in name]
        partials_arguments = [self._scratch(tuple(nodes)) for nodes in alike.values()]
        return self._finish(
            tensor,
            _SWEEP,
            block=self.kernels.block,
            first_block=first_block,
            numel=numel,
            combined=" | ".join(whole) if whole and not self.has_wide_elements else "1",
            arguments=", ".join(
                [*self.addresses.values(), *partials_arguments, "start, count, shared, numbers"]
            ),
            body=_indent(self.loads + self.body, 1),
        )

    def _changed(self, name: str, node: Node) -> str:
        """The mask of a store. State that changes only at some steps is not written at the rest."""
        keeps = node.op is aten.where.self and node.args[2] is self.program.stored[name]
        if keeps and node.args[0].per_tensor and node not in self.stage.in_memory:
            return (
                f"within(offsets, tl.where({self._operand(node, node.args[0])}, count, 0), ALIGNED)"
            )
        return "mask"

    def lines(self, node: Node) -> Launch:
        operand, dims, _ = node.args
        _require_small(operand)
        run = math.prod(operand.shape[dims[0] : dims[-1] + 1])
        inner = max(1, math.prod(operand.shape[dims[-1] + 1 :]))
        # A tile has 2,048 elements, and is longest where memory is contiguous.
        if inner == 1 and run > 8:
            axis, terms = 1, 512 if run > 64 else 32
        else:
            axis, terms = 0, 4 if run <= 8 else 128 if node.numel <= 32 else 16
        outputs = 2048 // terms
        tiles = -(-node.numel // outputs)
        splits = max(1, min(run // (8 * terms), 1024 // max(1, tiles)))
        self.launch.programs = tiles * splits
        self.launch.results[node] = (splits, *node.shape), node.dtype
        value, dtype = self._value(operand), DTYPES[node.dtype]
        return self._finish(
            f"program // {self._size(tiles * splits, 32)}",
            _LINES,
            sizes=", ".join(
                self._size(each, 32) for each in (node.numel, run, inner, tiles, splits)
            ),
            tile=(outputs, terms) if axis else (terms, outputs),
            op=node.op.overloadpacket.__name__,
            neutral=literal(neutral(node), dtype),
            result=self._scratch(node),
            body=_indent(self.loads + self.body, 3).replace("ALIGNED", "False"),
            **dict(outputs=outputs, terms=terms, axis=axis, dtype=dtype, value=value),
        )

    def _finish(self, tensor: str, template: str, **fields: Any) -> Launch:
        slots = SCRATCH * max(1, math.ceil(len(self.launch.scratch) / SCRATCH))
        names = [*ARGUMENTS, *(f"scratch{index}" for index in range(slots))]
        self.launch.source = (_HEAD + template).format(
            names=names,
            signature=", ".join(f"{name}: tl.int64" for name in names),
            tensor=tensor,
            width=len(self.columns),
            shared=1 + len(self.kernels.shared),
            addresses=_indent([f"{name} = {text}" for text, name in self.addresses.items()], 1),
            **fields,
        )
        return self.launch

    # Values

    def _assign(self, key: Any, text: str, is_load: bool = False) -> str:
        name = self._variables[key] = f"v{len(self._variables)}"
        (self.loads if is_load else self.body).append(f"{name} = {text}")
        return name

    def _value(self, wanted: Node) -> str:
        """A variable that holds the node's elements at `offsets`."""
        for node in ancestry([wanted], self.stage.loads):
            if self.stage.loads(node) or node in self._variables or node.kind is Kind.RESHAPE:
                continue
            name_of = functools.partial(self._operand, node)
            self._assign(
                node,
                self._by_position(node)
                or expression(node, name_of, literal, self.kernels.is_coded),
            )
        return self._operand(wanted, wanted)

    def _by_position(self, node: Node) -> str | None:
        """The primitives that depend on where an element lies. New scales are a short vector."""
        if node.op is positions:
            return "start + offsets.to(tl.int64)"
        if node.op is codes.dither:
            return f"dither(start, offsets, {self._operand(node, node.args[1])}, {node.args[2]})"
        if node.op is codes.block_scales:
            return f"block_scales({self._operand(node, node.args[0])}, mask)"
        if node.op is not codes.spread:
            return None
        scales = self._operand(node, node.args[0])
        return f"spread({scales})" if self.is_sweep else f"{scales}.to(tl.float32)"

    def _operand(self, consumer: Node, operand: Node) -> str:
        node = operand.unshaped
        runs = lacking(operand, consumer)
        if (key := (node, runs) if runs else node) in self._variables:
            return self._variables[key]
        if node.per_tensor:
            text = _load(self._shared(node), self._dtype_of(node), node.dtype)
            return self._assign(key, text)
        address, dtype, name = self._address(node)
        if runs:
            _require_small(consumer)
        if node.blockwise and self.is_sweep:
            return self._assign(
                key,
                f"load_scales({self._part(address)}, start, count, {self.kernels.block})",
                is_load=True,
            )
        if node.blockwise:
            place = f"at({self._part(address)}, tl.bfloat16) + offsets // {codes.BLOCK}, mask"
        else:
            place = f"{self._pointer(address, dtype, name, runs)}, mask"
            if self.kernels.is_coded and self.is_sweep:  # or the compiler would put some loads off
                place += ", volatile=True"
        return self._assign(key, _load(place, dtype, node.dtype), is_load=True)

    def _address(self, node: Node) -> tuple[str, torch.dtype, str]:
        """Of a value in memory: this tensor's part, its dtype there, and whose layout it has."""
        held = self.stage.in_memory.get(node)
        if node.op == Source("grad") and held is None:
            return "tl.load(at(grads, tl.int64) + tensor)", self.kernels.grad_dtype, PARAM
        if isinstance(name := held or (node.kind is Kind.SOURCE and node.op.key), str):
            return self._cell(name), node.dtype, name
        narrow = node.op.narrow_dtypes if node.kind is Kind.BATCHED else None
        dtype = narrow[1] if narrow else node.dtype
        return self._stacked(held or node, node, dtype), dtype, ""

    def _scalar_source(self, node: Node) -> str:
        dtype = _in_memory(node.dtype)
        match node.op:
            case Source("stored", name):
                place = f"at({self._cell(name)}, {dtype})"
            case Source("setting", index):
                place = f"at({self._cell('<settings>')}, {dtype}) + {index}"
            case Source("numel"):
                return f"{self._cell('<whole numel>')}.to({dtype})"
            case Source(argument):
                place = f"at({argument}, {dtype})"
            case _:
                place = f"at({self._scratch(node)}, {dtype}) + tensor"
        return _load(place, node.dtype, node.dtype)

    # Places

    def _cell(self, column: str) -> str:
        return f"tl.load(row + {self.columns.index(column)})"

    def _dtype_of(self, scalar: Node) -> torch.dtype:
        return self.kernels.shared[scalar][1]

    def _shared(self, scalar: Node) -> str:
        cell, dtype = self.kernels.shared[scalar]
        return f"(shared + {cell}).to(tl.pointer_type({_in_memory(dtype)}))"

    def _scratch(self, key: Any) -> str:
        if key not in self.launch.scratch:
            self.launch.scratch.append(key)
        return f"scratch{self.launch.scratch.index(key)}"

    def _stacked(self, key: Any, node: Node, dtype: torch.dtype) -> str:
        return f"{self._scratch(key)} + tensor * {self._size(node.numel * dtype.itemsize)}"

    def _pointer(self, address: str, dtype: torch.dtype, name: str = "", runs: Any = ()) -> str:
        """To the elements at `offsets`, of a value that may be broadcast or not be contiguous."""
        self.has_wide_elements |= dtype.itemsize == 8
        if not runs and name not in self.kernels.strides:
            variable = self.addresses.setdefault(address, f"whole{len(self.addresses)}")
            return f"pointer_to({variable}, start, {_in_memory(dtype)}, ALIGNED) + offsets"
        index = "start + offsets"
        for run, inner in runs:
            index = f"without_run({index}, {self._size(run)}, {self._size(inner)})"
        if name in self.kernels.strides:
            _require_small(stored := self.program.stored[name])
            dims = enumerate(zip(stored.shape, self.kernels.strides[name], strict=True))
            sizes = [(math.prod(stored.shape[dim + 1 :]), *own) for dim, own in dims]
            terms = [f"along({index}, {', '.join(map(self._size, own))})" for own in sizes]
            index = f"({' + '.join(terms)})"
        return f"at({self._part(address)}, {_in_memory(dtype)}) + {index}"

    def _part(self, address: str) -> str:
        """A variable for an address that need not be aligned."""
        return self.addresses.setdefault(f"({address})", f"part{len(self.addresses)}")

    def _size(self, size: int, bits: int = 64) -> str:
        self.kernels.numbers.append(size)
        return f"tl.load(numbers + {len(self.kernels.numbers) - 1}).to(tl.int{bits})"

    def _number(self, value: Any, dtype: str) -> str:
        if not dtype.startswith("tl.float"):
            return literal(value, dtype)
        (bits,) = struct.unpack("q", struct.pack("d", value))
        return f"{self._size(bits)}.to(tl.float64, bitcast=True).to({dtype})"


_COMPUTED = (Kind.POINTWISE, Kind.RESHAPE)


def _require_small(node: Node) -> None:
    if node.numel >= 2**31 - 2**12:
        raise Unsupported("it has 2^31 elements or more, and the rule reads its rows or columns")


def _in_memory(dtype: torch.dtype) -> str:
    return "tl.int8" if dtype == torch.bool else DTYPES[dtype]


def _load(place: str, given: torch.dtype, wanted: torch.dtype) -> str:
    return (
        f"(tl.load({place}) != 0)"
        if given == torch.bool
        else cast(f"tl.load({place})", given, wanted)
    )


def _store(place: str, value: str, dtype: torch.dtype, mask: str = "None") -> str:
    return f"tl.store({place}, {value}.to({_in_memory(dtype)}), {mask})"


def _indent(lines: list[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines or ["pass"]), "    " * depth)
