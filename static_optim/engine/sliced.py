"""Large tensors on the CPU, a slice at a time, through a few buffers that stay in the cache."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from static_optim.engine.memory import is_dense, same_order
from static_optim.engine.plain import PlainRunner
from static_optim.engine.program import Input, Program, count_sums, dtype_of, kwargs_on, trace
from static_optim.engine.slots import Control, Slot
from static_optim.engine.update import commit, stored, write
from static_optim.rules.algorithm import Rule
from static_optim.rules.precision import compute_dtype
from static_optim.rules.state import PARAM

SLICE = 2**17

# These write into a buffer. Any other operator allocates its result.
_WITH_OUT = ("abs", "add", "div", "maximum", "minimum", "mul", "neg", "sign", "sqrt", "sub")


class _Instruction(NamedTuple):
    node: fx.Node
    function: Callable[..., Tensor]
    place: int | str | None = None  # of the result: a buffer, a stored tensor, or new memory


class SlicedRunner(PlainRunner):
    """Runs the traced rule: its scalars once for each tensor, and the rest for each slice."""

    def __init__(self, slots: list[Slot], rule: Rule | None) -> None:
        super().__init__(slots, rule)
        self._programs = {s: trace(s, rule or s.rule, counts=rule is None) for s in slots}

    @staticmethod
    def accepts(slot: Slot, rule: Rule | None) -> bool:
        large = slot.param.is_cpu and slot.param.numel() > SLICE and is_dense(slot.param)
        return large and count_sums(slot, rule) == 0

    def update(self, slot: Slot, grad: Tensor, hp: dict, control: Control) -> None:
        program = self._programs[slot]
        dtype = compute_dtype(slot.param.dtype)
        if not same_order(grad, slot.param):
            grad = torch.empty_like(slot.param, dtype=grad.dtype).copy_(grad)
        values = _scalars(program, slot, control.multiplier)
        whole, grad_node = stored(slot), _input(program, "grad")
        slices = {name: _slices(whole[name]) for name in (PARAM, *slot.elementwise)}
        nodes = {name: _input(program, "elements", name) for name in slices}
        in_place = control.skip is None and grad.data_ptr() != slot.param.data_ptr()
        instructions, buffers = _plan(program, dtype, control.multiplier is not None, in_place)
        scratch = torch.empty((buffers, SLICE), dtype=dtype, device=grad.device)

        for index, grad_slice in enumerate(_slices(grad)):
            places: dict[int | str, Tensor] = {name: own[index] for name, own in slices.items()}
            values |= {node: places[name] for name, node in nodes.items()}
            values[grad_node] = grad_slice.to(dtype)
            places.update(enumerate(scratch[:, : len(grad_slice)].unbind()))
            for node, function, place in instructions:
                if place is None:
                    values[node] = _call(function, node, values)
                else:
                    operands = [values.get(arg, arg) for arg in node.args]  # type: ignore[arg-type]
                    values[node] = function(*operands, out=places[place])
            for name, node in program.outputs.items():
                if name in slices and values[node] is not places[name]:
                    write(places[name], values[node], control)
        scalars = {name: values[n] for name, n in program.outputs.items() if name not in slices}
        commit(slot, scalars, control)


def _scalars(program: Program, slot: Slot, multiplier: Tensor | None) -> dict[fx.Node, Any]:
    """The value of each node that is the same for all elements."""
    values: dict[fx.Node, Any] = {}
    for node in program.nodes:
        match program.inputs.get(node):
            case Input("scalar", name):
                values[node] = slot.state[name].reshape(())
            case Input("hyperparameter", index):
                values[node] = slot.mirror.number(index)
            case Input("multiplier"):
                values[node] = multiplier
            case None if node not in program.varying:
                values[node] = _call(node.target, node, values)
    return values


@functools.lru_cache(maxsize=256)
def _plan(
    program: Program, dtype: torch.dtype, multiplied: bool, in_place: bool
) -> tuple[list[_Instruction], int]:
    """The work on a slice and its number of buffers. Memory is free after its last reader."""
    holders: list[fx.Node] = []  # of each buffer
    done: set[fx.Node] = set()

    def place_for(node: fx.Node) -> int | str:
        for name, output in program.outputs.items():
            if (
                in_place
                and output is node
                and done.issuperset(_input(program, "elements", name).users)
            ):
                return name
        for index, held in enumerate(holders):
            if done.issuperset(held.users):
                holders[index] = node
                return index
        holders.append(node)
        return len(holders) - 1

    instructions = []
    for node in program.nodes:
        if node in program.inputs or node not in program.varying:
            continue
        op: Any = node.target
        name = op.overloadpacket.__name__
        if not op.is_view:  # a view goes on reading its operand
            done.add(node)
        if not multiplied and program.applies_multiplier(node):
            instructions.append(_Instruction(node, lambda grad, _: grad))
        elif name in _WITH_OUT and dtype_of(node) == dtype and not node.kwargs:
            instructions.append(_Instruction(node, getattr(torch, name), place_for(node)))
        else:
            instructions.append(_Instruction(node, op))
    return instructions, len(holders)


def _input(program: Program, kind: str, key: str | None = None) -> fx.Node:
    return next(node for node, source in program.inputs.items() if source == (kind, key))


def _call(function: Any, node: fx.Node, values: dict[fx.Node, Any]) -> Tensor:
    operands = node.args, kwargs_on(torch.device("cpu"), node)
    args, kwargs = fx.map_arg(operands, values.__getitem__)
    return function(*args, **kwargs)


def _slices(dense: Tensor) -> tuple[Tensor, ...]:
    return dense.detach().as_strided((dense.numel(),), (1,)).split(SLICE)
