"""Storing state in 8 bits (after FlashOptim, arXiv 2602.23349), rounded without bias.

A block is a run of 32 elements in row-major order, and has one bfloat16 scale. A `word` is 30
random bits for each element. A residual, a moment and a second moment each go by other bits of it.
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

NEAREST = 0x20008080  # the word with which everything is rounded to the nearest code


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


def encode(holds: str, value: Tensor, old_scales: Tensor, word: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and scales. A NaN or an infinity becomes the scale, and so shows in its whole block."""
    size = rough_sqrt(value) if holds == "second moment" else value.abs()
    scales = block_scales(size, old_scales)
    scale = spread(scales, size)
    if holds == "moment":  # finer near 0, where most are
        from_128_to_129 = from_bits(word & 0xFFFF | 0x43000000)
        level = value * rough_reciprocal(size * (1 / 254) + scale * (1 / 254)) + from_128_to_129
        return (level.int().clamp(max=255) - 128).to(torch.int8), scales

    # What is not 0 never becomes 0: a first moment's rounding error may be divided by it.
    level, unit = size * (255 * rough_reciprocal(scale)), 2.0**-30
    low = (below := level.int()).float()
    if holds == "second moment":  # unbiased in the moment, and not in its root
        gap = torch.minimum(low * (2 * unit) + unit, low)
        rises = level * level > word.float() * gap + low * low
    else:
        rises = level > word.float() * low.clamp(max=unit) + low
    return torch.where(rises, below + 1, below).clamp(max=255).to(torch.uint8), scales


# A half-precision weight's residual, in 256ths of the spacing there. A code is too small to move a
# weight, so one that is left from another weight does no harm.


def with_residual(weight: Tensor, codes: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.bfloat16:  # the upper half of a float32, which the code continues
        exact = from_bits(as_bits(weight) + codes.int() * 256)
        return torch.where(exact.isnan(), weight, exact)  # past 0 or infinity
    code = codes.float()
    towards = weight + code * (weight.abs() * 2.0**-20)  # the spacing halves below a power of 2
    return weight + code * _float16_unit(towards)


def split_residual(exact: Tensor, dtype: torch.dtype, word: Tensor) -> tuple[Tensor, Tensor]:
    """A weight that `dtype` holds exactly, and its codes."""
    if dtype == torch.bfloat16:
        bits = torch.where(exact.isnan(), 0x7FC00000, as_bits(exact)) + (word & 255) + 0x8000
        weight, level = from_bits(bits & -0x10000), (bits & 0xFF00) >> 8
    else:
        nearest, unit = round_to_nearest(exact, dtype), _float16_unit(exact)
        level = ((exact - nearest) * rough_reciprocal(unit) + ((word & 255) * 2.0**-8 + 128)).int()
        weight = torch.where(level == 256, nearest + 256 * unit, nearest)
    return weight, ((level & 255) - 128).to(torch.int8)


def _float16_unit(value: Tensor) -> Tensor:
    return from_bits(as_bits(value) & 0x7F800000).clamp(2.0**-14, 2.0**16) * 2.0**-18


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
    bits = (as_bits(sizes.clamp(min=LEAST_SCALE)) & 0x7FFFFFFF).clamp(max=0x7FC00000)
    return from_bits((bits + 0xFFF0) & 0x7FFF0000).to(torch.bfloat16)


@primitive
def dither(like: Tensor, step: Tensor, stream: int) -> Tensor:
    """30 bits for each element, from its index, `step` and `stream`: a cheaper `random_bits`."""
    index = torch.arange(like.numel(), dtype=hash_dtype(like), device=like.device)
    return hashed(index.reshape(like.shape), step, stream)


def hash_dtype(like: Tensor) -> torch.dtype:
    """An int32 wraps around on an accelerator. In C++ that is compiled for a CPU, it may not."""
    return torch.int64 if like.is_cpu or like.numel() >= 2**31 else torch.int32


def hashed(index: Tensor, step: Tensor, stream: int) -> Tensor:
    """Arithmetic modulo 2^32, in the dtype of `index`."""
    first, second, third = MULTIPLIERS
    key = _low_word((step.to(index.dtype) + stream * 0x3779B9) * second)
    # Even an int32 is masked, or Inductor would fold the product into strides that do not wrap.
    index = index & (0xFFFFFFFF if index.dtype == torch.int64 else 0x7FFFFFFF)
    bits = _low_word(index * first + key)
    bits = _low_word((bits ^ ((bits >> 16) & 0xFFFF)) * third)
    return ((bits ^ ((bits >> 15) & 0x1FFFF)) & 0x3FFFFFFF).int()


def _low_word(number: Tensor) -> Tensor:
    return number & 0xFFFFFFFF if number.dtype == torch.int64 else number


@primitive
def as_bits(value: Tensor) -> Tensor:
    return value.view(torch.int32)


@primitive
def from_bits(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


@primitive
def rough_reciprocal(value: Tensor) -> Tensor:
    """A kernel may be off in the last bit, but not for a power of 2."""
    return value.reciprocal()


@primitive
def rough_sqrt(value: Tensor) -> Tensor:
    return value.sqrt()


PRIMITIVES = spread, block_scales, dither, as_bits, from_bits, rough_reciprocal, rough_sqrt
