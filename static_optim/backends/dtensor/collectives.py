"""All the communication of a step. Dynamo traces every function here."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from static_optim.backends.dtensor.layout import Axis, Layout, box_shape


def sum_over_ranks(
    tensors: list[Tensor], axes: list[tuple[Axis, ...]], op: str = "SUM"
) -> list[Tensor]:
    """Reduce each tensor along its own mesh axes, with one all-reduce per axis for all of them."""
    totals = list(tensors)
    distinct = {axis.name: axis for own in axes for axis in own}
    for name, axis in distinct.items():
        members = [index for index, own in enumerate(axes) if name in [a.name for a in own]]
        parts = [totals[index] for index in members]
        single = all([part.dtype == torch.float32 for part in parts])  # noqa: C419 (for Dynamo)
        dtype = torch.float32 if single else torch.float64
        device = _device_for(axis, parts)
        packed = torch.cat([part.reshape(-1).to(device, dtype) for part in parts])
        dist.all_reduce(packed, op=getattr(dist.ReduceOp, op), group=axis.group)
        for index, total in enumerate(packed.split([part.numel() for part in parts])):
            part = parts[index]
            totals[members[index]] = total.reshape(part.shape).to(part.device, part.dtype)
    return totals


def exchange(rows: Tensor, axes: tuple[Axis, ...]) -> Tensor:
    """Send row `i` to rank `i` of those that `axes` span, and return the row that each sent here.

    Going one axis at a time needs no process group that the mesh lacks.
    """
    grid = rows.to(_device_for(axes[0], [rows])).reshape(
        [axis.size for axis in axes] + [rows.shape[1]]
    )
    for dim, axis in enumerate(axes):
        outgoing = grid.transpose(0, dim).contiguous()
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=axis.group)
        grid = incoming.transpose(0, dim)
    return grid.reshape(rows.shape).to(rows.device)


def gather(parts: Tensor, layout: Layout) -> Tensor:
    """A stack of whole tensors on every rank, from the stack of this rank's parts."""
    if not layout.axes:
        return parts
    rows = padded(parts, layout).reshape(1, -1).expand(len(layout.boxes), -1)
    sizes = [axis.size for axis in layout.axes]
    received = exchange(rows, layout.axes).reshape(len(layout.boxes), parts.shape[0], -1)
    return joined(received.transpose(0, 1).reshape(parts.shape[0], *sizes, -1), layout, layout.axes)


class Deal:
    """Which rank gets each of `count` tensors: each gets a run of them, and some may get none.

    Attributes:
        own: The run of this rank.
        counts: For each axis, how many of the tensors that have come so far go to each rank on it.
    """

    def __init__(self, count: int, axes: tuple[Axis, ...]) -> None:
        ranks = math.prod([axis.size for axis in axes])
        span, first, self.axes = ranks * -(-count // ranks), 0, axes
        self.counts: list[list[int]] = []
        for axis in axes:
            span //= axis.size
            full, rest = count // span, count % span
            self.counts.append(([span] * full + [rest] + [0] * axis.size)[: axis.size])
            first, count = first + span * axis.position, self.counts[-1][axis.position]
        self.own = slice(first, first + count)

    def to_owners(self, rows: Tensor) -> Tensor:
        """From this rank's row for each tensor, to (own tensors, *sizes of the axes, width)."""
        grid = rows.to(_device_for(self.axes[0], [rows]))
        for index, axis in enumerate(self.axes):
            kept = self.counts[index][axis.position]
            grid = _sent(grid, self.counts[index], [kept] * axis.size, axis)
            grid = grid.reshape(axis.size, kept, *grid.shape[1:]).movedim(0, index + 1)
        return grid.to(rows.device)

    def from_owners(self, grid: Tensor) -> Tensor:
        """The inverse of `to_owners`."""
        device, grid = grid.device, grid.to(_device_for(self.axes[0], [grid]))
        for index in reversed(range(len(self.axes))):
            axis, outgoing = self.axes[index], grid.movedim(index + 1, 0).flatten(0, 1)
            grid = _sent(outgoing, [grid.shape[0]] * axis.size, self.counts[index], axis)
        return grid.to(device)


def _sent(rows: Tensor, going: list[int], coming: list[int], axis: Axis) -> Tensor:
    incoming = rows.new_empty((sum(coming), *rows.shape[1:]))
    dist.all_to_all_single(incoming, rows.contiguous(), coming, going, group=axis.group)
    return incoming


def on_owners(function: Any, layout: Layout, parts: Tensor, *args: Any) -> Tensor:
    """`function` of a stack of whole tensors. Each rank receives, and works on, its share of them.

    Any other tensor among `args` has an entry for each of the stack's, and is whole.
    """
    deal = Deal(parts.shape[0], layout.axes)
    grid = deal.to_owners(padded(parts, layout))
    if grid.shape[0] > 0:
        others = [each[deal.own] if isinstance(each, Tensor) else each for each in args]
        result = function(joined(grid, layout, layout.axes), *others)
        grid = parted(result.to(grid.dtype), layout, layout.axes)
    return unpadded(deal.from_owners(grid), layout)


def in_shares(function: Any, axes: tuple[Axis, ...], *args: Any) -> Any:
    """`function` of stacks that these ranks all hold. Each does its share, and gathers the rest."""
    count = args[0].shape[0]
    span = Layout((count,), axes, (0,) * len(axes)).box[0]
    # A rank with no share takes the first, to learn the result's type while it waits.
    taken = span if span.stop > span.start else slice(0, 1)
    results = function(*[each[taken] if isinstance(each, Tensor) else each for each in args])

    def whole(share: Tensor) -> Tensor:
        layout = Layout((count, *share.shape[1:]), axes, (0,) * len(axes))
        return gather(share[None, : span.stop - span.start], layout)[0]

    return (
        tuple([whole(each) for each in results]) if isinstance(results, tuple) else whole(results)
    )


def _device_for(axis: Axis, tensors: list[Tensor]) -> torch.device | str:
    """Their own, unless they are offloaded from the mesh's devices."""
    own = [tensor.device for tensor in tensors if tensor.device.type == axis.device_type]
    return own[0] if len(own) > 0 else axis.device_type


# Between whole tensors and their parts, in a number of operators that does not follow the ranks


def padded(parts: Tensor, layout: Layout) -> Tensor:
    """A row for each of this rank's parts, as wide as any rank's."""
    return _padded_to(parts, layout.largest).reshape(parts.shape[0], math.prod(layout.largest))


def unpadded(rows: Tensor, layout: Layout) -> Tensor:
    return _narrowed_to(rows.reshape(rows.shape[0], *layout.largest), box_shape(layout.box))


def joined(grid: Tensor, layout: Layout, axes: tuple[Axis, ...]) -> Tensor:
    """Whole tensors, from (tensors, *sizes of `axes`, width). The axes may be in any order."""
    order, sizes = _arrangement(layout, axes)
    whole = grid.reshape(*grid.shape[:-1], *layout.largest).permute(order)
    whole = whole.reshape(grid.shape[0], *sizes)
    for dim, places in enumerate(layout.places):
        if places is not None:
            whole = whole.index_select(dim + 1, torch.tensor(places, device=whole.device))
    return _narrowed_to(whole, layout.shape).contiguous()


def parted(whole: Tensor, layout: Layout, axes: tuple[Axis, ...]) -> Tensor:
    """The inverse of `joined`."""
    order, sizes = _arrangement(layout, axes)
    for dim, places in enumerate(layout.places):
        if places is not None:
            spread = whole.new_zeros(*whole.shape[: dim + 1], sizes[dim], *whole.shape[dim + 2 :])
            whole = spread.index_copy(dim + 1, torch.tensor(places, device=whole.device), whole)
    counts = [whole.shape[0], *[axis.size for axis in axes]]
    shape = [*counts, *layout.largest]
    grid = _padded_to(whole, sizes).reshape([shape[dim] for dim in order])
    back = [order.index(dim) for dim in range(len(order))]
    return grid.permute(back).reshape(*counts, math.prod(layout.largest))


def _arrangement(layout: Layout, axes: tuple[Axis, ...]) -> tuple[list[int], list[int]]:
    """The order that puts each axis before the dimension that it cuts, and the padded shape."""
    names, order, sizes = [axis.name for axis in axes], [0], []
    for dim, size in enumerate(layout.largest):
        cutting = [axis for index, axis in enumerate(layout.axes) if layout.dims[index] == dim]
        order += [1 + names.index(axis.name) for axis in cutting] + [1 + len(axes) + dim]
        sizes.append(size * math.prod([axis.size for axis in cutting]))
    return order, sizes


def _padded_to(stack: Tensor, shape: Sequence[int]) -> Tensor:
    missing = [size - stack.shape[dim + 1] for dim, size in enumerate(shape)]
    widths = [width for extra in reversed(missing) for width in (0, extra)]
    return F.pad(stack, widths) if sum(missing) > 0 else stack


def _narrowed_to(stack: Tensor, shape: Sequence[int]) -> Tensor:
    return stack[(slice(None), *[slice(0, size) for size in shape])]
