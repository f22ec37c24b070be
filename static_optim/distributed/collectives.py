"""All the communication of a step. Dynamo traces every function here."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from static_optim.distributed.layout import Axis, Layout, box_shape


def sum_over_ranks(tensors: list[Tensor], axes: list[tuple[Axis, ...]]) -> list[Tensor]:
    """Sum each tensor along its own mesh axes, with one all-reduce per axis for all of them."""
    totals = list(tensors)
    distinct = {axis.name: axis for own in axes for axis in own}
    for name, axis in distinct.items():
        members = [index for index, own in enumerate(axes) if name in [a.name for a in own]]
        parts = [totals[index] for index in members]
        single = all([part.dtype == torch.float32 for part in parts])  # noqa: C419 (for Dynamo)
        dtype = torch.float32 if single else torch.float64
        packed = torch.cat([part.reshape(-1).to(axis.device_type, dtype) for part in parts])
        dist.all_reduce(packed, group=axis.group)
        for index, total in enumerate(packed.split([part.numel() for part in parts])):
            part = parts[index]
            totals[members[index]] = total.reshape(part.shape).to(part.device, part.dtype)
    return totals


def exchange(rows: Tensor, axes: tuple[Axis, ...]) -> Tensor:
    """Send row `i` to rank `i` of those that `axes` span, and return the row that each sent here.

    Going one axis at a time needs no process group that the mesh lacks.
    """
    grid = rows.to(axes[0].device_type).reshape([axis.size for axis in axes] + [rows.shape[1]])
    for dim, axis in enumerate(axes):
        outgoing = grid.transpose(0, dim).contiguous()
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=axis.group)
        grid = incoming.transpose(0, dim)
    return grid.reshape(rows.shape).to(rows.device)


def as_row(part: Tensor, width: int) -> Tensor:
    return F.pad(part.reshape(-1), (0, width - part.numel()))


def from_row(row: Tensor, shape: tuple[int, ...]) -> Tensor:
    return row[: torch.Size(shape).numel()].reshape(shape)


def assemble(rows: Tensor, layout: Layout) -> Tensor:
    """The whole tensor, from each rank's part as a row."""
    whole = rows.new_empty(layout.shape)
    for rank, box in enumerate(layout.boxes):
        whole[box] = from_row(rows[rank], box_shape(box))
    return whole


def gather(part: Tensor, layout: Layout) -> Tensor:
    """The whole tensor, on every rank."""
    if not layout.axes:
        return part
    rows = as_row(part, layout.largest_part).expand(len(layout.boxes), -1)
    return assemble(exchange(rows, layout.axes), layout)
