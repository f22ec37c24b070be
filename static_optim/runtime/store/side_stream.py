"""Work that overlaps the caller's on a second CUDA stream."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from static_optim.program.streams import is_capturing


class SideStream:
    def __init__(self) -> None:
        self._stream: torch.cuda.Stream | None = None
        self._operands: tuple[Any, ...] = ()

    @staticmethod
    def can_serve(params: list[Tensor]) -> bool:
        one_gpu = len({param.device for param in params}) == 1 and params[0].is_cuda
        return one_gpu and not is_capturing(params[0].device)

    def start(self, device: torch.device, work: Callable[..., None], *operands: Any) -> None:
        """Run `work` after all that is queued so far, and keep its operands alive until `join`."""
        self._stream, self._operands = torch.cuda.Stream(device), operands
        self._stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(self._stream):
            work(*operands)

    def join(self) -> None:
        """Make the current stream, but not the host, wait for the work, if there is any."""
        if self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
            self._stream, self._operands = None, ()
