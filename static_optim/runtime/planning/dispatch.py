"""The one place where a backend is chosen. Those with packages of their own load on first use."""

import enum
import importlib.util
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from static_optim import torch_private
from static_optim.backends import halves
from static_optim.backends.dtensor import shards, sharing, stages
from static_optim.backends.dtensor.collectives import gather
from static_optim.backends.dtensor.layout import layout_of, local, placement_of
from static_optim.backends.lists import ListRunner, LiteralRunner
from static_optim.backends.owning import OwningRunner, can_own
from static_optim.backends.packed import PackedRunner
from static_optim.backends.plain import GatheringRunner, PlainRunner, UntracedRunner
from static_optim.backends.sliced import SlicedRunner
from static_optim.backends.unrolled import UnrolledRunner
from static_optim.options import Backend
from static_optim.program.graph import Kind, Node, Program, Unsupported
from static_optim.program.memory import is_ordinary
from static_optim.program.rematerializing import rematerialized
from static_optim.program.schedule import Periodic, Runner, Schedule
from static_optim.program.slots import Slot
from static_optim.program.tracing import DEFINITIONS, Lowerings, trace
from static_optim.rules.codes import dither
from static_optim.rules.matrices import NEWTON_SCHULZ_FORMS, balance
from static_optim.rules.primitives import across_parameters, matmul, positions
from static_optim.runtime.platforms import platform_of

# The most elements in a bucket, which bounds the scratch memory
STACKED = 2**27
LISTED = 2**20  # in eager lists, whose every temporary has the bucket's size
OWNED = 2**25  # for each rank, which then holds all their state and temporaries
TINY = 2**14  # below this, calling an operator on the CPU costs more than its work

_OWNED = "one rank gathers its state and takes its whole step"


class Mode(enum.Enum):
    EAGER = enum.auto()
    COMPILED = enum.auto()  # by Dynamo
    INTERCEPTED = enum.auto()  # by another tracer, which must see torch's operators too


class Path(NamedTuple):
    """How one parameter is updated outside a compiler, and why."""

    parameter: str
    backend: str  # "triton" or "plain"
    reason: str


class Choice(NamedTuple):
    """Slots with equal choices share a bucket."""

    runner: Callable[[list[Slot], Any], Runner]
    program: Program | None
    key: Any = None
    limit: float = math.inf


def _cuda() -> Any:
    from static_optim_backends import cuda

    return cuda


def _xla() -> Any:
    from static_optim_backends import xla

    return xla


def choose(
    slot: Slot, backend: Backend, mode: Mode, elsewhere: torch.device | None = None
) -> tuple[Choice, Path]:
    """The runner for a slot, and the reason. With `elsewhere`, as if it lay on that device."""
    device, lowerings = elsewhere or slot.param.device, DEFINITIONS
    if mode is Mode.COMPILED and backend != "plain" and _suits_tensor_cores(local(slot.param)):
        lowerings = halves.lowerings()
    try:
        _require_kernels(slot, backend, mode, device, checks_machine=elsewhere is None)
        lowerings = _cuda().primitives()
        if backend == "auto" and _owned_program(slot, lowerings, device):
            raise Unsupported(_OWNED)
        program = _program(slot, lowerings + _cuda().IN_KERNELS, device)
        strides = _cuda().check(slot, program)
    except Unsupported as obstacle:
        if backend == "triton" and mode is Mode.EAGER:
            raise ValueError(f'backend="triton" cannot update {slot.name}: {obstacle}') from None
        choice, note = _choose_operators(slot, backend, mode, device, lowerings)
        return choice, Path(slot.name, "plain", "; ".join(dict.fromkeys([str(obstacle), *note])))
    note = [_cuda().describe(program), *shards.describe(program)]
    choice = _bucket(_cuda().FusedRunner, program, slot, strides or None)
    return choice, Path(slot.name, "triton", "; ".join(note))


def _suits_tensor_cores(param: Tensor) -> bool:
    return param.is_cuda and is_ordinary(param) and param.dtype != torch.float64


def _require_kernels(
    slot: Slot, backend: Backend, mode: Mode, device: torch.device, checks_machine: bool
) -> None:
    if mode is not Mode.EAGER or backend == "plain":
        raise Unsupported('backend="plain" was asked for')
    interpreted = backend == "triton" and checks_machine and _cuda().is_interpreted()
    if device.type != ("cpu" if interpreted else "cuda"):
        raise Unsupported(f"it is on {device}")
    if not is_ordinary(part := local(slot.param)) and not part.is_meta:
        raise Unsupported(f"it is a {type(part).__name__}")
    if part.dtype == torch.float64:
        raise Unsupported("the kernels compute in float32, and it is float64")
    if checks_machine and importlib.util.find_spec("triton") is None:
        raise Unsupported("triton is not installed")
    if checks_machine and (obstacle := _cuda().obstacle(device)):
        if backend == "auto":
            torch_private.warn_once(
                f"static_optim cannot use its CUDA kernels: {obstacle}. Results are the same "
                "without them, but steps take longer."
            )
        raise Unsupported(obstacle)


def _choose_operators(
    slot: Slot, backend: Backend, mode: Mode, device: torch.device, lowerings: Lowerings
) -> tuple[Choice, list[str]]:
    is_cut = bool(layout_of(slot.param).axes)
    if whole := _owned_program(slot, lowerings, device):
        key = slot.settings, slot.algorithm, slot.param.device, placement_of(slot.param)
        limit: float = OWNED * len(layout_of(slot.param).boxes)
        return Choice(OwningRunner, whole, (*key, slot.param.shape), limit), [_OWNED]
    try:
        program = _program(slot, lowerings, device)
    except Unsupported as obstacle:
        if is_cut:
            return Choice(GatheringRunner, None), [str(obstacle), "all its state is gathered"]
        return Choice(UntracedRunner, None), [str(obstacle)]
    note = shards.describe(program)
    is_local = is_ordinary(local(slot.param)) and mode is not Mode.INTERCEPTED
    if slot.pack is not None and is_local:
        is_tiny = device.type == "cpu" and slot.pack.elements < slot.pack.count * TINY
        if mode is Mode.COMPILED or (is_tiny and backend != "plain"):
            return Choice(PackedRunner, program, slot.pack), note
    if is_local and mode is Mode.EAGER and SlicedRunner.accepts(slot, program):
        return Choice(SlicedRunner, program), note
    if is_local and mode is Mode.COMPILED:
        return _bucket(UnrolledRunner, program, slot, slot.settings), note
    if is_local and backend != "plain":
        limit = LISTED if program.any_shape else math.inf
        return _bucket(ListRunner, program, slot, slot.settings, limit), note
    if _is_lowered_once(slot, backend, mode):
        is_alone = _xla().is_spmd() and any(map(_takes_a_stack, program.of_kind(Kind.BATCHED)))
        # A stack of stacks would be laid out anew, wherever the ranks hold different matrices.
        return _bucket(
            UnrolledRunner, program, slot, slot.name if is_alone else slot.settings
        ), note
    is_spread = is_cut or slot.replicas is not None
    if program.times or program.periods or (is_spread and not program.is_elementwise):
        return _bucket(LiteralRunner, program, slot, slot.settings), note
    return Choice(PlainRunner, None if program.outputs else program), note


def _owned_program(slot: Slot, lowerings: Lowerings, device: torch.device) -> Program | None:
    """The program of whole tensors, if one rank is to run it for all that share the parameter."""
    if not (slot.divided and layout_of(slot.param).axes):
        return None
    try:
        program = trace(slot, lowerings, device)
    except Unsupported:
        return None
    if not can_own(slot, program):
        return None
    return program if slot.replicas is None else sharing.among_replicas(program, slot.replicas)


def _takes_a_stack(node: Node) -> bool:
    """Whether a batched function gets several matrices from one parameter."""
    first = node.operands[0]
    if node.op.primitive in NEWTON_SCHULZ_FORMS:
        return first.numel > node.args[3][0] * node.args[3][-1]
    return math.prod(first.shape[:-2]) > 1


def _program(slot: Slot, lowerings: Lowerings, device: torch.device) -> Program:
    is_cut = bool(layout_of(slot.param).axes)
    if is_cut:  # inside these, shards need to exchange only sums, or nothing
        lowerings = tuple(pair for pair in lowerings if pair[0] not in (balance, positions))
    program = trace(slot, lowerings, device)
    counts_in_order = not program.primitives.isdisjoint((positions, dither))
    is_permuted = counts_in_order and not local(slot.param).is_contiguous()
    if is_permuted or (is_cut and shards.needs_shapes(program, slot)):
        program = trace(slot, lowerings, device, by_shape=True)
    if slot.replicas is not None:
        program = sharing.among_replicas(program, slot.replicas)
    if slot.stages is not None:
        program = stages.with_totals_across(program, slot.stages)
    return shards.on_shards(program, slot) if is_cut else program


def _bucket(
    runner: Any, program: Program, slot: Slot, key: Any = None, limit: float = math.inf
) -> Choice:
    layout = layout_of(slot.param)
    if layout.axes and not program.is_elementwise:  # ranks must agree, whichever runner each has
        key, limit = (key, slot.settings), math.inf
    if program.of_kind(Kind.BATCHED, Kind.OTHER) or (key is not None and not program.any_shape):
        on_all = any(node.op.primitive is gather for node in program.of_kind(Kind.BATCHED))
        limit = STACKED * (1 if on_all else len(layout.boxes))
    return Choice(runner, program, (key, slot.param.device, slot.algorithm), limit)


def schedules(slots: dict[int, Slot], count: int, backend: Backend, mode: Mode) -> list[Any]:
    """What runs these slots, which are some of `count`, in order."""
    turns: dict[int, dict[int, Slot]] = {}
    for index, slot in slots.items():
        turns.setdefault(slot.turn, {})[index] = slot
    return [x for turn in sorted(turns) for x in _schedules(turns[turn], count, backend, mode)]


def _buckets(
    slots: dict[int, Slot], backend: Backend, mode: Mode
) -> list[tuple[Choice, list[int]]]:
    members: dict[Choice, list[int]] = {}
    for index, slot in slots.items():
        variable = platform_of(slot.param.device).narrowing_variable()
        if variable and not _is_lowered_once(slot, backend, mode):
            raise ValueError(
                f"Under {variable}, {slot.name} needs a rule that can be traced, and a step "
                "outside torch.compile. Unset it, and cast the model to torch.bfloat16 instead"
            )
        choice = choose(slot, backend, mode)[0]
        if slot.turn and choice.program and across_parameters in choice.program.primitives:
            raise ValueError(f"{slot.name} shares memory with another, and so cannot join a total")
        members.setdefault(choice, []).append(index)
    buckets = [
        (choice, part)
        for choice, indices in members.items()
        for part in parts(indices, [slots[index].size for index in indices], choice.limit)
    ]
    # The largest go first, so that a GPU is busy while the host launches the rest.
    return sorted(buckets, key=lambda bucket: -max(slots[index].size for index in bucket[1]))


def _schedules(slots: dict[int, Slot], count: int, backend: Backend, mode: Mode) -> list[Any]:
    buckets = _buckets(slots, backend, mode)

    def runners_for(specialize: Any, slots: dict[int, Slot]) -> tuple[list[Runner], list[Any]]:
        runners, shares, fused = [], [], []
        for choice, members in buckets:
            program = choice.program and specialize(choice.program)
            if program and mode is Mode.COMPILED:
                program = rematerialized(program)
            indices = [index for index in members if index in slots]
            if choice.runner is UnrolledRunner:
                indices.sort(key=lambda index: slots[index].precedence)
            if indices and (program is None or program.nodes):
                runners.append(choice.runner([slots[index] for index in indices], program))
                shares.append(None if indices == list(range(count)) else indices)
                if choice.runner not in _OPERATOR_RUNNERS:
                    fused.append((runners[-1], choice.program))
        for runner, program in fused:  # only now, so that all their kernels compile side by side
            _cuda().await_kernels(runner, program)
        return runners, shares

    def build(specialize: Callable[[Program], Program]) -> list[Any]:
        nonlocal buckets
        if mode is not Mode.COMPILED and any(s.param.device.type == "xla" for s in slots.values()):
            records = all(_is_lowered_once(slot, backend, mode) for slot in slots.values())
            return [
                _xla().Called(slots, lambda own: Schedule(*runners_for(specialize, own)), records)
            ]
        while any(choice.runner not in _OPERATOR_RUNNERS for choice, _ in buckets):
            try:
                return _cuda().combine(*runners_for(specialize, slots), bool(periods))
            except Unsupported as obstacle:  # the backend now refuses that program
                torch_private.warn_once(f"{obstacle}. Results are the same, but steps take longer.")
                buckets = _buckets(slots, backend, mode)
        return [Schedule(*runners_for(specialize, slots))]

    periods = sorted({period for c, _ in buckets if c.program for period in c.program.periods})
    return [Periodic(periods, build)] if periods else build(lambda program: program)


def _is_lowered_once(slot: Slot, backend: Backend, mode: Mode) -> bool:
    """Whether XLA gets the update as one call, which takes a function of its tensors alone."""
    param = slot.param
    if param.device.type != "xla" or type(param) not in (Tensor, torch.nn.Parameter) or slot.turn:
        return False
    try:
        trace(slot)
    except Unsupported:
        return False
    is_narrowed = platform_of(param.device).narrowing_variable() is not None
    return mode is Mode.EAGER and (backend != "plain" or is_narrowed)


_OPERATOR_RUNNERS = (
    GatheringRunner,
    ListRunner,
    LiteralRunner,
    OwningRunner,
    PackedRunner,
    PlainRunner,
    SlicedRunner,
    UnrolledRunner,
    UntracedRunner,
)


def parts(members: list[Any], sizes: list[int], limit: float) -> list[list[Any]]:
    """Runs of about equal size, each within the limit unless one tensor is not."""
    target = sum(sizes) / max(1, math.ceil(sum(sizes) / limit))
    runs: list[list[Any]] = []
    held = math.inf
    for member, size in zip(members, sizes, strict=True):
        if not runs or (limit < math.inf and (held >= target or held + size > limit)):
            runs.append([])
            held = 0
        runs[-1].append(member)
        held += size
    return runs


def product_on(device: torch.device, backend: Backend) -> Callable[..., Tensor]:
    """What the primitive `matmul` becomes in eager code outside a rule."""
    fast = device.type == "cuda" and backend != "plain" and not _cuda().obstacle(device)
    return _cuda().product if fast else matmul


def watch(state: list[Tensor]) -> Any:
    """The CUDA backend's fast test that no tensor has moved."""
    from static_optim_backends.cuda import snapshot

    return snapshot.Watch(state)
