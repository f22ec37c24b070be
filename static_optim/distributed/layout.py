"""Which part of a tensor each rank holds.

DTensor has moved between releases and is slow to import, so it is known here by its methods.
"""

import itertools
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
    size: int
    position: int
    device_type: str


@dataclass(frozen=True)
class Layout:
    """A tensor's whole shape, and the mesh axes that cut it up. An ordinary tensor has none."""

    shape: tuple[int, ...]
    axes: tuple[Axis, ...] = ()
    dims: tuple[int, ...] = ()  # the dimension that each axis cuts, after the axes before it

    def box(self, positions: Sequence[int] | None = None) -> Box:
        """The part held by the rank at `positions` along the axes, by default this rank."""
        if positions is None:
            positions = [axis.position for axis in self.axes]
        spans = [range(size) for size in self.shape]
        for axis, dim, position in zip(self.axes, self.dims, positions, strict=True):
            chunk = -(-len(spans[dim]) // axis.size)  # as torch.chunk: the last may be empty
            spans[dim] = spans[dim][position * chunk : (position + 1) * chunk]
        return tuple(slice(span.start, span.stop) for span in spans)

    def boxes(self) -> list[Box]:
        """Every rank's part, with the last axis counting fastest."""
        return [self.box(at) for at in itertools.product(*(range(a.size) for a in self.axes))]


def is_dtensor(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and hasattr(type(tensor), "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, not a copy. Any other tensor is returned as it is."""
    if not is_dtensor(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()  # type: ignore[attr-defined]


def placement_of(tensor: Any) -> Any:
    """Equal for tensors that are spread over the ranks alike."""
    return (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None


def layout_of(tensor: Any) -> Layout:
    """The tensor's layout, or `ValueError` if it cannot be updated where it lies."""
    if not is_dtensor(tensor):
        return Layout(tuple(tensor.shape))
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise ValueError("this rank is not in its device mesh")
    cuts = [
        (
            Axis(mesh.get_group(index), mesh.size(index), coordinate[index], mesh.device_type),
            tensor.placements[index].dim % tensor.ndim,
        )
        for index in _cutting_order(tensor)
        if mesh.size(index) > 1
    ]
    axes, dims = zip(*cuts, strict=True) if cuts else ((), ())
    layout = Layout(tuple(tensor.shape), axes, dims)
    held, expected = tuple(local(tensor).shape), box_shape(layout.box())
    if held != expected and not (0 in held and 0 in expected):
        raise ValueError(f"this rank's shard has shape {held}, where torch.chunk gives {expected}")
    return layout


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
    return tuple(span.stop - span.start for span in box)


def empty_beside(param: Any, shape: tuple[int, ...], dtype: torch.dtype | None) -> Tensor:
    """A DTensor that broadcasts against `param`, sharded wherever it has the parameter's size."""
    from torch.distributed.tensor.placement_types import Replicate

    kept = [size == whole for size, whole in zip(shape, param.shape, strict=True)]
    part = [held if keep else 1 for held, keep in zip(local(param).shape, kept, strict=True)]
    placements = [p if p.is_replicate() or kept[p.dim] else Replicate() for p in param.placements]
    sharded = type(param).from_local(
        torch.empty(part, dtype=dtype, device=param.device),
        param.device_mesh,
        placements,
        run_check=False,
        shape=torch.Size(shape),
        stride=torch.empty(shape, device="meta").stride(),
    )
    return sharded.to(param.device)  # FSDP may keep it off the mesh's device


def copy_between(target: Tensor, source: Any) -> None:
    """`target.copy_(source)` for any two layouts. Only a change of sharding communicates."""
    if placement_of(target) == placement_of(source):
        part = local(source)
    else:
        whole = source.full_tensor() if is_dtensor(source) else source
        part = whole.expand(target.shape)[layout_of(target).box()]
    if part.numel() > 0:
        local(target).copy_(part)
