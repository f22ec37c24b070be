"""Getting kernels and small tables to the GPU cheaply, without waiting for it."""

from array import array
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

# The driver sends a copy up to this size along with the commands, and so needs no pinned memory.
_INLINE_COPY_BYTES = 65536

# What captured graphs read. Nothing tells us when a graph is freed, so these tables are kept.
_captured: list[Any] = []


class Kernel:
    """A `triton.jit` function that skips Triton's dispatch for a launch like an earlier one."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._launchers: dict[tuple[Any, ...], Callable[..., None]] = {}

    def __call__(self, programs: int, first: Tensor, *others: Any, warps: int = 4) -> None:
        if programs == 0:
            return
        values: list[Any] = []
        traits: list[Any] = [programs, warps, first.device]  # all that Triton may specialise on
        for argument in (first, *others):
            if isinstance(argument, Tensor):
                values.append(address := argument.data_ptr())
                traits += argument.dtype, address % 16 == 0
            else:
                values.append(argument)
                traits.append(argument)
        if launcher := self._launchers.get(key := tuple(traits)):
            launcher(*values)
            return
        compiled = self._function[(programs,)](first, *others, num_warps=warps)
        # The interpreter compiles nothing, and before Triton 3.3 a launcher takes no constants.
        if compiled is not None and len(compiled.src.signature) == len(values):
            self._launchers[key] = compiled[programs, 1, 1]


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, wherever the tensors are."""
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if elsewhere else nullcontext()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def keep_for_replay(*objects: Any) -> None:
    _captured.extend(objects)


def integers(numbers: Iterable[int]) -> "array[int]":
    return array("q", numbers)


def upload(numbers: "array[int]", device: torch.device) -> Tensor:
    host = torch.frombuffer(numbers, dtype=torch.int64)
    if is_capturing(device):  # the copy becomes part of the graph
        host = host.pin_memory()
        keep_for_replay(host)
    elif device.type == "cuda" and host.nbytes > _INLINE_COPY_BYTES:
        host = host.pin_memory()
    return host.to(device, non_blocking=True)


class Addresses:
    """A list of addresses on the device, sent again only when it changes."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sent: tuple[array[int], Tensor] | None = None

    def of(self, addresses: "array[int]", capturing: bool) -> Tensor:
        if self._sent is not None and self._sent[0] == addresses:
            if capturing:
                keep_for_replay(self._sent[1])
            return self._sent[1]
        table = upload(addresses, self._device)
        if not capturing:  # a captured copy has not happened yet
            self._sent = addresses, table
        return table
