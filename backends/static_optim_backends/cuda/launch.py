"""Getting kernels and small tables to the GPU cheaply, without waiting for it."""

from array import array
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
from torch import Tensor

from static_optim.program.streams import is_capturing, on_device

# The driver sends a copy up to this size along with the commands, and so needs no pinned memory.
_INLINE_COPY_BYTES = 65536

# What captured graphs read. Nothing tells us when a graph is freed, so these tables are kept.
_captured: list[Any] = []
_compilers = ThreadPoolExecutor(8)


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
        with on_device(first.device):
            if launcher := self._launchers.get(key := tuple(traits)):
                launcher(*values)
                return
            compiled = self._function[(programs,)](first, *others, num_warps=warps)
            # The interpreter compiles nothing, and before Triton 3.3 a launcher takes no constants.
            if compiled is not None and len(compiled.src.signature) == len(values):
                self._launchers[key] = compiled[programs, 1, 1]


class GeneratedKernel:
    """One whose arguments are all addresses. It compiles in the background, beside others."""

    def __init__(self, function: Any, warps: int, device: torch.device) -> None:
        self._function, self._warps, self._index = function, warps, device.index
        self._launchers: dict[int, Callable[..., None]] = {}
        self._current_stream: Any = None
        self.compilation = _compilers.submit(self._compile, device)

    def _compile(self, device: torch.device) -> None:
        if device.type == "cuda":
            with torch.cuda.device(device):
                addresses = [2**40] * len(self._function.arg_names)
                self._function.warmup(*addresses, grid=(1,), num_warps=self._warps)

    def __call__(self, programs: int, addresses: list[int]) -> None:
        if launcher := self._launchers.get(programs):
            launcher(*addresses, stream=self._current_stream(self._index))
        elif programs:
            self.compilation.result()
            if compiled := self._function[(programs,)](*addresses, num_warps=self._warps):
                self._launchers[programs] = compiled[programs, 1, 1]
                # Left to itself, a launcher looks up the driver and the device at every call.
                self._current_stream = triton.runtime.driver.active.get_current_stream


def keep_for_replay(*objects: Any) -> None:
    _captured.extend(objects)


def integers(numbers: Iterable[int]) -> "array[int]":
    return array("q", numbers)


def upload(numbers: "array[int]", device: torch.device) -> Tensor:
    if not is_capturing(device):
        return _on_host(numbers, device).to(device, non_blocking=True, copy=True)
    keep_for_replay(host := torch.frombuffer(numbers, dtype=torch.int64).pin_memory())
    return host.to(device, non_blocking=True)  # the copy becomes part of the graph


def _on_host(numbers: "array[int]", device: torch.device) -> Tensor:
    host = torch.frombuffer(numbers, dtype=torch.int64)
    large = device.type == "cuda" and 8 * len(numbers) > _INLINE_COPY_BYTES
    return host.pin_memory() if large else host


class Addresses:
    """A list of addresses on the device, sent again only when it changes."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._sent: array[int] | None = None
        self._table = torch.empty(count, dtype=torch.int64, device=device)

    def of(self, addresses: "array[int]", capturing: bool) -> Tensor:
        if capturing:  # the caller's graph must not see what later steps send
            keep_for_replay(table := upload(addresses, self._table.device))
            return table
        if addresses != self._sent:
            self._table.copy_(_on_host(addresses, self._table.device), non_blocking=True)
            self._sent = addresses
        return self._table
