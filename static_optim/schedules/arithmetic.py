"""Arithmetic that takes numbers and tensors alike, so that each curve is written once."""

import math
from typing import Any

import torch
from torch import Tensor

Number = Any  # a Python number, or a 0-d floating tensor


def choose(step: Number, condition: Any, chosen: Number, otherwise: Number) -> Number:
    if not isinstance(step, Tensor):
        return chosen if condition else otherwise
    return torch.where(condition, *[x + 0 * step for x in (chosen, otherwise)])


def clamp(value: Number, low: float | None = None, high: float | None = None) -> Number:
    if isinstance(value, Tensor):
        return value.clamp(low, high)
    return min(max(value, -math.inf if low is None else low), math.inf if high is None else high)


def whole_periods(time: Number, period: int) -> Number:
    if not isinstance(time, Tensor):
        return time // period
    # A compiler may multiply by the reciprocal, and fall just short of a whole number.
    return (time * ((1 + 2 * torch.finfo(time.dtype).eps) / period)).floor()


def progress(step: Number, total: int) -> Number:
    return choose(step, step < total, step / total, 1.0) if total else 1.0


def line(start: Number, end: Number, progress: Number) -> Number:
    return start * (1 - progress) + end * progress


def cosine(start: float, end: float, progress: Number) -> Number:
    cos: Any = torch.cos if isinstance(progress, Tensor) else math.cos
    return line(start, end, (1 - cos(math.pi * progress)) / 2)
