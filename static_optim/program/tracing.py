"""From a slot to its program, which is traced once for all slots that are alike."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from static_optim.program.graph import Batched, Kind, Program, Shape, Source, Unsupported
from static_optim.program.settings import DeviceSettings, arrange
from static_optim.program.slots import Slot, Task
from static_optim.program.tracer import POINTWISE, Tracer
from static_optim.program.update import advance
from static_optim.rules import codes
from static_optim.rules.eigenbasis import exact_eigenbasis, track_eigenvectors
from static_optim.rules.matrices import NEWTON_SCHULZ_FORMS
from static_optim.rules.precision import compute_dtype
from static_optim.rules.primitives import matmul
from static_optim.rules.state import PARAM, SCALES

Lowerings = tuple[tuple[Any, Any], ...]
"""Primitives with what a backend makes of each. The tracer looks inside any other.

That is a `Batched`, `POINTWISE`, or a function to trace in the primitive's place.
"""

DEFINITIONS: Lowerings = tuple(
    (each, Batched(each, each, is_costly=each is not matmul))
    for each in (matmul, *NEWTON_SCHULZ_FORMS, track_eigenvectors, exact_eigenbasis)
) + tuple((each, POINTWISE) for each in codes.PRIMITIVES)
"""The plain definitions, given the matrices of a whole bucket at once."""

_OF_SCALES = (-1,)  # in place of a shape that follows from the parameter's

_alike: "weakref.WeakValueDictionary[str, Program]" = weakref.WeakValueDictionary()
_one_at_a_time = threading.Lock()  # entering a dispatch mode writes to globals of torch


@dataclass(frozen=True)
class _Signature:
    """All that a trace depends on, but for the parameter's shape."""

    task: Task
    stored: tuple[tuple[str, torch.dtype, Shape | None], ...]  # None for the parameter's shape
    device: torch.device
    lowerings: Lowerings
    flags: Hashable
    settings: DeviceSettings = field(compare=False)


class _Outcome(NamedTuple):
    program: Program | str  # or why there is none
    any_shape: bool


def trace(
    slot: Slot,
    lowerings: Lowerings = DEFINITIONS,
    device: torch.device | None = None,
    by_shape: bool = False,
) -> Program:
    """The slot's program on `device`, or `Unsupported`. `by_shape` asks for true shapes in it."""
    shapes: dict[str, Shape | None] = dict.fromkeys((PARAM, *slot.elementwise))
    shapes |= dict.fromkeys(slot.scalars, ())
    shapes |= {name + SCALES: _OF_SCALES for name, _ in slot.task.coded}
    stored = tuple(
        (name, tensor.dtype, shapes[name] if name in shapes else tuple(tensor.shape))
        for name, tensor in {PARAM: slot.param, **slot.state}.items()
    )
    settings, shape = slot.settings, tuple(slot.param.shape)
    flags = settings.key(), torch.get_default_dtype()
    signature = _Signature(
        slot.task, stored, device or slot.param.device, lowerings, flags, settings
    )
    outcomes = _outcomes_for(signature)

    # Beside a 0-d tensor, a float64 setting would make all the arithmetic float64.
    rank = len(shape) or 1
    if not by_shape and rank not in outcomes:
        outcomes[rank] = _in_isolation(lambda: _attempt(signature, shape or (1,), True))
        if shape and not outcomes[rank].any_shape:
            outcomes[shape] = outcomes[rank]
    key = shape if by_shape or not outcomes[rank].any_shape else rank
    if key not in outcomes:
        outcomes[key] = _in_isolation(lambda: _attempt(signature, shape, False))
    if isinstance(program := outcomes[key].program, str):
        raise Unsupported(program)
    return program


@functools.lru_cache(maxsize=1024)
def _outcomes_for(signature: _Signature) -> dict[Any, _Outcome]:
    return {}


def _in_isolation(work: Callable[[], _Outcome]) -> _Outcome:
    """A new thread has none of the caller's modes, autocast or compiler hooks."""
    outcomes: list[_Outcome] = []
    with _one_at_a_time:
        thread = threading.Thread(target=lambda: outcomes.append(work()))
        thread.start()
        thread.join()
    return outcomes[0]


def _attempt(signature: _Signature, shape: Shape, may_generalise: bool) -> _Outcome:
    tracer = Tracer(signature.device, dict(signature.lowerings))
    try:
        program = _record(tracer, signature, shape, may_generalise)
    except Unsupported as obstacle:
        return _Outcome(str(obstacle), False)
    except Exception as error:  # the plain path runs the rule, and reports a real fault as it is
        unseen = tracer.unseen and f"the rule reads {tracer.unseen}, which tracing cannot see"
        return _Outcome(unseen or f"the rule cannot be traced: {error!r}", False)
    if program.any_shape:  # so that parameters of all ranks, and groups, share a bucket
        layout = [(name, dtype, own is None) for name, dtype, own in signature.stored]
        program = _alike.setdefault(f"{signature.device}{layout}{program.text}", program)
    return _Outcome(program, program.any_shape)


def _record(tracer: Tracer, signature: _Signature, shape: Shape, may_generalise: bool) -> Program:
    shapes: dict[Any, Shape] = {None: shape, _OF_SCALES: codes.scales_shape(shape)}
    tensors = {
        name: tracer.source(Source("stored", name), shapes.get(own, own or ()), dtype, own == ())
        for name, dtype, own in signature.stored
    }
    settings, wide = signature.settings, compute_dtype(tensors[PARAM].dtype)
    grad = tracer.source(Source("grad"), shape, wide, False)
    multiplier = tracer.source(Source("multiplier"), (), wide, True)
    steps_taken = tracer.source(Source("steps_taken"), (), torch.int32, True)
    tracer.numel = shape, tracer.source(Source("numel"), (), wide, True)
    cells = [
        tracer.source(Source("setting", index), (), settings.dtype, True)
        for index in range(len(settings.numbers))
    ]
    stored = {name: tracer.node(tensor) for name, tensor in tensors.items()}
    for name, _, own in signature.stored:
        stored[name].blockwise = own == _OF_SCALES
    with tracer.recording():
        hp = arrange(cells, settings.positions, settings.constants, steps_taken)
        hp["global_step"] = tracer.global_step = steps_taken + 1
        outputs = {}
        for name, value in advance(signature.task, tensors, grad, hp, multiplier).items():
            node, target = tracer.node(value), stored[name]
            if target.per_tensor and not node.per_tensor:
                value = value.reshape(()).sum().to(target.dtype)
            elif not node.per_tensor and node.shape != target.shape:
                value = value.expand(target.shape)
            outputs[name] = tracer.node(value)
    if tracer.unseen:
        raise Unsupported(f"the rule reads {tracer.unseen}, which tracing cannot see")

    program = Program(outputs, tracer.meetings, stored, False, frozenset(tracer.primitives))
    own_shapes = {stored[name] for name, _, own in signature.stored if own and own != _OF_SCALES}
    program.any_shape = (
        may_generalise
        and not (tracer.asked_shape or program.of_kind(Kind.BATCHED, Kind.OTHER))
        and all(not node.per_tensor or node.shape == () for node in program.nodes)
        and all(node.per_tensor for node in program.of_kind(Kind.REDUCTION, Kind.MEETING))
        and not any(node.args[0].shape for node in program.of_kind(Kind.RESHAPE))
        and own_shapes.isdisjoint([*program.nodes, *(stored[name] for name in program.outputs)])
    )
    return program
