"""A training iteration as CUDA graphs: one for each choice of the periodic work that is due."""

from collections.abc import Callable
from typing import Any

import torch

from static_optim.program.clock import HostClock


class Graphed:
    """Each kind of iteration runs as it is the first time, and is captured the second."""

    def __init__(self, iteration: Callable[[], Any], clock: HostClock) -> None:
        self._iteration, self._clock = iteration, clock
        self._stream = torch.cuda.Stream(clock.count.device)
        self._pool = torch.cuda.graph_pool_handle()
        self._warm: set[Any] = set()
        self.graphs: dict[Any, tuple[torch.cuda.CUDAGraph, Any]] = {}

    def __call__(self) -> Any:
        clock = self._clock
        calls = clock.calls()
        if (phase := clock.phase(calls)) not in self._warm:
            return self._warm_up(calls)
        if phase not in self.graphs:
            graph = torch.cuda.CUDAGraph()
            with clock.capturing_phase(), torch.cuda.graph(graph, self._pool, self._stream):
                result = self._iteration()
            self.graphs[phase] = graph, result
        graph, result = self.graphs[phase]
        graph.replay()
        clock.restart(calls + 1)
        return result

    def _warm_up(self, calls: int) -> Any:
        """On the stream of the captures, where autograd then expects the gradients."""
        current = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            result = self._iteration()
        current.wait_stream(self._stream)
        if (steps := self._clock.calls() - calls) != 1:
            raise RuntimeError(f"a graphed iteration must call step() once, not {steps} times")
        self._warm.add(self._clock.phase(calls))  # only now are all the periods known
        return result
