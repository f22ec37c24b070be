"""Copying many tensors into a pack's rows and back, each as one operator of a compiled graph.

Inductor would write code for each tensor. Inside these operators there are only ATen calls.
"""

import functools

import torch
from torch import Tensor

from static_optim import torch_private


def gather(tensors: list[Tensor], width: int, dtype: torch.dtype) -> Tensor:
    parts = _with_padding(tensors, width)
    flat = torch_private.concatenated(parts)
    return flat.to(dtype, copy=len(parts) == 1).view(-1, width)


def scatter(tensors: list[Tensor], rows: Tensor, first: int) -> None:
    parts = _with_padding(tensors, rows.shape[1])
    torch._foreach_copy_(parts, list(torch_private.split_like(rows[first:].reshape(-1), parts)))


def _with_padding(tensors: list[Tensor], width: int) -> list[Tensor]:
    parts, padding = [], functools.cache(tensors[0].new_ones)
    for tensor in tensors:
        parts.append(tensor)
        if missing := -tensor.numel() % width:
            parts.append(padding(missing))
    return parts


def _gathered_like(tensors: list[Tensor], width: int, dtype: torch.dtype) -> Tensor:
    rows = sum((tensor.numel() + width - 1) // width for tensor in tensors)
    return tensors[0].new_empty((rows, width), dtype=dtype)


# `torch.library.custom_op` would walk the lists in Python at each call.
_library = torch.library.Library("static_optim", "FRAGMENT")
_library.define("gather(Tensor[] tensors, int width, ScalarType dtype) -> Tensor")
_library.define("scatter(Tensor(a!)[] tensors, Tensor rows, int first) -> ()")
for _name, _real, _fake in (
    ("gather", gather, _gathered_like),
    ("scatter", scatter, lambda tensors, rows, first: None),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    _library.impl(_name, _fake, "Meta")
