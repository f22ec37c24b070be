"""Operations that a backend may lower better than their plain definitions, which stand here."""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

Function = TypeVar("Function", bound=Callable[..., Any])
Values = TypeVar("Values", Tensor, Sequence[Tensor])


# The devices whose float32 products are precise, or are made so by our backend for them
_KEEP_FLOAT32 = ("cpu", "cuda", "mps", "xpu", "xla", "jax", "lazy")


class _Context(threading.local):
    tracer: Any = None
    lowerings: Mapping[Any, Any] = {}
    one_at_a_time = False  # a step is calling a rule as written, for one parameter after another


context = _Context()


def primitive(definition: Function) -> Function:
    """Let the tracer see a call of this function as one operation."""

    @functools.wraps(definition)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return definition(*args, **kwargs)
        if context.tracer is None:
            return context.lowerings.get(call, definition)(*args, **kwargs)
        return context.tracer.primitive(call, args, kwargs)

    return cast(Function, call)


@contextmanager
def lowered(lowerings: Mapping[Any, Any]) -> Iterator[None]:
    """For a backend that calls rules as they are written: what to run for these primitives."""
    before, context.lowerings = context.lowerings, lowerings
    try:
        yield
    finally:
        context.lowerings = before


@primitive
def matmul(left: Tensor, right: Tensor, approximate: bool = False) -> Tensor:
    """The product of two matrices, or of two stacks of them, in their own dtype.

    With `approximate`, a GPU may round the operands of a large product to 11 bits, as TF32 does.
    """
    if left.dtype == torch.float32 and left.device.type not in _KEEP_FLOAT32:
        return _product_of_parts(left, right, 2 if approximate else 3)
    return torch.ops.aten.matmul(left, right)  # Cerebras casts any other spelling to 16 bits


def _product_of_parts(left: Tensor, right: Tensor, count: int) -> Tensor:
    """Right to 8 bits for each part, even if the device rounds every operand to bfloat16."""
    lefts, rights = _bfloat16_parts(left, count), _bfloat16_parts(right, count)
    terms = [lefts[i] @ rights[j] for i in range(count) for j in range(count - i)]
    return sum(terms[2:], terms[1]) + terms[0]


def _bfloat16_parts(value: Tensor, count: int) -> list[Tensor]:
    """By Veltkamp's arithmetic, since a compiler would delete a cast down and up again."""
    parts = []
    for _ in range(count - 1):
        shifted = value.clamp(-(2.0**100), 2.0**100) * (2.0**16 + 1)
        parts.append(shifted - (shifted - value))
        value = value - parts[-1]
    return [*parts, value]


def total(value: Tensor) -> Tensor:
    """The sum of all elements of `value`, over all parameters that the algorithm is updating.

    Every parameter's rule must take its totals in the same order.
    """
    return across_parameters(value.sum())


@primitive
def across_parameters(number: Tensor) -> Tensor:
    return _alone(number)


@primitive
def across_layer(value: Tensor) -> Tensor:
    """What the other parameter of this layer passes here, or `value` if it is not being updated."""
    return _alone(value)


def _alone(value: Tensor) -> Tensor:
    if is_dynamo_compiling() or context.one_at_a_time:
        raise RuntimeError("a rule that calls total() must be one that can be traced: see paths()")
    return value


@primitive
def every(period: int, count: Tensor, compute: Callable[[], Values], otherwise: Values) -> Values:
    """`compute()` when `count` is 1, `period` + 1, and so on, and `otherwise` at other steps.

    If `count` is `hp["global_step"]`, a backend that can branch skips the work that is not due.
    """
    if period == 1:
        return compute()
    due, new = (count - 1) % period == 0, compute()
    if isinstance(otherwise, Tensor):
        return torch.where(due, cast(Tensor, new), otherwise)
    return [torch.where(due, new[index], old) for index, old in enumerate(otherwise)]


@primitive
def signs(tensor: Tensor) -> Tensor:
    """-1, 0 or 1, in whichever dtype suits the backend."""
    return tensor.sign()


@primitive
def positions(like: Tensor) -> Tensor:
    """Each element's index in the whole tensor, in row-major order."""
    may_be_tpu = like.device.type not in ("cpu", "cuda", "lazy")  # which has no 64-bit integers
    is_narrow = may_be_tpu and like.numel() < 2**31
    index = torch.zeros_like(like, dtype=torch.int32 if is_narrow else torch.int64)
    for dim, size in enumerate(like.shape):
        along = torch.arange(size, dtype=index.dtype, device=like.device)
        index = index * size + along.reshape(size, *[1] * (like.ndim - dim - 1))
    return index


def random_bits(like: Tensor, step: Tensor, seed: int = 0) -> Tensor:
    """An int32 in [0, 2^24) for each element, which depends on its index, `step` and `seed` alone.

    So it is the same on every backend, replica and sharding, and torch's generator is untouched.
    """
    keys = _scrambled(step, seed % 4093, seed // 4093 % 4091)
    high, low = _scrambled(positions(like), *keys)
    return high * 4096 + low


def _scrambled(count: Tensor, first: Tensor | int, second: Tensor | int) -> tuple[Tensor, Tensor]:
    """Two 12-bit numbers, from a Feistel network with two keys.

    Nothing exceeds 2^24, since XLA divides integers in float32 and Cerebras has no shifts.
    """
    right = count % 4096
    rest = ((count - right) // 4096).int()
    left, right, second = rest % 4096, right.int(), second + rest // 4096 * 1597
    for index, key in enumerate((first, second) * 3):
        root = (right + (key + 987 * index)) % 4096
        left, right = right, (left + root * root // 32) % 4096
    return left, right
