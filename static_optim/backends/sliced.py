"""Large tensors on the CPU, a slice at a time, through a few buffers that stay in the cache."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from static_optim.backends.plain import active, part_of
from static_optim.program.fusing import FACTORS, fused
from static_optim.program.graph import Kind, Node, Program, Source
from static_optim.program.memory import is_dense, same_order
from static_optim.program.schedule import Progress, Runner
from static_optim.program.slots import Control, Gradients, Slot
from static_optim.program.update import write
from static_optim.rules.codes import dither
from static_optim.rules.precision import compute_dtype
from static_optim.rules.state import PARAM

SLICE = 2**18

# These write into a buffer. Any other operator allocates its result.
_WITH_OUT = ("abs", "add", "div", "maximum", "minimum", "mul", "neg", "sign", "sqrt", "sub")


class _Instruction(NamedTuple):
    node: Node
    function: Callable[..., Tensor]
    place: int | str | None = None  # of the result: a buffer, a stored tensor, or new memory


class SlicedRunner(Runner):
    """Works out the program's scalars once, and the rest for each slice."""

    program: Program

    @staticmethod
    def accepts(slot: Slot, program: Program) -> bool:
        part = part_of(slot, PARAM)
        is_pointwise = program.is_elementwise and dither not in program.primitives
        return is_pointwise and part.is_cpu and part.numel() > SLICE // 16 and is_dense(part)

    def begin(self, gradients: Gradients, control: Control) -> Progress | None:
        return active(self.slots, gradients, control)

    def resume(self, segment: int, progress: Progress, answers: Any) -> tuple[Progress, Any]:
        slots, (grads, control, _) = progress
        dtype = compute_dtype(slots[0].param.dtype)
        program, known = fused(self.program, dtype), {}
        multiplied = control.multiplier is not None
        buffers = max(_plan(program, dtype, multiplied, x)[1] for x in (False, True))
        scratch = torch.empty((buffers, SLICE), dtype=dtype, device="cpu")
        for slot, grad in zip(slots, grads, strict=True):
            in_place = control.skip is None and grad.data_ptr() != part_of(slot, PARAM).data_ptr()
            # Most tensors have taken as many steps as the last, and so have the same scalars.
            key = slot.settings, in_place, *(slot.state[name].item() for name in slot.scalars)
            if key not in known:
                scalars = _scalars(program, slot, control)
                instructions = _plan(program, dtype, multiplied, in_place)[0]
                known[key] = scalars, [(*each, *_numbers(each, scalars)) for each in instructions]
            _update(program, slot, grad, control, scratch, *known[key])
        return progress, []


def _update(
    program: Program,
    slot: Slot,
    grad: Tensor,
    control: Control,
    scratch: Tensor,
    scalars: dict[Node, Any],
    calls: list[Any],
) -> None:
    if not same_order(grad, param := part_of(slot, PARAM)):
        grad = torch.empty_like(param, dtype=grad.dtype).copy_(grad)
    values = dict(scalars)
    slices = {name: _slices(part_of(slot, name)) for name in (PARAM, *slot.elementwise)}
    grad_nodes = [node for node in program.of_kind(Kind.SOURCE) if node.op.kind == "grad"]
    places: dict[int | str, Tensor] = dict(enumerate(scratch.unbind()))
    for index, grad_slice in enumerate(_slices(grad)):
        if (size := grad_slice.shape[0]) < SLICE:
            places = dict(enumerate(scratch[:, :size].unbind()))
        for name, own in slices.items():
            places[name] = values[program.stored[name]] = own[index]
        values |= dict.fromkeys(grad_nodes, grad_slice.to(scratch.dtype))
        for node, function, place, args, kwargs in calls:
            if place is None:
                values[node] = _call(function, node, values)
            else:
                operands = [values[arg] if type(arg) is Node else arg for arg in args]
                values[node] = function(*operands, **kwargs, out=places[place])
        for name, node in program.outputs.items():
            if name in slices and values[node] is not places[name]:
                write(places[name], values[node], control)
    for name in program.outputs.keys() - slices.keys():
        write(part_of(slot, name), values[program.outputs[name]], control)


def _numbers(instruction: _Instruction, scalars: dict[Node, Any]) -> tuple[Any, dict[str, Any]]:
    """Its arguments, with scalars in the dtype that each call would otherwise convert them to."""
    node = instruction.node
    if instruction.place is None:
        return (), {}
    args, kwargs = node.arguments(lambda x: scalars[x].to(node.dtype) if x.per_tensor else x)
    return args, {key: number.item() for key, number in kwargs.items()}


def _scalars(program: Program, slot: Slot, control: Control) -> dict[Node, Any]:
    """The value of each node that is the same for all elements."""
    values: dict[Node, Any] = {}
    for node in (node for node in program.nodes if node.per_tensor):
        match node.op:
            case Source("stored", name):
                values[node] = slot.state[name].reshape(()).clone()  # others will read it
            case Source("setting", index):
                values[node] = slot.settings.number(index)
            case Source("multiplier"):
                values[node] = None if control.multiplier is None else control.multiplier.cpu()
            case Source("steps_taken"):
                values[node] = control.clock.count.cpu().reshape(())
            case _:
                values[node] = _call(node.op, node, values)
    return values


@functools.lru_cache(maxsize=256)
def _plan(
    program: Program, dtype: torch.dtype, multiplied: bool, in_place: bool
) -> tuple[list[_Instruction], int]:
    """The work on a slice and its number of buffers. Memory is free after its last reader."""
    last_reader = {each: node for node in program.nodes for each in node.operands}
    holders: list[Node] = []  # of each buffer

    def is_free(held: Node, now: Node) -> bool:
        return held not in last_reader or last_reader[held].serial <= now.serial

    def place_for(node: Node) -> int | str:
        for name, output in program.outputs.items():
            if in_place and output is node and is_free(program.stored[name], node):
                return name
        for index, held in enumerate(holders):
            if is_free(held, node) and held not in program.outputs.values():
                holders[index] = node
                return index
        holders.append(node)
        return len(holders) - 1

    instructions = []
    for node in (node for node in program.of_kind(Kind.POINTWISE) if not node.per_tensor):
        if node.op in FACTORS:
            instructions.append(_Instruction(node, node.op, place_for(node)))
            continue
        name = node.op.overloadpacket.__name__
        if not multiplied and Source("multiplier") in [each.op for each in node.operands]:
            instructions.append(_Instruction(node, lambda grad, _: grad))
        elif name in _WITH_OUT and node.dtype == dtype and not node.kwargs:
            instructions.append(_Instruction(node, getattr(torch, name), place_for(node)))
        else:
            instructions.append(_Instruction(node, node.op))
    return instructions, len(holders)


def _call(function: Any, node: Node, values: dict[Node, Any]) -> Tensor:
    args, kwargs = node.arguments(values.__getitem__)
    return function(*args, **(kwargs | {"device": "cpu"} if "device" in kwargs else kwargs))


def _slices(dense: Tensor) -> tuple[Tensor, ...]:
    return torch.split(dense.as_strided((dense.numel(),), (1,)), SLICE)
