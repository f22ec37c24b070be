"""Sinkhorn's normalisation as `diag(r) U diag(c)`, keeping only `r` and `c` between passes."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from static_optim.engine.slots import Slot, Unsupported
from static_optim.rules.algorithm import Update
from static_optim_backends.cuda.launch import Kernel
from static_optim_backends.cuda.staged import MomentumRunner

MAX_WIDTH = 32768  # a row must fit in one program's registers
TILE = 4096  # elements that a program holds at a time, unless one row is more
PROGRAMS = 1056  # enough to fill a large GPU; each leaves one row of column sums


@Kernel
@triton.jit
def _normalize_rows(
    matrix: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    column_sums: tl.tensor,
    eps: tl.tensor,
    correction: tl.tensor,
    gain: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    LAST: tl.constexpr,
) -> None:
    """One row step. It also sums the squares of each column, or writes the result if `LAST`."""
    columns = tl.arange(0, WIDTH)
    column_scale = tl.load(column_scales + columns, columns < width, other=0.0)
    epsilon = tl.load(eps).to(tl.float32)
    gain = gain * tl.load(correction).to(tl.float32)
    squares = tl.zeros((ROWS, WIDTH), tl.float32)
    first = tl.program_id(0).to(tl.int64) * ROWS
    while first < height:
        rows = first + tl.arange(0, ROWS)
        places = matrix + rows[:, None] * width + columns[None, :]
        inside = (rows < height)[:, None] & (columns < width)[None, :]
        row_scale = tl.load(row_scales + rows, rows < height, other=0.0)
        x = tl.load(places, inside, other=0.0).to(tl.float32)
        x = x * row_scale[:, None] * column_scale[None, :]
        factor = 1.0 / (tl.sqrt(tl.sum(x * x, axis=1)) + epsilon)
        x = x * factor[:, None]
        if LAST:
            tl.store(places, x * gain, inside)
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


class SinkhornRunner(MomentumRunner):
    @staticmethod
    def matrices_of(slot: Slot) -> tuple[int, int, int]:
        rows, columns = slot.param.shape
        if not slot.param.is_contiguous():
            raise Unsupported("its rows are not contiguous")
        if columns > MAX_WIDTH:
            raise Unsupported(f"its rows are longer than {MAX_WIDTH}")
        return 1, rows, columns

    def transform(self, directions: Tensor, slots: list[Slot]) -> Update:
        for matrix, slot in zip(directions, slots, strict=True):
            _normalize(matrix, slot)
        return directions, {}


def _normalize(matrix: Tensor, slot: Slot) -> None:
    eps, tau, correction = map(slot.mirror.cell, ("eps", "tau", "correction"))
    height, width = matrix.shape
    norms = torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32)
    row_scales = (norms <= tau * norms.mean()).logical_not().float()
    column_scales = norms.new_ones(width)

    padded = triton.next_power_of_2(width)
    rows = max(1, TILE // padded)
    # At least 16 rows each, so that the column sums stay small beside the matrix.
    programs = min(PROGRAMS, triton.cdiv(height, max(rows, 16)))
    column_sums = norms.new_empty(programs, width)
    shares = triton.next_power_of_2(PROGRAMS)
    for remaining in range(slot.mirror.constants["steps"], 0, -2):
        _normalize_rows(
            programs,
            *(matrix, row_scales, column_scales, column_sums, eps, correction, math.sqrt(width)),
            *(height, width, rows, padded, remaining == 1),
            warps=min(16, rows * padded // 1024),
        )
        if remaining > 1:
            arguments = column_scales, column_sums, eps, programs, width, shares
            _normalize_columns(-(-width // 8), *arguments, warps=8)
