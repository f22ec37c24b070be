"""Replaying a function as a CUDA graph, when launching its many small kernels is the cost."""

from collections.abc import Callable

import torch
from torch import Tensor

Arguments = list[Tensor | None]


class Replay:
    """Calls a function directly the first time, and from then on replays a recording of it.

    Any other tensors that the function uses must keep their addresses. Each call overwrites the
    results of the one before.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.graph: torch.cuda.CUDAGraph | None = None
        self.present: list[bool] | None = None
        self.copies: Arguments = []
        self.results: Arguments = []

    def __call__(
        self, function: Callable[[Arguments], Arguments], arguments: Arguments
    ) -> Arguments:
        present = [argument is not None for argument in arguments]
        if present != self.present:  # a recording serves one pattern of missing arguments
            if self.graph is None:
                self.present = present
            return function(arguments)
        with torch.cuda.device(self.device):
            if self.graph is None:
                self.graph = self._record(function, arguments)
            torch._foreach_copy_(_given(self.copies), _given(arguments))
            self.graph.replay()
        return self.results

    def _record(
        self, function: Callable[[Arguments], Arguments], arguments: Arguments
    ) -> torch.cuda.CUDAGraph:
        self.copies = [
            a if a is None else torch.empty_like(a, device=self.device) for a in arguments
        ]
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets a data loader's thread go on pinning memory meanwhile.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            self.results = function(self.copies)
        return graph


def _given(arguments: Arguments) -> list[Tensor]:
    return [argument for argument in arguments if argument is not None]
