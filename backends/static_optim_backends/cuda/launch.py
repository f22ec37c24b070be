"""Getting kernels and small tables to the GPU cheaply, without waiting for it."""

from array import array
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

# The driver sends a copy up to this size along with the commands, and so needs no pinned memory.
_INLINE_COPY_BYTES = 65536

# What captured graphs read. Nothing tells us when a graph is freed, so these tables are kept.
_captured: list[Any] = []


class Kernel:
    """A kernel whose arguments always have the same types, which spares it Triton's dispatch."""

    def __init__(self, function: Any, warps: int) -> None:
        self.function, self.warps = function, warps
        self._compiled: dict[int | None, Any] = {}

    def __call__(self, programs: int, *tensors: Tensor) -> None:
        if programs == 0:
            return
        device = tensors[0].device.index
        if (compiled := self._compiled.get(device)) is not None:
            compiled[programs, 1, 1](*tensors)
        else:  # the interpreter returns None, and so comes here every time
            self._compiled[device] = self.function[(programs,)](*tensors, num_warps=self.warps)


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, wherever the tensors are."""
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if elsewhere else nullcontext()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def keep_for_replay(*objects: Any) -> None:
    _captured.extend(objects)


def upload(numbers: list[int], device: torch.device) -> Tensor:
    host = torch.frombuffer(array("q", numbers), dtype=torch.int64)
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
        self._sent: tuple[list[int], Tensor] | None = None

    def of(self, addresses: list[int], capturing: bool) -> Tensor:
        if self._sent is not None and self._sent[0] == addresses:
            if capturing:
                keep_for_replay(self._sent[1])
            return self._sent[1]
        table = upload(addresses, self._device)
        if not capturing:  # a captured copy has not happened yet
            self._sent = addresses, table
        return table
