"""Copying many tensors into a pack's rows and back, in a few operators of a compiled graph.

Inductor would write code for each tensor. Inside these operators there are only ATen calls.
"""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from static_optim import torch_private
from static_optim.program.graph import Program
from static_optim.program.packs import Pack
from static_optim.program.streams import is_capturing
from static_optim.rules.primitives import primitive

_SCATTERED = 128  # by one operator: Inductor takes time by the square of this
_LARGE = 2**19  # elements, whose copy takes longer than the host needs for a view
_FEW = 3  # tensors, for which an operator of ours saves nothing


def gather(tensors: list[Tensor], pack: Pack, dtype: torch.dtype) -> Tensor:
    if is_dynamo_compiling() and pack.rows == 1 and pack.filled is None:
        return tensors[0].to(dtype).reshape(1, -1)
    function = torch.ops.static_optim.gather if is_dynamo_compiling() else _gather
    return function(tensors, pack.width, dtype, pack.filled is not None, pack.are_vectors)


def scatter(tensors: list[Tensor], rows: Tensor, pack: Pack) -> None:
    form = pack.filled is not None, pack.are_vectors
    if not is_dynamo_compiling():
        _scatter(tensors, rows, 0, *form)
    elif torch_private.can_write_lists("scatter_"):
        for first in range(0, len(tensors), _SCATTERED):
            own = tensors[first : first + _SCATTERED]
            torch.ops.static_optim.scatter_(own, rows, pack.starts[first], *form)
    else:
        for index, tensor in enumerate(tensors):
            tensor.copy_(
                rows[pack.starts[index] :].reshape(-1)[: tensor.numel()].view(tensor.shape)
            )


def must_write_apart(program: Program, device: torch.device) -> bool:
    """Inductor's C++ backend may crash if it fuses a write into a rule's loop over rows."""
    return device.type == "cpu" and not program.any_shape


def write_apart(target: Tensor, value: Tensor) -> None:
    """A `copy_` that Inductor fuses with nothing."""
    if is_dynamo_compiling() and torch_private.can_write_lists("scatter_"):
        row = value.to(target.dtype).expand(target.shape).reshape(1, target.numel())
        torch.ops.static_optim.scatter_([target], row, 0, False, False)
    else:
        target.copy_(value)


def stack(tensors: list[Tensor]) -> Tensor:
    first = tensors[0]
    function = torch.ops.static_optim.gather if is_dynamo_compiling() else _gather
    return function(tensors, first.numel(), first.dtype, False, False).view(-1, *first.shape)


def zero(tensors: list[Tensor]) -> None:
    # Another device's compiler may not take our operators.
    is_worth_it = len(tensors) > _FEW and tensors[0].device.type in ("cpu", "cuda")
    if is_dynamo_compiling() and is_worth_it and torch_private.can_write_lists("zero_"):
        for first in range(0, len(tensors), _SCATTERED):
            torch.ops.static_optim.zero_(tensors[first : first + _SCATTERED])
    else:
        for tensor in tensors:
            tensor.zero_()


@primitive
def separate_rows(table: Tensor) -> list[Tensor]:
    """Each row in memory of its own, so that Inductor compiles one kernel for all their readers.

    It would compile one for each offset into the table.
    """
    if len(table) <= _FEW or table.dtype == torch.bool:
        return list(table.unbind())
    return torch.ops.static_optim.separate_rows(table.contiguous())


def _zero(tensors: list[Tensor]) -> None:
    torch._foreach_zero_(tensors)


def _separate_rows(table: Tensor) -> list[Tensor]:
    return list(torch._foreach_mul(table.unbind(), 1))  # in one launch


def _gather(
    tensors: list[Tensor], width: int, dtype: torch.dtype, pads: bool, vectors: bool
) -> Tensor:
    parts = _with_padding(tensors, width) if pads else tensors
    # On a GPU, `cat` moves tensors of unequal sizes at a third of the speed.
    if not vectors and len(sizes := set(map(Tensor.numel, parts))) > 1 and max(sizes) > _LARGE:
        flat = parts[0].new_empty(sum(map(Tensor.numel, parts)), dtype=dtype)
        torch._foreach_copy_(list(torch_private.split_like(flat, parts)), parts)
        return flat.view(-1, width)
    flat = torch.cat(parts) if vectors else torch_private.concatenated(parts)
    return flat.to(dtype, copy=len(parts) == 1).view(-1, width)


def _scatter(tensors: list[Tensor], rows: Tensor, first: int, pads: bool, vectors: bool) -> None:
    parts, flat = (
        _with_padding(tensors, rows.shape[1]) if pads else tensors,
        rows[first:].reshape(-1),
    )
    # Vectors need no views, but that operator pins host memory, which a CUDA graph may forbid.
    if vectors and not is_capturing(rows.device):
        sizes = list(map(Tensor.numel, parts))
        torch.split_with_sizes_copy(flat[: sum(sizes)], sizes, out=parts)
    else:
        torch._foreach_copy_(parts, list(torch_private.split_like(flat, parts)))


def _with_padding(tensors: list[Tensor], width: int) -> list[Tensor]:
    parts: list[Tensor] = []
    paddings: dict[int, Tensor] = {}
    for tensor in tensors:
        parts.append(tensor)
        if missing := -tensor.numel() % width:
            if missing not in paddings:
                paddings[missing] = tensor.new_ones(missing)
            parts.append(paddings[missing])
    return parts


def _gathered_like(tensors: list[Tensor], width: int, dtype: torch.dtype, *form: bool) -> Tensor:
    rows = sum((tensor.numel() + width - 1) // width for tensor in tensors)
    return tensors[0].new_empty((rows, width), dtype=dtype)


# `torch.library.custom_op` would walk the lists in Python at each call.
_library = torch.library.Library("static_optim", "FRAGMENT")
_library.define(
    "gather(Tensor[] tensors, int width, ScalarType dtype, bool pads, bool vectors) -> Tensor"
)
_library.define(
    "scatter_(Tensor(a!)[] tensors, Tensor rows, int first, bool pads, bool vectors) -> ()"
)
_library.define("separate_rows(Tensor table) -> Tensor[]")
_library.define("zero_(Tensor(a!)[] tensors) -> ()")
_library.impl("zero_", _zero, "CompositeExplicitAutograd")
_library.impl("zero_", lambda tensors: None, "Meta")
_library.impl("separate_rows", _separate_rows, "CompositeExplicitAutograd")
_library.impl("separate_rows", lambda table: [row.clone() for row in table.unbind()], "Meta")
_library.impl("gather", _gather, "CompositeExplicitAutograd")
_library.impl("gather", _gathered_like, "Meta")
_library.impl("scatter_", torch.no_grad()(_scatter), "CompositeExplicitAutograd")
_library.impl("scatter_", lambda *arguments: None, "Meta")
