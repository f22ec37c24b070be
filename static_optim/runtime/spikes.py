"""Telling a spike of the gradient norm from the recent norms, without reading any of them."""

import torch
from torch import Tensor

WINDOW = 128  # norms are kept
FEWEST = 64  # of them must be there before a step counts as a spike
EMPTY = -1.0  # in the place of a norm


def is_spike(norm: Tensor, recent: Tensor, deviations: float) -> Tensor:
    """Whether the norm lies so many deviations above the mean of the recent ones."""
    is_held = recent >= 0
    count = is_held.to(recent.dtype).sum()
    mean = torch.where(is_held, recent, 0.0).sum() / count.clamp(min=1)
    distances = torch.where(is_held, recent - mean, 0.0)
    deviation = ((distances * distances).sum() / (count - 1).clamp(min=1)).sqrt()
    return (count >= FEWEST) & (norm.to(recent.dtype) - mean > deviations * deviation)


def remembered(norm: Tensor, recent: Tensor) -> Tensor:
    """With a finite norm in place of the oldest. With spikes too, a lasting rise becomes normal."""
    newest = norm.to(recent.dtype).reshape(1)
    return torch.where(newest.isfinite(), torch.cat([recent[1:], newest]), recent)
