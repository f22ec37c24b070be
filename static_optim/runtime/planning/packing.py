"""Which tensors go into packs."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from static_optim.backends.packed import program_for_a_pack
from static_optim.program.graph import Kind, Program, Unsupported
from static_optim.program.memory import is_ordinary, memory_order, turns
from static_optim.program.packs import Pack, has_other_users, is_packed, users_of_storages
from static_optim.program.slots import Slot
from static_optim.program.tracing import trace
from static_optim.rules.state import PARAM, STEP
from static_optim.runtime.planning import dispatch

# Unasked, only state is packed, and only where that spares work for each of many small tensors.
FEWEST = 16
FEWEST_SCALARS = 4
SMALL_FOR_A_COMPILER = 2**19
LARGEST_GATHERED = 2**23
GATHERED_BYTES = 112 * 2**20  # of the weights that a step copies into one pack, and so its scratch
IN_THE_CACHE = 2**18  # the elements of an eager pack on the CPU
LARGEST = 2**30  # a compiler then indexes with 32 bits


def pack_small_state(slots: list[Slot], compiles: bool) -> None:
    """Pack the state of small tensors, where there are enough that are alike."""
    if any(slot.turn for slot in slots):
        return
    chosen = [
        slot
        for slot in slots
        if is_ordinary(slot.param) and (compiles or slot.param.is_cpu)
        if slot.param.is_contiguous() and slot.is_movable
        if 0 < slot.param.numel() < (_small_for_a_compiler(slot) if compiles else dispatch.TINY)
    ]
    if not compiles and len(chosen) < FEWEST:
        return
    for program, own in _alike(chosen, LARGEST if compiles else IN_THE_CACHE):
        if program is None or len(own) * (_effort(program) if compiles else 1) < FEWEST:
            continue
        alone = [[slot] for slot in own if 2 * slot.param.nbytes > GATHERED_BYTES]
        own = [slot for slot in own if 2 * slot.param.nbytes <= GATHERED_BYTES]
        for part in alone + dispatch.parts(own, [s.param.nbytes for s in own], GATHERED_BYTES):
            _pack_state(part, program)


def _small_for_a_compiler(slot: Slot) -> float:
    program = program_for_a_pack(slot)
    if program is not None and program.any_shape and slot.task.coded:
        return LARGEST  # only in a pack can its state have a row for each block
    return 0 if program is None else min(LARGEST_GATHERED, SMALL_FOR_A_COMPILER * _effort(program))


@functools.lru_cache(maxsize=256)
def _effort(program: Program) -> float:
    """How much more it gains from a pack than AdamW does, whose tensors take a launch each.

    A pack's tensors are copied at every step, but are compiled and launched only once.
    """
    operators = sum(not node.per_tensor for node in program.of_kind(Kind.POINTWISE))
    launches = len(program.of_kind(Kind.REDUCTION, Kind.BATCHED))
    return max(1, operators / 24 + launches / 1.25) ** 2


def pack_scalars(slots: list[Slot]) -> None:
    """Make one vector of each scalar of state, for the slots that a compiler takes one by one."""
    kinds: dict[Any, list[Slot]] = {}
    for slot in sorted(slots, key=lambda slot: slot.precedence):
        is_listed = slot.pack is None or not slot.pack.has_state
        if is_listed and slot.is_movable and not slot.turn:
            with contextlib.suppress(Unsupported):
                kinds.setdefault((trace(slot), slot.settings, slot.algorithm), []).append(slot)
    for own in (own for own in kinds.values() if len(own) >= FEWEST_SCALARS):
        pack = Pack([slot.state[STEP] for slot in own], in_blocks=False)
        for name in own[0].scalars:
            pack.hold(name, [slot.state[name] for slot in own], "own")
        for row, slot in enumerate(own):
            slot.scalar_pack, slot.row = pack, row


def pack_weights_and_state(slots: list[Slot], idle: list[Tensor]) -> dict[Pack, list[Tensor]]:
    """Pack all that trains, for `packed=True`. Returns each pack's parameters."""
    chosen = [
        s for s in slots if s.param.requires_grad and s.param.numel() and is_ordinary(s.param)
    ]
    _refuse_shared_memory(chosen, slots, [p for p in idle if is_ordinary(p) and p.numel()])
    packs = {_pack_state(own, program): own for program, own in _alike(chosen, LARGEST)}
    members = {pack: [slot.param for slot in own] for pack, own in packs.items()}
    for pack, params in members.items():
        pack.hold(PARAM, params)
    return members


def _refuse_shared_memory(chosen: list[Slot], slots: list[Slot], idle: list[Tensor]) -> None:
    after_idle = turns([idle, *([slot.param] for slot in chosen)])[1:]
    overlapping = [slot for slot, turn in zip(chosen, after_idle, strict=True) if turn]
    ours = users_of_storages([*idle, *(slot.param for slot in slots)])

    def is_in_callers_buffer(param: Tensor) -> bool:
        storage = param.untyped_storage()
        is_part = storage.resizable() and storage.nbytes() > param.nbytes
        return is_part and has_other_users(param, ours)

    overlapping += [slot for slot in slots if slot.turn]
    for slot in overlapping + [slot for slot in chosen if is_in_callers_buffer(slot.param)]:
        raise ValueError(
            f"packed=True would part {slot.name} from one that shares its memory: clone it"
        )
    for slot in chosen:
        if not (slot.is_movable or all(map(is_packed, _own_state(slot)))):
            raise ValueError(f"packed=True would move the state of {slot.name}, which is shared")


def _own_state(slot: Slot) -> list[Tensor]:
    return [tensor for name, tensor in slot.state.items() if name not in slot.borrowed]


def gradient_dtype(param: Tensor) -> torch.dtype:
    return getattr(param, "grad_dtype", None) or param.dtype


def _alike(slots: list[Slot], limit: int) -> list[tuple[Program | None, list[Slot]]]:
    """Runs of slots that one pack can hold, each with the program that can run on it, if any."""
    kinds: dict[Any, list[Slot]] = {}
    for slot in slots:
        param, program = slot.param, program_for_a_pack(slot)
        order = program and not (program.any_shape or param.is_contiguous()) and memory_order(param)
        key = program, order, slot.settings, slot.algorithm, param.dtype, gradient_dtype(param)
        kinds.setdefault(key, []).append(slot)
    runs = []
    for (program, *_), own in kinds.items():
        most = limit if program is None or program.any_shape else min(limit, dispatch.STACKED)
        runs += [(program, part) for part in dispatch.parts(own, [s.size for s in own], most)]
    return runs


def _pack_state(slots: list[Slot], program: Program | None) -> Pack:
    first = slots[0]
    pack = Pack([slot.param for slot in slots], in_blocks=bool(first.task.coded))
    for slot in slots:
        slot.pack = pack
    if program is not None:
        pack.has_state = True
        for name in (name for name in first.state if name not in first.borrowed):
            tensors = [slot.state[name] for slot in slots]
            if name in first.elementwise or program.stored[name].blockwise:
                pack.hold(name, tensors, "elements" if name in first.elementwise else "scales")
            elif name in first.scalars or not program.any_shape:
                pack.hold(name, tensors, "own")
    return pack
