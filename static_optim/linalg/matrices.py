"""Seeing a tensor as a stack of matrices, and sizing a step for their shape."""

import math
from collections.abc import Sequence

LR_ADJUSTMENTS = (None, "original", "match_rms_adamw")


def matrix_shape(shape: Sequence[int], stacked: bool | None, heads: int) -> tuple[int, int, int]:
    """`(count, rows, columns)` of the matrices in a tensor."""
    if stacked:
        return math.prod(shape[:-2]) * heads, shape[-2] // heads, shape[-1]
    return heads, shape[0] // heads, math.prod(shape[1:])


def lr_adjustment(rows: int, columns: int, kind: str | None = None) -> float:
    """The factor that gives orthogonal updates of different shapes a like size per element."""
    if kind == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))
