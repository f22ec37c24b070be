"""Seeing a tensor as a stack of matrices, and sizing a step for their shape."""

import math
from collections.abc import Sequence

LR_ADJUSTMENTS = (None, "original", "match_rms_adamw", "cerebras")
INTERLEAVED = "interleaved"  # a stack of shape (rows, count, columns)


def matrix_shape(
    shape: Sequence[int], stacked: bool | str | None, heads: int
) -> tuple[int, int, int]:
    """`(count, rows, columns)` of the matrices in a tensor."""
    if stacked == INTERLEAVED:
        return shape[1] * heads, shape[0] // heads, shape[2]
    if stacked:
        return math.prod(shape[:-2]) * heads, shape[-2] // heads, shape[-1]
    return heads, shape[0] // heads, math.prod(shape[1:])


def lr_adjustment(rows: int, columns: int, kind: str | None = None) -> float:
    """The factor that gives orthogonal updates of different shapes a like size per element."""
    if kind in ("match_rms_adamw", "cerebras"):
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))
