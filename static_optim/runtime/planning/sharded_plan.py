"""The plan of a step in which some parameters are DTensors."""

from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from static_optim import torch_private
from static_optim.backends.dtensor.collectives import sum_over_ranks
from static_optim.backends.dtensor.layout import Axis, is_dtensor, layout_of, local, mesh_axis
from static_optim.program.graph import Unsupported
from static_optim.program.meetings import sum_of
from static_optim.program.memory import is_ordinary
from static_optim.program.slots import Control, Gradients, Slot
from static_optim.program.tracing import trace
from static_optim.rules.matrices import balance
from static_optim.runtime.planning.jobs import MEASURE, STEP_JOB, Job
from static_optim.runtime.planning.plan import Plan


class ShardedPlan(Plan):
    """Its slots hold the DTensors. Its gradients are this rank's parts."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._parts = [local(param) for param in self.params]
        self._dtensors: list[Any] = [param for param in self.params if is_dtensor(param)]
        self._placements = [getattr(param, "placements", None) for param in self.params]
        self._balanced = [_is_balanced(slot) for slot in self.slots]
        self._is_regular = None
        if all(map(is_ordinary, self._parts)):
            state = [local(tensor) for slot in self.slots for tensor in slot.state.values()]
            self._unmoved = torch_private.address_check(self._parts + state)
            self._is_regular = torch_private.layout_check([p.detach() for p in self._parts])

        meshes = dict.fromkeys(param.device_mesh for param in self._dtensors)
        axes = [mesh_axis(mesh, index) for mesh in meshes for index in range(mesh.ndim)]
        self._mesh_axes = tuple(dict.fromkeys(axis for axis in axes if axis.size > 1))
        # The gradient norm counts each element once, so slots are summed along their own axes.
        by_axes: dict[tuple[Axis, ...], list[int]] = {}
        for index, param in enumerate(self.params):
            by_axes.setdefault(layout_of(param).axes, []).append(index)
        self._norm_axes, self._norm_indices = list(by_axes), list(by_axes.values())
        double = any(param.dtype == torch.float64 for param in self.params)
        self._norm_dtype = torch.float64 if double else torch.float32

    def gradients(self, groups: list[Any]) -> Gradients | None:
        whole = super().gradients(groups)
        # FSDP gives a parameter another local tensor when it pads one that was materialised.
        if whole is None or not all(map(is_, map(local, self.params), self._parts)):
            return None
        tensors = self._local_gradients(whole)
        if self._is_regular is None:
            return Gradients(tensors)
        return Gradients(tensors, self._is_regular(*tensors)) if self._unmoved() else None

    def traced_gradients(self, are_touched: bool) -> Gradients:
        return Gradients(self._local_gradients(super().traced_gradients(are_touched)), False)

    def _local_gradients(self, whole: Gradients) -> list[Tensor | None]:
        return [
            grad if grad is None or self._placements[index] is None else self._part(index, grad)
            for index, grad in enumerate(whole.tensors)
        ]

    def _part(self, index: int, grad: Any) -> Tensor:
        slot, placements = self.slots[index], self._placements[index]
        if not is_dtensor(grad):
            raise ValueError(f"{slot.name} is a DTensor, so its gradient must be one too")
        if grad.placements != placements:  # sequence parallelism leaves partial sums
            if self._balanced[index]:
                raise ValueError(
                    f"the gradient of {slot.name} is placed {grad.placements}, and balancing sends "
                    "no matrix between ranks: redistribute it to the parameter's placements"
                )
            grad = grad.redistribute(placements=placements)
        part: Any = local(grad)
        return part.wait() if hasattr(type(part), "wait") else part  # a collective's result

    def apply(self, gradients: Gradients, control: Control, job: Job = STEP_JOB) -> None:
        super().apply(gradients, control, job)
        if not (is_dynamo_compiling() or torch_private.is_intercepted()) and job is STEP_JOB:
            # Autograd watches the DTensors, and not their parts.
            torch_private.increment_versions([p for p in self._dtensors if p.grad is not None])

    def on_any_rank(self, flag: Tensor) -> Tensor:
        return super().on_any_rank(sum_over_ranks([flag.float()], [self._mesh_axes])[0] != 0)

    def _measured_apart(self) -> list[list[int]]:
        return self._norm_indices

    def _own_squares(self, gradients: Gradients, control: Control) -> Tensor | None:
        shares = []
        for position, schedule in enumerate(self.schedules(MEASURE)):
            # Every rank sends a number of the same type, whichever gradients it has.
            device = self.params[self._norm_indices[position][0]].device
            zero = torch.zeros((), dtype=self._norm_dtype, device=device)
            shares.append(sum_of([zero, *schedule.sums(gradients, control)]))
        return sum_of(sum_over_ranks(shares, self._norm_axes))


def _is_balanced(slot: Slot) -> bool:
    try:
        return balance in trace(slot).primitives
    except Unsupported:
        return False
