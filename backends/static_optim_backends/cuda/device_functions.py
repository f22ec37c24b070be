"""What generated kernels call."""

import triton
import triton.language as tl


@triton.jit
def pointer_to(
    address: tl.tensor, start: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    pointer = address.to(tl.pointer_type(DTYPE)) + start
    if ALIGNED:  # Triton cannot know it of an address read from a table, and would not vectorise
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def within(offsets: tl.tensor, count: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    if ALIGNED:  # the same number, visibly a multiple of the vector width
        count = count // 8 * 8
    return offsets < count


# Triton's own float32 division and root are approximate.


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype == tl.float32:
        return tl.div_rn(a, b)
    return a / b


@triton.jit
def sqrt(a: tl.tensor) -> tl.tensor:
    if a.dtype == tl.float32:
        return tl.sqrt_rn(a)
    return tl.sqrt(a)


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """In float64, where the logarithm costs no accuracy. libdevice has no interpreter."""
    x, y = base.to(tl.float64), exponent.to(tl.float64)
    magnitude = tl.exp(y * tl.log(tl.abs(x)))
    odd = tl.floor(y * 0.5) != y * 0.5
    of_negative = tl.where(tl.floor(y) == y, tl.where(odd, -magnitude, magnitude), float("nan"))
    return tl.where(y == 0, 1.0, tl.where(x < 0, of_negative, magnitude)).to(base.dtype)


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """With the divisor's sign, as in torch."""
    rest = a % b
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
