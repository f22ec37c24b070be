"""Blocks of 8-bit state that straddle ranks. Every rank then keeps all the scales."""

import math

import torch
from torch import Tensor

from static_optim.backends.dtensor.layout import Layout, box_shape
from static_optim.rules.codes import BLOCK, rounded_up

# Each function takes one tensor or a stack of them.


def spread_over_part(layout: Layout, rank: int, scales: Tensor) -> Tensor:
    """`rank` is that of one tensor's scales."""
    flat = scales.float().flatten(-rank)
    return flat[..., _blocks(layout, scales.device)]


def scales_of_part(layout: Layout, shape: tuple[int, ...], sizes: Tensor) -> Tensor:
    """What this rank offers for the maximum over all, to which a NaN might not come through."""
    stack = sizes.shape[: sizes.ndim - len(layout.shape)]
    flat = sizes.reshape(math.prod(stack), math.prod(box_shape(layout.box)))
    flat = torch.where(flat.isnan(), math.inf, flat)
    blocks = _blocks(layout, sizes.device).reshape(1, -1).expand(flat.shape)
    largest = flat.new_zeros(flat.shape[0], math.prod(shape)).scatter_reduce(
        1, blocks, flat, "amax"
    )
    return rounded_up(largest).float().reshape(*stack, *shape)


def _blocks(layout: Layout, device: torch.device) -> Tensor:
    """The block of each of this rank's elements."""
    index = torch.zeros((), dtype=torch.int64, device=device)
    for dim, span in enumerate(layout.box):
        along = torch.arange(span.start, span.stop, device=device)
        index = index[..., None] * layout.shape[dim] + along
    return index // BLOCK
