"""Replaying a step as a CUDA graph, when launching its many small kernels is the cost.

Kernels find the gradients through tables, so a recording stays valid when those move.
"""

from itertools import compress
from typing import Any

import torch

from static_optim.program.graph import Kind
from static_optim.program.packs import GRAD
from static_optim.program.schedule import Runner, Schedule
from static_optim.program.slots import Control, FixedGradients, Gradients
from static_optim.program.streams import is_capturing, on_device
from static_optim.rules.eigenbasis import exact_eigenbasis
from static_optim_backends.cuda.fused import FusedRunner, mark_written

# A graph holds on to its scratch memory, and larger models keep the GPU busy without one.
MOST_WEIGHTS = 2**26
MOST_ELEMENTS = 2**27  # for more weights than that: of each one's largest tensor, in all
MOST_IN_A_PERIODIC_BUCKET = 2**21  # such work takes scratch of many times its state's size
FEWEST_BUCKETS = 4
# Other operators may read data.
_NEVER_WAIT = ("arange", "cat", "getitem", "new_zeros", "permute", "select", "slice")


def schedules_for(runners: list[Any], indices: list[Any], is_periodic: bool) -> list[Schedule]:
    whole = Schedule(runners, indices)
    if is_periodic and not whole.rounds:  # the buckets are independent
        sizes = [sum(slot.size for slot in runner.slots) for runner in runners]
        small = [size <= MOST_IN_A_PERIODIC_BUCKET for size in sizes]
        large = [not each for each in small]
        return [
            Schedule(list(compress(runners, large)), list(compress(indices, large))),
            *schedules_for(list(compress(runners, small)), list(compress(indices, small)), False),
        ]
    staged = [r for r in runners if isinstance(r, FusedRunner) and not r.program.any_shape]
    slots = [slot for runner in staged for slot in runner.slots]
    is_small = sum(slot.param.numel() for slot in slots) <= MOST_WEIGHTS
    is_small |= sum(slot.size for slot in slots) <= MOST_ELEMENTS
    iterates = any(n.op.is_costly for r in staged for n in r.program.of_kind(Kind.BATCHED))
    pays = not is_periodic and is_small and (iterates or len(staged) >= FEWEST_BUCKETS)
    # A packed step is short enough on the host for its few launches to show.
    pays |= bool(runners) and not (staged or is_periodic) and all(map(_is_packed, runners))
    replays = pays and all(_can_record(each, runners[0].slots[0].param.device) for each in runners)
    return [Replay(runners, indices) if replays else whole]


def _is_packed(runner: Runner) -> bool:
    return (pack := runner.slots[0].pack) is not None and GRAD in pack.buffers


def _can_record(runner: Runner, device: torch.device) -> bool:
    if not (isinstance(runner, FusedRunner) and runner.device == device and device.type == "cuda"):
        return False
    program = runner.program
    return (
        all(n.op.__name__.partition(".")[0] in _NEVER_WAIT for n in program.of_kind(Kind.OTHER))
        and all(
            n.op.epoch is not None and not n.op.spans_ranks for n in program.of_kind(Kind.MEETING)
        )
        and not any(n.op.communicates for n in program.of_kind(Kind.BATCHED))
        and exact_eigenbasis not in program.primitives
    )


class Replay(Schedule):
    """Runs directly the first time, and whenever the step is unlike the one that it recorded."""

    def __init__(self, runners: list[Any], indices: list[Any]) -> None:
        super().__init__(runners, indices)
        self.device = runners[0].device
        self.graph: torch.cuda.CUDAGraph | None = None
        self._recorded: Any = None
        self._settings = [each for runner in runners for each in runner.settings]
        self._runs: list[Any] = []
        self._fixed: Any = None  # the gradients, if the last replay's arguments stay as they are
        self._multiplier = torch.ones((), device=self.device)
        self._skip = torch.zeros((), dtype=torch.bool, device=self.device)

    def run(self, gradients: Gradients, control: Control) -> None:
        if is_capturing(self.device):
            super().run(gradients, control)
            return
        is_plain = control.multiplier is None and control.skip is None
        if is_plain and gradients.tensors is self._fixed:
            for settings in self._settings:
                settings.collect_tensors()
            self._replay()
            return
        self._fixed = None
        progress = self.begin(
            gradients,
            control._replace(
                multiplier=_in(self._multiplier, control.multiplier),
                skip=_in(self._skip, control.skip),
            ),
        )
        # Holding the tables keeps their addresses from being anything else's.
        outline = [
            each and (each[1].tables, id(each[1].kernels), each[1].arguments) for each in progress
        ]
        if outline != self._recorded:
            self.graph, self._recorded = None, outline
            self.finish(progress)
            return
        self._runs = [each[1] for each in progress if each]
        with on_device(self.device):
            self.graph = self.graph or self._record(progress)
        self._replay()
        if is_plain and isinstance(gradients.tensors, FixedGradients):
            self._fixed = gradients.tensors
        else:
            self._runs = []  # they hold the gradients

    def _replay(self) -> None:
        assert self.graph is not None
        self.graph.replay()
        for run in self._runs:
            mark_written(run)

    def _record(self, progress: list[Any]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            # "thread_local" lets a data loader's thread go on pinning memory meanwhile.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.finish(progress)
            finally:
                graph.capture_end()
        return graph


def _in(cell: torch.Tensor, value: torch.Tensor | None) -> torch.Tensor | None:
    return None if value is None else cell.copy_(value)
