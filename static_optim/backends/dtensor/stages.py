"""Sums over the ranks that hold different parameters, as the stages of a pipeline do."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from static_optim.backends.dtensor.collectives import sum_over_ranks
from static_optim.backends.dtensor.layout import Axis, is_dtensor
from static_optim.program.graph import Kind, Meeting, Node, Program, Unsupported
from static_optim.program.meetings import Offer, add_up, sum_of
from static_optim.program.slots import Slot
from static_optim.program.streams import on_device
from static_optim.program.tracing import trace


def axis_of(group: "dist.ProcessGroup", slots: list[Slot], device: torch.device) -> Axis | None:
    """The group as an axis, once its ranks have agreed that they can join each other's sums."""
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"expected a process group that this rank is in, got {group!r}")
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"only CPUs and GPUs can span ranks, and the parameters are on {device}")
    ranks, rank = set(dist.get_process_group_ranks(group)), dist.get_rank()
    meshes = {slot.param.device_mesh for slot in slots if is_dtensor(slot.param)}  # type: ignore[attr-defined]
    overlaps = any(ranks & set(mesh.mesh.flatten().tolist()) != {rank} for mesh in meshes)
    needs = {(slot.algorithm.__name__, totals_of(slot), slot.shared) for slot in slots}
    own = sorted(need for need in needs if any(need[1:]))
    found: list[Any] = [None] * len(ranks)
    with on_device(device):
        dist.all_gather_object(found, (own, overlaps), group)
    if any(overlap for _, overlap in found):
        raise ValueError(
            "some ranks of this process group share a mesh, whose shards are summed already. Name "
            "the group that has one rank of each pipeline stage"
        )
    if any(theirs != own for theirs, _ in found):
        names = sorted({name for theirs, _ in found for name, *_ in theirs})
        raise ValueError(
            f"{names} take sums over all parameters, so every rank must have some of theirs"
        )
    kind = next((mesh.device_type for mesh in meshes), device.type)
    return (
        Axis(group, group.group_name, len(ranks), dist.get_rank(group), kind)
        if len(ranks) > 1
        else None
    )


def totals_of(slot: Slot) -> int:
    try:
        return sum(node.op.settle is add_up for node in trace(slot).of_kind(Kind.MEETING))
    except Unsupported:
        return 0


def summed(value: Tensor, axis: Axis) -> Tensor:
    """In float64, so that ranks whose parameters have other dtypes send the same."""
    return sum_over_ranks([value.double()], [(axis,)])[0].to(value.dtype)


def of_active_ranks(values: Tensor, is_active: bool, axis: Axis) -> Tensor:
    """The values that all active ranks hold, or this rank's own if none is active."""
    offered = values.double() if is_active else torch.full_like(values.double(), -torch.inf)
    found = sum_over_ranks([offered], [(axis,)], "MAX")[0].to(values.dtype)
    return torch.where(found == -torch.inf, values, found)


@functools.lru_cache(maxsize=1024)
def with_totals_across(program: Program, axis: Axis) -> Program:
    def rewrite(node: Node, new: Callable[[Node], Node]) -> Node:
        if node.kind is not Kind.MEETING or node.op.settle is not add_up:
            return node.over(new)
        return node.over(new, op=Meeting(_add_up_across, axis, node.op.epoch, spans_ranks=True))

    has_totals = any(node.op.settle is add_up for node in program.of_kind(Kind.MEETING))
    return program.rewritten(rewrite) if has_totals else program


def _add_up_across(offers: list[Offer]) -> list[Tensor]:
    """A rank that has no gradients in this step comes with no slots, and offers 0."""
    whole = summed(sum_of([stack.sum() for _, stack, _ in offers]), offers[0][2]).reshape(1)
    return [whole.to(stack.device, stack.dtype).expand(len(slots)) for slots, stack, _ in offers]
