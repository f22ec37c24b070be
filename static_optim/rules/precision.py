"""Storing float32 results in 16 bits without losing small updates.

Rounding is done by arithmetic, because Inductor and XLA both delete a cast to 16 bits that is
followed by a cast back, and Cerebras cannot reinterpret bits.
"""

import torch
from torch import Tensor

from static_optim.rules.primitives import primitive

HALF_DTYPES = (torch.bfloat16, torch.float16)

# Of each half dtype: 2 ** (the significand bits that float32 has more), and its least normal number
_GRIDS = {torch.bfloat16: (2.0**16, 2.0**-126), torch.float16: (2.0**13, 2.0**-14)}


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def round_to_nearest(value: Tensor, dtype: torch.dtype) -> Tensor:
    """The float32 `value`, rounded to a number that `dtype` holds exactly."""
    return nearest_bfloat16(value) if dtype == torch.bfloat16 else _nearest(value, dtype)


@primitive
def nearest_bfloat16(value: Tensor) -> Tensor:
    return _nearest(value, torch.bfloat16)


def _nearest(value: Tensor, dtype: torch.dtype) -> Tensor:
    ratio, least_normal = _GRIDS[dtype]
    magnitude = value.abs()
    # Beside a far larger number, the unwanted bits fall off the end. That number is capped so
    # that it cannot overflow; past the cap, the cast that follows does the rounding.
    shifter = magnitude.clamp(1.5 * least_normal, 2.0**100) * ratio
    rounded = shifter - (shifter - magnitude)
    return torch.where(value < 0, -rounded, rounded)


def round_dithered(value: Tensor, threshold: Tensor) -> Tensor:
    """Round to bfloat16, away from the nearest number in the right share of steps.

    Rounding to the nearest would freeze a moving average whose decay is over 0.996.
    """
    nearest = round_to_nearest(value, torch.bfloat16)
    error = value - nearest
    # 1.25 / 256 of a number is between a half and one and a half of the gap to either neighbour.
    nudge = nearest.abs() * (1.25 / 256)
    neighbour = round_to_nearest(nearest + torch.where(error < 0, -nudge, nudge), torch.bfloat16)
    return torch.where(error.abs() > threshold * (neighbour - nearest).abs(), neighbour, nearest)


def dither_threshold(step: Tensor) -> Tensor:
    """A number in (0, 1), spread evenly over any run of steps and the same on every replica."""
    stride, period = 987, 1597  # Fibonacci numbers: their ratio is the most even stride there is
    return ((step % period * stride % period).float() + 0.5) / period
