"""Triton kernels from a traced rule.

A step alternates between two kinds of kernel, each launched once for all tensors. A scalar kernel
has a program for each tensor: it works out bias corrections and the like, in float64, and leaves
them in a table. An element kernel has a program for each block of elements.
"""

import functools
import hashlib
import linecache
import textwrap
from dataclasses import dataclass

import torch
from torch import fx

from static_optim.engine.program import Input, Program, dtype_of
from static_optim.engine.slots import Unsupported
from static_optim.rules.state import PARAM
from static_optim_backends.cuda import device_functions
from static_optim_backends.cuda.launch import Kernel, on_device
from static_optim_backends.cuda.operators import DTYPES, expression
from static_optim_backends.cuda.phases import Phase, ancestry, split
from static_optim_backends.cuda.table import BLOCK, COLUMNS

# One signature for all, since Triton builds a launcher in C for each that it meets.
_SIGNATURE = "(table, weights, grads, owners, scalars, partials, totals, multiplier, skip)"

_SCALAR_KERNEL = """
@triton.jit
def {name}{signature}:
    tensor = tl.program_id(0)
    row = table + tensor * {width}
    shared = scalars + tensor * {shared}
    active = (tl.load(grads + tensor) != 0) & (tl.load(skip) == 0)
    tl.store(shared, active.to(tl.float32))
    if active:
{body}
"""

_ELEMENT_KERNEL = """
@triton.jit
def {name}_block({arguments}, ALIGNED: tl.constexpr):
    offsets = tl.arange(0, {block})
    mask = within(offsets, count, ALIGNED)
{body}

@triton.jit
def {name}{signature}:
    block = tl.program_id(0)
    tensor = tl.load(owners + block)
    row = table + tensor * {width}
    shared = scalars + tensor * {shared}
    start = (block - tl.load(row + {first_block})) * {block}
    count = tl.minimum(tl.load(row + {numel}) - start, {block}).to(tl.int32)
{addresses}
    if tl.load(shared) != 0:
        if (({combined}) % 16 == 0) & (count % 8 == 0):
            {name}_block({arguments}, True)
        else:
            {name}_block({arguments}, False)
"""


@dataclass
class Stage:
    scalar_kernel: Kernel
    element_kernel: Kernel | None
    sums: range  # the rows of `partials` that the element kernel fills


@dataclass
class Kernels:
    stages: list[Stage]
    scalars: int  # per tensor, in the table that the two kinds of kernel share
    sums: int
    source: str


@functools.lru_cache(maxsize=256)
def generate(program: Program, grad_dtype: torch.dtype) -> Kernels:
    if any(dtype_of(node) == torch.float64 for node in program.varying):
        raise Unsupported("the rule computes on elements in float64")
    writer = _Writer(program, grad_dtype)
    source = writer.source()
    compiled = _execute(source)
    stages, first = [], 0
    for stage in range(writer.last_stage + 1):
        count = len(writer.phases[stage].sums) if stage < len(writer.phases) else 0
        elements = compiled.get(f"elements_{stage}")
        stages.append(
            Stage(
                Kernel(compiled[f"scalars_{stage}"]),
                Kernel(elements) if elements else None,
                range(first, first + count),
            )
        )
        first += count
    return Kernels(stages, 1 + len(writer.shared), len(writer.sums), source)


def launch_nothing(device: torch.device) -> None:
    """Compile and launch an empty kernel. Its launcher is the one that the others need anyway."""
    kernel = _execute(f"@triton.jit\ndef nothing{_SIGNATURE}:\n    pass\n")["nothing"]
    with on_device(device):
        Kernel(kernel)(1, *[torch.empty(4, device=device)] * (_SIGNATURE.count(",") + 1))


@functools.lru_cache(maxsize=256)
def _execute(source: str) -> dict:
    # Triton reads a kernel's source back through `inspect`.
    filename = f"<static_optim kernel {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = dict(vars(device_functions))
    exec(compile(source, filename, "exec"), namespace)
    return namespace


class _Writer:
    def __init__(self, program: Program, grad_dtype: torch.dtype) -> None:
        self.program, self.grad_dtype = program, grad_dtype
        self.phases = split(program)
        self.last_stage = max(program.stage.values())
        self.sums = [node for phase in self.phases for node in phase.sums]
        # The scalars that elements depend on. Entry 0 says whether the tensor is updated at all.
        self.shared = list(dict.fromkeys(node for p in self.phases for node in self._scalars_of(p)))
        stored = ("elements", "scalar", "other")
        self.dtypes = {s.key: dtype_of(n) for n, s in program.inputs.items() if s.kind in stored}
        self.columns = [*COLUMNS, *(name for name in self.dtypes if name != PARAM)]

    def source(self) -> str:
        for index, node in enumerate(self.program.nodes):
            node.name = f"v{index}"  # the graph's own names would hide our functions
        kernels = [self._scalar_kernel(stage) for stage in range(self.last_stage + 1)]
        kernels += [self._element_kernel(stage, phase) for stage, phase in enumerate(self.phases)]
        return "".join(kernels)

    def _scalars_of(self, phase: Phase) -> list[fx.Node]:
        return [node for node in phase.body if node not in self.program.varying]

    def _fill(self, template: str, **fields: object) -> str:
        return template.format(
            signature=_SIGNATURE, width=len(self.columns), shared=1 + len(self.shared), **fields
        )

    def _cell(self, column: str) -> str:
        return f"tl.load(row + {self.columns.index(column)})"

    def _scalar_kernel(self, stage: int) -> str:
        exports = self._scalars_of(self.phases[stage]) if stage < len(self.phases) else []
        # Scalar state is written last, so that every stage may start again from the old values.
        outputs = self.program.outputs.items() if stage == self.last_stage else ()
        stores = {n: v for n, v in outputs if Input("scalar", n) in self.program.inputs.values()}
        lines = [
            f"{node.name} = {self._scalar_value(node)}"
            for node in ancestry(self.program, [*exports, *stores.values()], self.sums)
        ]
        for node in exports:
            lines.append(
                f"tl.store(shared + {1 + self.shared.index(node)}, {node.name}.to(tl.float32))"
            )
        lines += [f"tl.store({self._scalar_state(name)}, {v.name})" for name, v in stores.items()]
        return self._fill(_SCALAR_KERNEL, name=f"scalars_{stage}", body=_indent(lines, 2))

    def _scalar_state(self, name: str) -> str:
        return f"{self._cell(name)}.to(tl.pointer_type({DTYPES[self.dtypes[name]]}))"

    def _scalar_value(self, node: fx.Node) -> str:
        dtype = DTYPES.get(dtype_of(node))
        if node in self.sums:
            place = f"totals + {self.sums.index(node)} * tl.num_programs(0) + tensor"
            return f"tl.load({place}).to({dtype})"
        match self.program.inputs.get(node):
            case Input("scalar", name):
                return f"tl.load({self._scalar_state(name)})"
            case Input("hyperparameter", index):
                return f"tl.load({self._cell('<hp>')}.to(tl.pointer_type({dtype})) + {index})"
            case Input("multiplier"):
                return "tl.load(multiplier)"
            case Input("numel"):
                return f"{self._cell('<global numel>')}.to({dtype})"
        return expression(node, self.program)

    def _element_kernel(self, stage: int, phase: Phase) -> str:
        addresses: dict[str, str] = {}  # variable: how to load it

        def pointer(name: str | None) -> str:
            """To the block of a stored tensor, or of the gradient."""
            if name is None:
                variable, load, dtype = "grad", "tl.load(grads + tensor)", self.grad_dtype
            elif name == PARAM:
                variable, load, dtype = "param", "tl.load(weights + tensor)", self.dtypes[name]
            else:
                variable, load = f"state{self.columns.index(name)}", self._cell(name)
                dtype = self.dtypes[name]
            addresses[variable] = load
            return f"pointer_to({variable}, start, {DTYPES[dtype]}, ALIGNED) + offsets"

        loads, lines = [], []
        for node in phase.body:
            dtype = DTYPES.get(dtype_of(node))
            if node not in self.program.varying:
                value = f"tl.load(shared + {1 + self.shared.index(node)})"
                value = f"{value} != 0" if dtype == "tl.int1" else f"{value}.to({dtype})"
                lines.append(f"{node.name} = {value}")
            elif node in phase.reloads or node in self.program.inputs:
                name = phase.reloads.get(node) or self.program.inputs[node].key
                loads.append(f"{node.name} = tl.load({pointer(name)}, mask).to({dtype})")
            else:
                lines.append(f"{node.name} = {expression(node, self.program)}")
        lines += [f"tl.store({pointer(n)}, {v.name}, mask)" for n, v in phase.stores.items()]
        for node in phase.sums:
            place = f"partials + {self.sums.index(node)} * tl.num_programs(0) + tl.program_id(0)"
            terms = f"tl.where(mask, {node.all_input_nodes[0].name}.to(tl.float32), 0.0)"
            lines.append(f"tl.store({place}, tl.sum({terms}))")

        return self._fill(
            _ELEMENT_KERNEL,
            name=f"elements_{stage}",
            block=BLOCK,
            numel=COLUMNS.index("<numel>"),
            first_block=COLUMNS.index("<first block>"),
            addresses=_indent([f"{name} = {load}" for name, load in addresses.items()], 1),
            combined=" | ".join(addresses) or "start",
            arguments=", ".join([*addresses, "start", "count", "shared", "partials"]),
            body=_indent(loads + lines, 1),
        )


def _indent(lines: list[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines or ["pass"]), "    " * depth)
