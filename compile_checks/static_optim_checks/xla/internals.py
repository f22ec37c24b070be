"""Every private name and counter of torch_xla that the validator uses."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch_xla
from torch import Tensor
from torch_xla.debug import metrics

from ..findings import Location

READ = "read"
COMPILE = "compile"
EXECUTION = "execution"
FALLBACK_PREFIX = "aten::"


def activity() -> Counter[str]:
    """How often this process has read, compiled, executed, and run each op on the CPU instead."""
    names = [name for name in metrics.counter_names() if name.startswith(FALLBACK_PREFIX)]
    counts = Counter({name: _count(name) for name in names})
    counts[READ] = (metrics.metric_data("TransferFromDeviceTime") or (0,))[0]
    counts[COMPILE] = _count("UncachedCompile") + _count("PersistentCacheHit")
    counts[EXECUTION] = _count("UncachedCompile") + _count("CachedCompile")
    return counts


def _count(name: str) -> int:
    return metrics.counter_value(name) or 0


class Instruction(NamedTuple):
    """An HLO instruction without the numbering that differs between equal graphs."""

    operation: str
    location: Location | None


@contextmanager
def source_lines() -> Iterator[None]:
    """Record, with each operation, the line of Python that it came from."""
    was_on = torch_xla._XLAC._get_ir_debug()
    torch_xla._XLAC._set_ir_debug(True)
    try:
        yield
    finally:
        torch_xla._XLAC._set_ir_debug(was_on)


def pending_instructions(outputs: list[Tensor]) -> Counter[Instruction]:
    """The instructions that have been traced for these tensors, and not yet run."""
    instructions: Counter[Instruction] = Counter()
    entry = torch_xla._XLAC._get_xla_tensors_hlo(outputs).partition("ENTRY")[2]
    for text in entry.splitlines():
        if operation := re.search(r" = .*? (constant\([^)]*\)|[a-z-]+(?=\())", text):
            source = re.search(r'source_file="([^"]+)" source_line=(\d+)', text)
            location = Location(source[1], int(source[2])) if source else None
            instructions[Instruction(operation[1], location)] += 1
    return instructions
