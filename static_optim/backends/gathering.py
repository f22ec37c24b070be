"""Copying many tensors into a pack's rows and back, in a few operators of a compiled graph.

Inductor would write code for each tensor. Inside these operators there are only ATen calls.
"""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from static_optim import torch_private

_SCATTERED = 128  # by one operator: Inductor takes time by the square of this
_WRITES_LISTS = torch.__version__ >= "2.5"  # an operator of ours, in a compiled graph


def gather(tensors: list[Tensor], width: int, dtype: torch.dtype, after: Tensor | None) -> Tensor:
    """A compiler will first launch the work that writes `after`, which then hides this."""
    function = torch.ops.static_optim.gather if is_dynamo_compiling() else _gather
    return function(tensors, width, dtype, after)


def scatter(tensors: list[Tensor], rows: Tensor, starts: list[int]) -> None:
    if not is_dynamo_compiling():
        _scatter(tensors, rows, 0)
    elif _WRITES_LISTS:
        for first in range(0, len(tensors), _SCATTERED):
            torch.ops.static_optim.scatter(tensors[first : first + _SCATTERED], rows, starts[first])
    else:
        for index, tensor in enumerate(tensors):
            tensor.copy_(rows[starts[index] :].reshape(-1)[: tensor.numel()].view(tensor.shape))


def _gather(tensors: list[Tensor], width: int, dtype: torch.dtype, after: Tensor | None) -> Tensor:
    parts = _with_padding(tensors, width)
    flat = torch.cat(parts) if _are_vectors(parts) else torch_private.concatenated(parts)
    return flat.to(dtype, copy=len(parts) == 1).view(-1, width)


def _scatter(tensors: list[Tensor], rows: Tensor, first: int) -> None:
    parts, flat = _with_padding(tensors, rows.shape[1]), rows[first:].reshape(-1)
    if _are_vectors(parts):  # which need no views
        sizes = list(map(Tensor.numel, parts))
        torch.split_with_sizes_copy(flat[: sum(sizes)], sizes, out=parts)
    else:
        torch._foreach_copy_(parts, list(torch_private.split_like(flat, parts)))


def _are_vectors(tensors: list[Tensor]) -> bool:
    return all(tensor.ndim == 1 for tensor in tensors)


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


def _gathered_like(tensors: list[Tensor], width: int, dtype: torch.dtype, after: object) -> Tensor:
    rows = sum((tensor.numel() + width - 1) // width for tensor in tensors)
    return tensors[0].new_empty((rows, width), dtype=dtype)


# `torch.library.custom_op` would walk the lists in Python at each call.
_library = torch.library.Library("static_optim", "FRAGMENT")
_library.define("gather(Tensor[] tensors, int width, ScalarType dtype, Tensor? after) -> Tensor")
_library.define("scatter(Tensor(a!)[] tensors, Tensor rows, int first) -> ()")
_library.impl("gather", _gather, "CompositeExplicitAutograd")
_library.impl("gather", _gathered_like, "Meta")
_library.impl("scatter", torch.no_grad()(_scatter), "CompositeExplicitAutograd")
_library.impl("scatter", lambda tensors, rows, first: None, "Meta")
