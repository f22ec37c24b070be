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
        largest: The shape of the first part, to which the others are padded for sending.
        places: For each dimension, where its indices lie once the padded parts are joined. None
            says that the padding is all at the end.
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
        self.largest = box_shape(self.boxes[0])
        self.places = _places(self.shape, tuple(axis.size for axis in axes), self.dims)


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


@functools.cache
def _places(shape: tuple[int, ...], counts: tuple[int, ...], dims: tuple[int, ...]) -> list[Any]:
    found: list[list[int] | None] = []
    for dim, size in enumerate(shape):
        own = tuple(count for count, cut in zip(counts, dims, strict=True) if cut == dim)
        sizes = [box_shape(box)[0] for box in _boxes((size,), own, (0,) * len(own))]
        places = [part * sizes[0] + i for part, held in enumerate(sizes) for i in range(held)]
        found.append(places if places and places[-1] >= size else None)
    return found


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
    layout = _layout(tensor.shape, tensor.device_mesh, tensor.placements)
    held, expected = tuple(local(tensor).shape), box_shape(layout.box)
    if held != expected:
        raise ValueError(f"this rank's shard has shape {held}, where torch.chunk gives {expected}")
    return layout


def _layout(shape: Sequence[int], mesh: Any, placements: Any) -> Layout:
    if mesh.get_coordinate() is None:
        raise ValueError("this rank is not in its device mesh")
    order = [index for index in _cutting_order(mesh, placements) if mesh.size(index) > 1]
    dims = [placements[index].dim % len(shape) for index in order]
    return Layout(shape, [mesh_axis(mesh, index) for index in order], dims)


def mesh_axis(mesh: Any, index: int) -> Axis:
    group, position = mesh.get_group(index), mesh.get_coordinate()[index]
    return Axis(group, group.group_name, mesh.size(index), position, mesh.device_type)


def _cutting_order(mesh: Any, placements: Any) -> list[int]:
    """The mesh axes that shard the tensor, in the order in which they cut it."""
    order: list[int] = []
    for index, placement in reversed(list(enumerate(placements))):
        if placement.is_replicate():
            continue
        if not hasattr(placement, "dim"):
            raise ValueError(f"it must be sharded or replicated, not {placement}")
        # FSDP over tensor parallelism is "strided": it cuts what the later axes have cut already.
        stride, place = getattr(placement, "split_factor", 1), 0
        while stride > 1 and place < len(order):
            if placements[order[place]].dim == placement.dim:
                stride /= mesh.size(order[place])
            place += 1
        if stride != 1:
            raise ValueError(f"the shards of {placements} are not whole blocks")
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


def placement_across(param: Any) -> Any:
    """For a stack of matrices: the first axis that shards `param` cuts rows, the next columns."""
    kinds, mesh, dims = sys.modules[type(param).__module__], param.device_mesh, [2, 1]
    cuts = [not cut.is_replicate() and mesh.size(i) > 1 for i, cut in enumerate(param.placements)]
    return mesh, tuple(
        kinds.Shard(dims.pop()) if cut and dims else kinds.Replicate() for cut in cuts
    )


def empty_beside(param: Any, placement: Any, shape: tuple[int, ...], dtype: Any) -> Tensor:
    """A DTensor of `shape` with this placement, on the device of `param`."""
    sharded = type(param).from_local(
        torch.empty(box_shape(_layout(shape, *placement).box), dtype=dtype, device=param.device),
        *placement,
        run_check=False,
        shape=torch.Size(shape),
        stride=torch.empty(shape, device="meta").stride(),
    )
    return sharded.to(param.device)  # FSDP may keep it off the mesh's device


def whole_of(tensor: Any) -> Tensor:
    """All of a DTensor, on its mesh's device, since an offloaded one cannot be sent as it lies."""
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if is_dtensor(tensor) else tensor


def copy_between(target: Tensor, source: Any) -> Tensor:
    """`target.copy_(source)` for any two layouts. Only a change of sharding communicates."""
    if placement_of(target) == placement_of(source):
        part = local(source)
    else:
        whole = whole_of(source)
        part = whole.expand(target.shape)[layout_of(target).box]
    local(target).copy_(part)
    return target
