"""Everything about a step that is the same from one step to the next."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from static_optim import torch_private
from static_optim.backends.dtensor.layout import Axis, local, placement_of
from static_optim.backends.dtensor.stages import summed
from static_optim.backends.halves import sums_in_float32
from static_optim.backends.packed import runnable
from static_optim.options import Configuration
from static_optim.program.meetings import sum_of
from static_optim.program.memory import is_ordinary, turns
from static_optim.program.packs import Pack
from static_optim.program.schedule import Periodic
from static_optim.program.settings import DeviceSettings
from static_optim.program.slots import AttachedGradients, Control, Gradients, Slot
from static_optim.runtime.planning import dispatch, packing
from static_optim.runtime.planning.cells import Cells
from static_optim.runtime.planning.dispatch import Mode, Path
from static_optim.runtime.planning.jobs import MEASURE, STEP_JOB, Job, Tracing
from static_optim.runtime.store.groups import ParamGroup


class Blueprint(NamedTuple):
    """What a plan is made from."""

    groups: list[ParamGroup]
    settings: list[DeviceSettings]  # of each group
    clip: DeviceSettings | None
    slots: list[Slot]
    idle: list[Tensor]
    options: Configuration
    stages: Axis | None  # the ranks that hold the rest of the model


@dataclass
class _Compiled:
    """One job's schedules for traced code. Dynamo would miss a new entry in a dict."""

    schedules: Any = None


class Plan:
    """The slots, the schedules that serve them, and cheap tests that both are still right.

    Attributes:
        signature: A number that a graph is guarded on. Plans that it can serve share it.
    """

    def __init__(self, blueprint: Blueprint, tracing: Tracing) -> None:
        groups, self.settings, self.clip, slots, self.idle, self.options, self.stages = blueprint
        self.groups, self.slots, self._tracing = list(groups), slots, tracing
        # Traced code reads these. It would be guarded on the clip's value if it read the options.
        self.backend, self.skips_nonfinite = self.options.backend, self.options.skips_nonfinite
        self.measures_norm = self.options.measures_norm
        self.has_statistics = self.options.statistics
        self.spike_deviations = self.options.skip_spikes and float(self.options.skip_spikes)
        self.origins = [group.origin for group in groups]
        self.all_params = _params_of(groups)
        self.params = [slot.param for slot in slots]
        self.has_run = self.is_marked = False
        self.shardings: Any = None
        self.signature = 0
        self._schedules: dict[tuple[Job, bool], list[Any]] = {}
        self._compiled = {name: _Compiled() for name in tracing.known_jobs}
        written = [map(local, (slot.param, *slot.state.values())) for slot in slots]
        for slot, turn in zip(slots, turns(written), strict=True):
            slot.turn = turn
        with torch.inference_mode(False):
            self._pack(tracing.is_expected)
            if tracing.is_expected:
                packing.pack_scalars([slot for slot in slots if not tracing.is_exposed(slot)])
        self.cells = Cells(slots)

        self._outline = outline(groups)
        self._descriptions = [_describe(param) for param in self.params]
        self._ordinary = all(map(is_ordinary, self.params))
        self._watch: Any = None
        self._checked: list[bytes] | None = None  # the snapshot that last passed the checks
        if self._ordinary:
            state = [tensor for slot in slots for tensor in slot.state.values()]
            self._unmoved = torch_private.address_check(self.params + state)
            self._regular = torch_private.layout_check([p.detach() for p in self.params])
            self._unchanged = torch_private.layout_check(self.params)
            on_gpu = any(param.is_cuda for param in self.params)
            if self.backend == "triton" or (self.backend == "auto" and on_gpu):
                self._watch = dispatch.watch(state)

    def _pack(self, compiles: bool) -> None:
        if compiles or self.backend == "auto":
            packing.pack_small_state(self.slots, compiles)

    def packs(self) -> dict[Pack, list[Slot]]:
        members: dict[Pack, list[Slot]] = {}
        for slot in self.slots:
            for pack in filter(None, (slot.pack, slot.scalar_pack)):
                members.setdefault(pack, []).append(slot)
        return members

    # Gradients

    def gradients(self, groups: list[Any]) -> Gradients | None:
        """This step's gradients, or None if the optimizer has changed and needs a new plan."""
        if outline(groups) != self._outline:
            return None
        snapshot = None if self._watch is None else self._watch.snapshot(groups)
        if snapshot is not None and snapshot == self._checked:
            return Gradients(AttachedGradients(self.params), regular=True)
        gradients = self._checked_gradients(groups)
        if gradients is not None and gradients.regular:
            self._checked = snapshot
        return gradients

    def _checked_gradients(self, groups: list[Any]) -> Gradients | None:
        if not all(map(is_, _params_of(groups), self.all_params)):
            return None
        if any(param.grad is not None for param in self.idle):
            return None
        tensors = [param.grad for param in self.params]
        if self._ordinary and self._regular(*tensors) and self._unchanged(*self.params):
            return Gradients(tensors, regular=True) if self._unmoved() else None
        if list(map(_describe, self.params)) != self._descriptions:
            return None
        return None if self._ordinary and not self._unmoved() else self._dense(tensors)

    def traced_gradients(self, are_touched: bool) -> Gradients:
        """The gradients for Dynamo. `are_touched` says if traced code uses the packed weights."""
        assert self.signature  # read so that it is guarded
        tensors = [param.grad for param in self.params]
        if not any([grad.is_sparse for grad in tensors if grad is not None]):  # noqa: C419
            return Gradients(tensors, False)
        return self._dense(tensors)  # the traced code has made a sparse one

    def without_gradients(self, gradients: Gradients) -> list[int]:
        """The slots that sit out this step. Traced code is not given a pack's gradients."""
        if gradients.regular and not is_dynamo_compiling():
            return []
        absent = [index for index, grad in enumerate(gradients.tensors) if grad is None]
        return [i for i in absent if not (gradients.regular and self.slots[i].pack is not None)]

    def _dense(self, tensors: list[Tensor | None]) -> Gradients:
        for index, grad in enumerate(tensors):
            if grad is None:
                continue
            slot = self.slots[index]
            if grad.layout != torch.strided:
                raise ValueError(
                    f"{slot.name} has a sparse gradient, whose shape is not static: "
                    "build its layer with sparse=False"
                )
            if grad.shape != slot.param.shape or grad.device != slot.param.device:
                raise ValueError(f"the gradient of {slot.name} has another shape or device")
        return Gradients(tensors, False)

    # Work

    def schedules(self, job: Job = STEP_JOB) -> list[Any]:
        if is_dynamo_compiling():
            return self._compiled[job.name].schedules
        key = job, torch_private.is_intercepted()
        if key not in self._schedules:
            self._schedules[key] = self._build(job, Mode.INTERCEPTED if key[1] else Mode.EAGER)
        return self._schedules[key]

    def build_for_tracing(self) -> None:
        """Build the schedules that compiled code runs, since it can build none itself."""
        for job in self._tracing.jobs:
            if (compiled := self._compiled[job.name]).schedules is None:
                compiled.schedules = self._build(job, Mode.COMPILED)
                for periodic in (x for x in compiled.schedules if isinstance(x, Periodic)):
                    periodic.prepare(self.options.specialize)
                self.signature, self.is_marked = self._tracing.number(self._traits()), False

    def _build(self, job: Job, mode: Mode) -> list[Any]:
        parts = self._measured_apart() if job is MEASURE else [list(range(len(self.slots)))]
        schedules = []
        for indices in parts:
            slots = {i: slot for i in indices if (slot := job.slot_for(self.slots[i])) is not None}
            schedules += self._schedules_for(slots, mode)
        return schedules

    def _schedules_for(self, slots: dict[int, Slot], mode: Mode) -> list[Any]:
        packs = runnable(slots.values())
        if mode is Mode.COMPILED:
            packs -= {slot.pack for slot in self.slots if self._tracing.is_exposed(slot)}
        listed = [index for index, slot in slots.items() if slot.pack not in packs]
        slots |= {index: replace(slots[index], pack=None) for index in listed if slots[index].pack}
        if mode is Mode.COMPILED:
            self.cells.listed = sorted({*self.cells.listed, *listed})
        return dispatch.schedules(slots, len(self.slots), self.backend, mode)

    def _traits(self) -> Hashable:
        """Equal for plans that one graph can serve. Dynamo does not guard generated functions."""
        groups = {x: n for n, x in enumerate(dict.fromkeys(slot.settings for slot in self.slots))}
        packs: dict[Any, int] = {pack: number for number, pack in enumerate(self.packs())}
        slots: list[Any] = [
            (
                *(slot.task, groups[slot.settings], slot.turn, tuple(slot.state)),
                *(slot.param.shape, placement_of(slot.param), slot.replicas),
                *(
                    packs.get(slot.pack),
                    packs.get(slot.scalar_pack),
                    self._tracing.is_exposed(slot),
                ),
            )
            for slot in self.slots
        ]
        settings = [each.key() for each in (*groups, self.clip) if each is not None]
        return tuple(settings), tuple(slots), self.stages, sums_in_float32()

    def apply(self, gradients: Gradients, control: Control, job: Job = STEP_JOB) -> None:
        """Run the job's rule on each slot that has a gradient."""
        for schedule in self.schedules(job):
            schedule.run(gradients, control)
        if not gradients.regular:
            self.cells.copy_shared_to_idle(gradients.tensors)
        if self.stages is not None and job.name == STEP_JOB.name:
            self.cells.copy_shared_to_idle_ranks(gradients.tensors, self.stages)

    def sum_of_squares(self, gradients: Gradients, control: Control) -> Tensor | None:
        """The squared norm of the multiplied gradients, or None if there are none."""
        return self.over_stages(self._own_squares(gradients, control), control)

    def over_stages(self, share: Tensor | None, control: Control) -> Tensor | None:
        """The sum of this share and those of the ranks that hold the rest of the model."""
        if self.stages is None:
            return share
        nothing = control.clock.count.new_zeros((), dtype=torch.float32)
        return summed(nothing if share is None else share, self.stages)

    def _own_squares(self, gradients: Gradients, control: Control) -> Tensor | None:
        terms = [x for each in self.schedules(MEASURE) for x in each.sums(gradients, control)]
        return sum_of(terms) if len(terms) > 0 else None

    def _measured_apart(self) -> list[list[int]]:
        return [list(range(len(self.slots)))]

    def on_any_rank(self, flag: Tensor) -> Tensor:
        """Whether the flag is set on any of the ranks that share the model."""
        return flag if self.stages is None else summed(flag.float(), self.stages) != 0

    def paths(self, device: torch.device | None) -> list[Path]:
        return [dispatch.choose(slot, self.backend, Mode.EAGER, device)[1] for slot in self.slots]


def clear_gradients(params: Iterable[Tensor], set_to_none: bool) -> None:
    for param in params:
        if param.grad is None:
            continue
        if set_to_none:
            param.grad = None
            continue
        if param.grad.requires_grad:  # from `create_graph`, whose history must not add up
            param.grad = param.grad.detach() if is_dynamo_compiling() else param.grad.detach_()
        param.grad.detach().zero_()


def outline(groups: list[Any]) -> tuple[list[tuple[int, int, int]], bool]:
    """What a plan rests on, besides its tensors."""
    own = [(id(group), group.version, len(group.origin["params"])) for group in groups]
    return own, sums_in_float32()


def _params_of(groups: list[Any]) -> list[Tensor]:
    return list(chain.from_iterable(group.params for group in groups))


def _describe(param: Tensor) -> tuple[Any, ...]:
    return type(param), param.dtype, param.device, param.shape, param.stride()
