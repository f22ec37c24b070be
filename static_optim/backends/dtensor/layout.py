"""Which part of a tensor each rank holds.

DTensor has moved between releases and is slow to import, so it is known here by its methods. This
is the only module that touches private names of torch.distributed.
"""

import functools
import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Axis:
    """One axis of a device mesh, as this rank sees it."""

    group: Any  # the ProcessGroup of the ranks along it
    name: str  # of the group, which meshes share with their slices
    size: int
    position: int
    device_type: str


class Layout:
    """A tensor's whole shape, and how mesh axes cut it up. An ordinary tensor has no axes.

    Attributes:
        dims: The dimension that each axis cuts, after the axes before it have made their cuts.
        boxes: The part of each rank that the axes span, the last axis counting fastest.
        rank: This rank's index in `boxes`.
    """

    def __init__(
        self, shape: Sequence[int], axes: Sequence[Axis] = (), dims: Sequence[int] = ()
    ) -> None:
        self.shape, self.axes, self.dims = tuple(shape), tuple(axes), tuple(dims)
        self.boxes = _boxes(self.shape, tuple(axis.size for axis in axes), self.dims)
        self.rank = 0
        for axis in axes:
            self.rank = self.rank * axis.size + axis.position
        self.box = self.boxes[self.rank]
        self.largest_part = math.prod(box_shape(self.boxes[0]))


@functools.cache
def _boxes(shape: tuple[int, ...], counts: tuple[int, ...], dims: tuple[int, ...]) -> list[Box]:
    boxes = []
    for positions in itertools.product(*map(range, counts)):
        spans = [range(size) for size in shape]
        for count, dim, position in zip(counts, dims, positions, strict=True):
            chunk = -(-len(spans[dim]) // count)  # as torch.chunk cuts: the last may be empty
            spans[dim] = spans[dim][position * chunk : (position + 1) * chunk]
        boxes.append(tuple(slice(span.start, span.stop) for span in spans))
    return boxes


def is_dtensor(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and hasattr(type(tensor), "device_mesh")


def is_flat_parameter(param: Tensor) -> bool:
    """Whether the first FSDP holds it."""
    return getattr(param, "_fsdp_flattened", False)


def hidden_sharder(param: Tensor) -> str | None:
    """The library, if any, that has cut it into ordinary tensors, which tell no layout."""
    if is_flat_parameter(param):
        return "FullyShardedDataParallel"
    if getattr(param, "_is_sharded", False):
        return "XlaFullyShardedDataParallel"
    return "DeepSpeed" if hasattr(param, "ds_id") else None


def local(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, not a copy. Any other tensor is returned as it is."""
    if not torch.compiler.is_dynamo_compiling():
        # Private, but `to_local` makes a new view of a parameter's on every call.
        return getattr(tensor, "_local_tensor", tensor)
    with torch.no_grad():
        return tensor.to_local() if is_dtensor(tensor) else tensor


def placement_of(tensor: Any) -> Any:
    """Equal for tensors that are spread over the ranks alike."""
    return (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None


def layout_of(tensor: Any) -> Layout:
    """The tensor's layout, or `ValueError` if it cannot be updated where it lies."""
    if not is_dtensor(tensor):
        return Layout(tensor.shape)
    mesh = tensor.device_mesh
    if mesh.get_coordinate() is None:
        raise ValueError("this rank is not in its device mesh")
    order = [index for index in _cutting_order(tensor) if mesh.size(index) > 1]
    layout = Layout(
        tensor.shape,
        axes=[mesh_axis(mesh, index) for index in order],
        dims=[tensor.placements[index].dim % tensor.ndim for index in order],
    )
    held, expected = tuple(local(tensor).shape), box_shape(layout.box)
    if held != expected:
        raise ValueError(f"this rank's shard has shape {held}, where torch.chunk gives {expected}")
    return layout


def mesh_axis(mesh: Any, index: int) -> Axis:
    group, position = mesh.get_group(index), mesh.get_coordinate()[index]
    return Axis(group, group.group_name, mesh.size(index), position, mesh.device_type)


def _cutting_order(tensor: Any) -> list[int]:
    """The mesh axes that shard the tensor, in the order in which they cut it."""
    order: list[int] = []
    for index, placement in reversed(list(enumerate(tensor.placements))):
        if placement.is_replicate():
            continue
        if not hasattr(placement, "dim"):
            raise ValueError(f"it must be sharded or replicated, not {placement}")
        # FSDP over tensor parallelism is "strided": it cuts what the later axes have cut already.
        stride, place = getattr(placement, "split_factor", 1), 0
        while stride > 1 and place < len(order):
            if tensor.placements[order[place]].dim == placement.dim:
                stride /= tensor.device_mesh.size(order[place])
            place += 1
        if stride != 1:
            raise ValueError(f"the shards of {tensor.placements} are not whole blocks")
        order.insert(place, index)
    return order


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple([span.stop - span.start for span in box])


def keeps_runs_whole(param: Any, run: int) -> bool:
    """Whether each rank holds, of each row, whole runs of so many elements, and as many."""
    cuts = [
        (cut.dim, size)
        for cut, size in zip(param.placements, param.device_mesh.shape, strict=True)
        if not cut.is_replicate()
    ]
    across = math.prod(size for dim, size in cuts if dim == 1)
    is_even = param.ndim > 1 and param.shape[1] % across == 0
    return (
        is_even
        and {dim for dim, _ in cuts} <= {0, 1}
        and math.prod(param.shape[1:]) % (run * across) == 0
    )


def placement_beside(param: Any, dims: set[int]) -> Any:
    """Sharded like `param` in these dimensions, and in no others."""
    replicate = sys.modules[type(param).__module__].Replicate()
    return param.device_mesh, tuple(
        cut if cut.is_replicate() or cut.dim % param.ndim in dims else replicate
        for cut in param.placements
    )


def empty_beside(
    param: Any, dims: set[int], shape: tuple[int, ...], dtype: torch.dtype | None
) -> Tensor:
    """A DTensor of `shape`, placed by `placement_beside`."""
    whole = layout_of(param)
    cuts = [(axis, dim) for axis, dim in zip(whole.axes, whole.dims, strict=True) if dim in dims]
    part = box_shape(Layout(shape, [axis for axis, _ in cuts], [dim for _, dim in cuts]).box)
    sharded = type(param).from_local(
        torch.empty(part, dtype=dtype, device=param.device),
        *placement_beside(param, dims),
        run_check=False,
        shape=torch.Size(shape),
        stride=torch.empty(shape, device="meta").stride(),
    )
    return sharded.to(param.device)  # FSDP may keep it off the mesh's device


def copy_between(target: Tensor, source: Any) -> Tensor:
    """`target.copy_(source)` for any two layouts. Only a change of sharding communicates."""
    if placement_of(target) == placement_of(source):
        part = local(source)
    else:
        whole = source.full_tensor() if is_dtensor(source) else source
        part = whole.expand(target.shape)[layout_of(target).box]
    local(target).copy_(part)
    return target
