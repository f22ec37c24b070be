"""Which matrices a tensor holds, for the algorithms that work on whole matrices.

`stacked` is False for one matrix of shape (out, rest), True if the last two dimensions are the
matrices, and "interleaved" for (out, count, in). None stands for False, except in 3 dimensions.
"""

import math
from collections.abc import Sequence
from typing import Literal

from torch import Tensor

INTERLEAVED = "interleaved"
Stacked = bool | Literal["interleaved"] | None
LR_ADJUSTMENTS = (None, "original", "match_rms_adamw", "spectral_unclamped", "cerebras")


def matrix_shape(shape: Sequence[int], stacked: Stacked) -> tuple[int, int]:
    """The rows and columns of each matrix."""
    if stacked:
        return shape[0 if stacked == INTERLEAVED else -2], shape[-1]
    return shape[0], math.prod(shape[1:])


def in_order(tensor: Tensor, stacked: Stacked) -> Tensor:
    """With one matrix after another. It is its own inverse."""
    return tensor.transpose(0, 1) if stacked == INTERLEAVED else tensor


def check_stacked(stacked: Stacked, shape: tuple[int, ...] | None = None) -> None:
    if stacked not in (None, False, True, INTERLEAVED):
        raise ValueError(f"stacked must be a flag or {INTERLEAVED!r}, got {stacked!r}")
    if shape is not None and len(shape) == 3 and stacked is None:
        raise ValueError(
            f"its shape {shape} is ambiguous. Set stacked=True for a stack of matrices, "
            "or stacked=False for a convolution"
        )
    if shape is not None and stacked == INTERLEAVED and len(shape) != 3:
        raise ValueError(f"its shape is {shape}, not (out, experts, in)")


def lr_adjustment(rows: int, columns: int, kind: str | None = None) -> float:
    """The factor that gives orthogonal updates of different shapes a like size per element."""
    if kind in ("match_rms_adamw", "cerebras"):
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(rows / columns if kind == "spectral_unclamped" else max(1, rows / columns))


def check_adjustment(kind: str | None, allowed: tuple[str | None, ...] = LR_ADJUSTMENTS) -> None:
    if kind not in allowed:
        raise ValueError(f"adjust_lr_fn must be one of {allowed}, got {kind!r}")


def adjustment_growth(kind: str | None) -> float:
    """The power of the width by which `lr_adjustment` grows."""
    return math.log(lr_adjustment(4, 4, kind) / lr_adjustment(1, 1, kind), 4)
