"""The plan of a step in which some parameters are DTensors."""

from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from static_optim import torch_private
from static_optim.distributed.collectives import sum_over_ranks
from static_optim.distributed.layout import Axis, is_dtensor, layout_of, local, mesh_axis
from static_optim.distributed.routes import Router, RunnerType, kernel_of, local_slot
from static_optim.distributed.runners import Sharding
from static_optim.engine.dispatch import Batch, Path, eager_batches, traced_batches
from static_optim.engine.memory import is_ordinary
from static_optim.engine.plain import total
from static_optim.engine.slots import Control, Gradients, Slot, share
from static_optim.options import Backend
from static_optim.rules.algorithm import Hyperparameters, Rule, Tensors, Update
from static_optim.runtime.plan import Plan, compiled_name


class Team(NamedTuple):
    """The slots that share a runner."""

    runner: RunnerType
    indices: list[int]
    shardings: list[Sharding]


class ShardedPlan(Plan):
    """Its slots hold the DTensors. Its runners and its gradients hold this rank's parts."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._local_slots = [local_slot(slot) for slot in self.slots]
        self._parts = [slot.param for slot in self._local_slots]
        self._dtensors: list[Any] = [param for param in self.params if is_dtensor(param)]
        self._placements = [getattr(param, "placements", None) for param in self.params]
        self._is_regular = None
        if all(map(is_ordinary, self._parts)):
            state = [tensor for slot in self._local_slots for tensor in slot.state.values()]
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
        self._norm_batches: list[list[Batch]] = []

    # Gradients

    def gradients(self, groups: list[dict[str, Any]]) -> Gradients | None:
        whole = super().gradients(groups)
        # FSDP gives a parameter another local tensor when it pads one that was materialised.
        if whole is None or not all(map(is_, map(local, self.params), self._parts)):
            return None
        tensors = self._local_gradients(whole)
        if self._is_regular is None:
            return Gradients(tensors)
        return Gradients(tensors, self._is_regular(*tensors)) if self._unmoved() else None

    def traced_gradients(self) -> Gradients:
        return Gradients(self._local_gradients(super().traced_gradients()), False)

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
            if kernel_of(slot, None) == "sinkhorn":
                raise ValueError(
                    f"the gradient of {slot.name} is placed {grad.placements}, and Sinkhorn sends "
                    "no matrix between ranks: redistribute it to the parameter's placements"
                )
            grad = grad.redistribute(placements=placements)
        part: Any = local(grad)
        return part.wait() if hasattr(type(part), "wait") else part  # a collective's result

    # Runners

    def batches(self, rule: Rule | None = None) -> list[Batch]:
        if _is_traced():
            # Taken apart in the graph, so that a compiler sees the writes to the DTensors.
            slots = [local_slot(slot) for slot in self.slots]
            if not is_dynamo_compiling():
                self.prepare_to_compile(rule)
            return _batches(getattr(self, compiled_name(rule)), slots, rule)
        if rule not in self._eager:
            self._eager[rule] = _batches(self._teams(rule, self.backend), self._local_slots, rule)
        return self._eager[rule]

    def _for_compiler(self, rule: Rule | None) -> list[Team]:
        return self._teams(rule, None)

    def _teams(self, rule: Rule | None, backend: Backend | None) -> list[Team]:
        """In one order on every rank, as far as they communicate. The largest tensors go first."""
        router = Router(rule, backend)
        teams: dict[Any, Team] = {}
        for index in sorted(range(len(self.slots)), key=lambda i: -self.params[i].numel()):
            route = router.route(self.slots[index])
            team = teams.setdefault(
                (self.slots[index].turn, route.runner, route.key), Team(route.runner, [], [])
            )
            team.indices.append(index)
            team.shardings.append(route.sharding)
        return [teams[key] for key in sorted(teams, key=lambda key: key[0])]

    def paths(self) -> list[Path]:
        router = Router(None, self.backend)
        return [router.route(slot).path for slot in self.slots]

    def apply(self, gradients: Gradients, control: Control, rule: Rule | None = None) -> None:
        super().apply(gradients, control, rule)
        if rule is None and not _is_traced():  # autograd watches the DTensors, not their parts
            torch_private.increment_versions([p for p in self._dtensors if p.grad is not None])

    # What all ranks must agree on

    def on_any_rank(self, flag: Tensor) -> Tensor:
        return sum_over_ranks([flag.float()], [self._mesh_axes])[0] != 0

    def sum_of_squares(self, gradients: Gradients, multiplier: Tensor | None) -> Tensor | None:
        shares = []
        for position, batches in enumerate(self._measuring_batches()):
            indices = self._norm_indices[position]
            own = share(gradients, indices)
            terms = [b.runner.sum_of_squares(share(own, b.indices), multiplier) for b in batches]
            # Every rank sends a number of the same type, whichever gradients it has.
            zero = torch.zeros((), dtype=self._norm_dtype, device=self.params[indices[0]].device)
            own_total = total([term for term in terms if term is not None])
            shares.append(zero if own_total is None else zero + own_total)
        return total(sum_over_ranks(shares, self._norm_axes))

    def _measuring_batches(self) -> list[list[Batch]]:
        members = [[self._local_slots[index] for index in own] for own in self._norm_indices]
        if _is_traced():
            return [traced_batches(slots, None) for slots in members]
        if not self._norm_batches:
            self._norm_batches = [eager_batches(slots, _any, self.backend) for slots in members]
        return self._norm_batches


def _is_traced() -> bool:
    return is_dynamo_compiling() or torch_private.is_intercepted()


def _batches(teams: list[Team], slots: list[Slot], rule: Rule | None) -> list[Batch]:
    return [
        Batch(team.runner([slots[i] for i in team.indices], rule, team.shardings), team.indices)
        for team in teams
    ]


def _any(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
    """Never applied. An elementwise rule is what it takes to get a runner that measures shards."""
    return param - grad, {}
