"""Sums over many tensors, in a fixed order: no atomics, so the same bits on every run."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from static_optim_backends.cuda.device_functions import pointer_to, within
from static_optim_backends.cuda.launch import Kernel
from static_optim_backends.cuda.table import BLOCK, COLUMNS, WARPS, TensorTable

_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@Kernel
@triton.jit(do_not_specialize=["tensors", "blocks", "first_row"])
def _add_blocks(
    bounds: tl.tensor,
    partials: tl.tensor,
    totals: tl.tensor,
    tensors: tl.tensor,
    blocks: tl.tensor,
    first_row: tl.tensor,
) -> None:
    row, tensor = first_row + tl.program_id(0) // tensors, tl.program_id(0) % tensors
    position, end = tl.load(bounds + tensor), tl.load(bounds + tensor + 1)
    total = tl.zeros((4096,), tl.float32)
    while position < end:
        own = position + tl.arange(0, 4096)
        total += tl.load(partials + row * blocks + own, own < end, other=0.0)
        position += 4096
    tl.store(totals + row * tensors + tensor, tl.sum(total))


def add_blocks(table: TensorTable, rows: range) -> None:
    """Add up each tensor's share of some rows of `partials`, into those rows of `totals`."""
    if rows:
        tensors = table.totals.shape[1]
        arguments = table.bounds, table.partials, table.totals, tensors, table.blocks, rows.start
        _add_blocks(len(rows) * tensors, *arguments, warps=16)


@triton.jit
def _squares_of_block(
    grad: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    multiplier: tl.tensor,
    BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    offsets = tl.arange(0, BLOCK)
    place = pointer_to(grad, start, DTYPE, ALIGNED) + offsets
    values = tl.load(place, within(offsets, count, ALIGNED), other=0.0).to(tl.float32) * multiplier
    return tl.sum(values * values)


@Kernel
@triton.jit
def _squares(
    table: tl.tensor,
    grads: tl.tensor,
    owners: tl.tensor,
    multiplier: tl.tensor,
    partials: tl.tensor,
    WIDTH: tl.constexpr,
    NUMEL: tl.constexpr,
    FIRST_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    tensor = tl.load(owners + block)
    row, grad = table + tensor * WIDTH, tl.load(grads + tensor)
    start = (block - tl.load(row + FIRST_BLOCK)) * BLOCK
    count = tl.where(grad == 0, 0, tl.minimum(tl.load(row + NUMEL) - start, BLOCK)).to(tl.int32)
    if (grad % 16 == 0) & (count % 8 == 0):
        total = _squares_of_block(grad, start, count, tl.load(multiplier), BLOCK, DTYPE, True)
    else:
        total = _squares_of_block(grad, start, count, tl.load(multiplier), BLOCK, DTYPE, False)
    tl.store(partials + block, total)


def sum_of_squares(
    table: TensorTable, grads: Tensor, dtype: torch.dtype, multiplier: Tensor
) -> Tensor:
    """Of all the gradients at the addresses `grads`, each times `multiplier`."""
    partials = torch.empty_like(table.partials[0])
    width, columns = len(table.rows) // len(grads), map(COLUMNS.index, ("<numel>", "<first block>"))
    _squares(
        table.blocks,
        *(table.rows, grads, table.owners, multiplier, partials),
        *(width, *columns, BLOCK, _DTYPES[dtype]),
        warps=WARPS,
    )
    return partials.sum()
