"""Which tensors go into packs."""

from typing import Any

import torch
from torch import Tensor

from static_optim import torch_private
from static_optim.backends.dtensor.layout import is_dtensor
from static_optim.backends.packed import program_for_a_pack
from static_optim.program.graph import Program
from static_optim.program.memory import is_ordinary, memory_order
from static_optim.program.packs import Pack
from static_optim.program.slots import Slot
from static_optim.rules.state import PARAM
from static_optim.runtime import dispatch

# Unasked, only state is packed, and only where that spares work for each of many small tensors.
FEWEST = 16
SMALL_FOR_A_COMPILER = 2**19
IN_THE_CACHE = 2**18  # the elements of an eager pack on the CPU
LARGEST = 2**30  # a compiler then indexes with 32 bits


def check_packable(param: Tensor, sharder: str | None) -> None:
    if is_dtensor(param) or sharder:
        raise ValueError(f"packed=True must own its memory, and so must {sharder or 'a DTensor'}")
    if not (is_ordinary(param) or param.is_meta):
        raise ValueError(
            "packed=True needs an ordinary tensor on a CPU or a GPU, "
            f"not a {type(param).__name__} on {param.device}"
        )


def pack_small_state(slots: list[Slot], compiles: bool) -> None:
    if len(slots) < FEWEST or any(slot.turn for slot in slots):
        return
    small = SMALL_FOR_A_COMPILER if compiles else dispatch.TINY
    chosen = [
        slot
        for slot in slots
        if is_ordinary(slot.param) and (compiles or slot.param.is_cpu)
        if 0 < slot.param.numel() < small and slot.param.is_contiguous()
        if not any(map(torch_private.is_view, slot.state.values()))  # of another's buffer
    ]
    for program, own in _alike(chosen, dispatch.STACKED if compiles else IN_THE_CACHE):
        if program is not None and len(own) >= FEWEST:
            _pack_state(own, program)


def pack_weights_and_state(slots: list[Slot]) -> dict[Pack, list[Tensor]]:
    if shared := [slot.name for slot in slots if slot.turn]:
        raise ValueError(f"packed=True would part {shared[0]} from one that shares its memory")
    chosen = [
        s for s in slots if s.param.requires_grad and s.param.numel() and is_ordinary(s.param)
    ]
    packs = {_pack_state(own, program): own for program, own in _alike(chosen, LARGEST)}
    members = {pack: [slot.param for slot in own] for pack, own in packs.items()}
    for pack, params in members.items():
        pack.hold(PARAM, params)
    return members


def gradient_dtype(param: Tensor) -> torch.dtype:
    return getattr(param, "grad_dtype", None) or param.dtype


def _alike(slots: list[Slot], limit: int) -> list[tuple[Program | None, list[Slot]]]:
    """Runs of slots that one pack can hold, each with the program that can run on it, if any."""
    kinds: dict[Any, list[Slot]] = {}
    for slot in slots:
        # Autograd writes a layer's statistics, which a compiler must see as tensors of their own.
        param, program = slot.param, None if slot.layer else program_for_a_pack(slot)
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
        for name in first.state:
            tensors = [slot.state[name] for slot in slots]
            if name in first.elementwise or program.stored[name].blockwise:
                pack.hold(name, tensors, "elements" if name in first.elementwise else "scales")
            elif name in first.scalars or not program.any_shape:
                pack.hold(name, tensors, "own")
    return pack
