"""Sinkhorn's normalisation as `diag(r) U diag(c)`, keeping only `r` and `c` between passes."""

import itertools

import torch
import triton
import triton.language as tl
from torch import Tensor

from static_optim.rules import matrices
from static_optim_backends.cuda.launch import Kernel

MAX_WIDTH = 32768  # a row must fit in one program's registers
TILE = 4096  # elements that a program holds at a time, unless one row is more
PROGRAMS = 1056  # enough to fill a large GPU; each leaves one row of column sums
SHARES = triton.next_power_of_2(PROGRAMS)


@Kernel
@triton.jit(do_not_specialize=["is_first"])
def _normalize_rows(
    matrix: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    column_sums: tl.tensor,
    eps: tl.tensor,
    tau: tl.tensor,
    mean_norm: tl.tensor,
    is_first: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    LAST: tl.constexpr,
) -> None:
    """One row step. It also sums the squares of each column, or writes the result if `LAST`.

    Before the first, `row_scales` holds the rows' norms.
    """
    columns = tl.arange(0, WIDTH)
    column_scale = tl.load(column_scales + columns, columns < width, other=0.0)
    epsilon = tl.load(eps).to(tl.float32)
    faint = tl.load(tau).to(tl.float32) * tl.load(mean_norm)
    squares = tl.zeros((ROWS, WIDTH), tl.float32)
    first = tl.program_id(0).to(tl.int64) * ROWS
    while first < height:
        rows = first + tl.arange(0, ROWS)
        places = matrix + rows[:, None] * width + columns[None, :]
        inside = (rows < height)[:, None] & (columns < width)[None, :]
        row_scale = tl.load(row_scales + rows, rows < height, other=0.0)
        row_scale = tl.where(is_first == 0, row_scale, tl.where(row_scale <= faint, 0.0, 1.0))
        x = tl.load(places, inside, other=0.0).to(tl.float32)
        x = x * row_scale[:, None] * column_scale[None, :]
        factor = 1.0 / (tl.sqrt(tl.sum(x * x, axis=1)) + epsilon)
        x = x * factor[:, None]
        if LAST:
            tl.store(places, x, inside)
        else:
            tl.store(row_scales + rows, row_scale * factor, rows < height)
            squares += x * x
        first += tl.num_programs(0) * ROWS
    if not LAST:
        share = column_sums + tl.program_id(0) * width
        tl.store(share + columns, tl.sum(squares, axis=0), columns < width)


@Kernel
@triton.jit
def _normalize_columns(
    column_scales: tl.tensor,
    column_sums: tl.tensor,
    eps: tl.tensor,
    shares: tl.tensor,
    width: tl.tensor,
    SHARES: tl.constexpr,
) -> None:
    columns, rows = tl.program_id(0) * 8 + tl.arange(0, 8), tl.arange(0, SHARES)
    inside = (rows < shares)[:, None] & (columns < width)[None, :]
    sums = tl.load(column_sums + rows[:, None] * width + columns[None, :], inside, other=0.0)
    norm = tl.sqrt(tl.sum(sums, axis=0)) + tl.load(eps).to(tl.float32)
    scale = tl.load(column_scales + columns, columns < width) / norm
    # A zero column gains 1 / eps each time, and zero times infinity is NaN.
    scale = tl.minimum(scale, 1e37, propagate_nan=tl.PropagateNan.ALL)
    tl.store(column_scales + columns, scale, columns < width)


def balance(stack: Tensor, steps: int, eps: float | Tensor, tau: float | Tensor) -> Tensor:
    """In place, on bfloat16. A tensor among the settings has an entry for each parameter."""
    if stack.shape[-1] > MAX_WIDTH or steps % 2 == 0 or stack.numel() == 0:
        return matrices.balance(stack.float(), steps, eps, tau).bfloat16()
    stack, count = stack.contiguous(), stack.shape[0]
    eps, tau = (
        x if isinstance(x, Tensor) else stack.new_full((count,), x, dtype=torch.float32)
        for x in (eps, tau)
    )
    own = stack.view(count, -1, *stack.shape[-2:])
    for index, position in itertools.product(*map(range, own.shape[:2])):
        _normalize(own[index, position], steps, eps[index], tau[index])
    return stack


def _normalize(matrix: Tensor, steps: int, eps: Tensor, tau: Tensor) -> None:
    height, width = matrix.shape
    row_scales = torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32)
    mean_norm, column_scales = row_scales.mean(), row_scales.new_ones(width)

    padded = 1 << (width - 1).bit_length()
    rows = max(1, TILE // padded)
    # At least 16 rows each, so that the column sums stay small beside the matrix.
    programs = min(PROGRAMS, -(-height // max(rows, 16)))
    column_sums = row_scales.new_empty(programs, width)
    for remaining in range(steps, 0, -2):
        _normalize_rows(
            programs,
            *(matrix, row_scales, column_scales, column_sums, eps, tau, mean_norm),
            *(int(remaining == steps), height, width, rows, padded, remaining == 1),
            warps=min(16, rows * padded // 1024),
        )
        if remaining > 1:
            arguments = column_scales, column_sums, eps, programs, width, SHARES
            _normalize_columns(-(-width // 8), *arguments, warps=8)
