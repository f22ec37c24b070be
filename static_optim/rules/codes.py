"""Storing state in 8 bits (after FlashOptim, arXiv 2602.23349), rounded without bias.

A block is a run of 32 elements in row-major order, and has one bfloat16 scale. A `threshold` is a
number in [0, 1) for each element. Uniform ones make the expected code the exact one.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from static_optim.rules.precision import round_to_nearest
from static_optim.rules.primitives import primitive

BLOCK = 32
LEAST_SCALE = 2.0**-110  # whose reciprocal is far from overflowing
MULTIPLIERS = 0x2C1B3C6D, 0x297A2D39, 0x7FEB352D  # odd, and under 2^31 so that no product overflows

# Of each half dtype: a 256th of the spacing of its numbers from 1 to 2, and its least normal number
_RESIDUAL_GRIDS = {torch.bfloat16: (2.0**-15, 2.0**-100), torch.float16: (2.0**-18, 2.0**-14)}


def scales_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """With a row for each of the tensor's where that is possible, so that both shard alike."""
    row = math.prod(shape[1:])
    return (shape[0], row // BLOCK) if row % BLOCK == 0 else (-(-math.prod(shape) // BLOCK),)


# Moments


def decode(holds: str, codes: Tensor, scales: Tensor) -> Tensor:
    code = codes.float()
    scale = spread(scales, code)
    if holds == "moment":
        return scale * code * rough_reciprocal(254 - code.abs())
    size = code * (scale * (1 / 255))
    return size * size if holds == "second moment" else size


def encode(
    holds: str, value: Tensor, old_scales: Tensor, threshold: Tensor
) -> tuple[Tensor, Tensor]:
    """Codes and scales. A NaN or an infinity becomes the scale, and so shows in its whole block."""
    size = rough_sqrt(value) if holds == "second moment" else value.abs()
    scales = block_scales(size, old_scales)
    scale = spread(scales, size)
    if holds == "moment":  # finer near 0, where most are
        level = 254 * value * rough_reciprocal(scale + size) + (threshold + 128)
        return (level.int().clamp(max=255) - 128).to(torch.int8), scales

    # What is not 0 never becomes 0: a first moment's rounding error may be divided by it.
    level = size * (255 * rough_reciprocal(scale))
    below = level.int()
    low = below.float()
    if holds == "second moment":  # unbiased in the moment, not in its root
        rises = (level - low) * (level + low) > threshold * torch.minimum(2 * low + 1, 3 * low)
    else:
        rises = level - low > threshold * low.clamp(max=1)
    return (below + rises.int()).clamp(max=255).to(torch.uint8), scales


# A half-precision weight's residual, in 256ths of the spacing there


def with_residual(weight: Tensor, codes: Tensor, dtype: torch.dtype) -> Tensor:
    """No code is large enough to move a weight, so one left from another weight does no harm."""
    (unit, least), code = _RESIDUAL_GRIDS[dtype], codes.float()
    towards = weight + code * (weight.abs() * 2.0**-20)  # the spacing halves below a power of 2
    return weight + code * (unit * binade(towards, least if dtype == torch.float16 else 0.0))


def split_residual(exact: Tensor, dtype: torch.dtype, threshold: Tensor) -> tuple[Tensor, Tensor]:
    """A weight that `dtype` holds exactly, and its codes. A tie goes to the greater weight."""
    (unit, least), nearest = _RESIDUAL_GRIDS[dtype], round_to_nearest(exact, dtype)
    start = binade(exact, least)
    level = ((exact - nearest) * rough_reciprocal(start) * (1 / unit) + (threshold + 128)).int()
    weight = torch.where(level == 256, nearest + 256 * unit * start, nearest)
    return weight, ((level & 255) - 128).to(torch.int8)


def thresholds(like: Tensor, step: Tensor, count: int) -> tuple[list[Tensor], Tensor]:
    """`count` fine ones, and one of 10 bits, which a residual's level takes without rounding."""
    words = [dither(like, step, stream) for stream in range(max(1, (count + 1) // 2))]
    fine = [(word & (2**bits - 1)).float() * 2.0**-bits for word in words for bits in (30, 20)]
    return fine[:count], (words[0] & 1023).float() * 2.0**-10


# What backends lower. To a kernel each is pointwise.


@primitive
def spread(scales: Tensor, like: Tensor) -> Tensor:
    """Each element's scale."""
    return spread_in_rows(scales.reshape(1, -1), like.numel()).reshape(like.shape)


def spread_in_rows(scales: Tensor, width: int) -> Tensor:
    rows, blocks = scales.shape
    return scales.float()[:, :, None].expand(-1, -1, BLOCK).reshape(rows, blocks * BLOCK)[:, :width]


@primitive
def block_scales(sizes: Tensor, like: Tensor) -> Tensor:
    """The least bfloat16 that is as great as each block's sizes, in the shape of `like`."""
    return scales_in_rows(sizes.reshape(1, sizes.numel())).reshape(like.shape)


def scales_in_rows(sizes: Tensor) -> Tensor:
    rows, width = sizes.shape
    blocks = (width + BLOCK - 1) // BLOCK
    padded = F.pad(sizes, (0, blocks * BLOCK - width)) if width % BLOCK else sizes
    return rounded_up(padded.reshape(rows, blocks, BLOCK).amax(2))


def rounded_up(sizes: Tensor) -> Tensor:
    """What rounding has left a few bits above a scale keeps that scale."""
    bits = (sizes.clamp(min=LEAST_SCALE).view(torch.int32) & 0x7FFFFFFF).clamp(max=0x7FC00000)
    return ((bits + 0xFFF0) & 0x7FFF0000).view(torch.float32).to(torch.bfloat16)


@primitive
def dither(like: Tensor, step: Tensor, stream: int) -> Tensor:
    """30 bits for each element, from its index, `step` and `stream`: a cheaper `random_bits`."""
    index = torch.arange(like.numel(), device=like.device).reshape(like.shape)
    return hashed(index, step, stream)


def hashed(index: Tensor, step: Tensor, stream: int) -> Tensor:
    (first, second, third), word = MULTIPLIERS, 0xFFFFFFFF
    key = ((step.long() + stream * 0x3779B9) * second) & word
    bits = ((index & word) * first + key) & word
    bits = ((bits ^ (bits >> 16)) * third) & word
    return ((bits ^ (bits >> 15)) & 0x3FFFFFFF).int()


@primitive
def binade(value: Tensor, least: float) -> Tensor:
    """The greatest power of 2 that is no more than the magnitude, from `least` to 2^126."""
    return (value.view(torch.int32) & 0x7F800000).view(torch.float32).clamp(least, 2.0**126)


@primitive
def rough_reciprocal(value: Tensor) -> Tensor:
    """A kernel may be off in the last bit, but not for a power of 2."""
    return value.reciprocal()


@primitive
def rough_sqrt(value: Tensor) -> Tensor:
    return value.sqrt()


PRIMITIVES = spread, block_scales, dither, binade, rough_reciprocal, rough_sqrt
