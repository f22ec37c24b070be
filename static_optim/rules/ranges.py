"""The values that a setting may take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from static_optim.rules.curve import Curve


@dataclass(frozen=True)
class Range:
    """An interval of finite numbers. With `optional`, `None` is allowed too.

    >>> from static_optim.authoring import Range
    >>> 1.0 in Range(0, 1, exclude_high=True)
    False
    """

    low: float = -math.inf
    high: float = math.inf
    exclude_low: bool = False
    exclude_high: bool = False
    optional: bool = False

    def __contains__(self, value: float) -> bool:
        above = value > self.low if self.exclude_low else value >= self.low
        below = value < self.high if self.exclude_high else value <= self.high
        return above and below and math.isfinite(value)

    def __str__(self) -> str:
        if self.low == self.high:
            return f"{self.low:g}"
        left = "(" if self.exclude_low or math.isinf(self.low) else "["
        right = ")" if self.exclude_high or math.isinf(self.high) else "]"
        return f"a finite number in {left}{self.low:g}, {self.high:g}{right}"


FINITE = Range()
NON_NEGATIVE = Range(0)
POSITIVE = Range(0, exclude_low=True)
FRACTION = Range(0, 1)
DECAY_RATE = Range(0, 1, exclude_high=True)

Ranges = dict[str, Range | tuple[Range, ...]]


def checked(name: str, value: Any, allowed: Range | tuple[Range, ...]) -> Any:
    """`value` as a plain float or a tuple of them. Tensors, curves and `None` may pass through."""
    if type(value) is float and type(allowed) is Range and value in allowed:
        return value  # as a scheduler writes at every step
    if isinstance(allowed, tuple):
        if not isinstance(value, Sequence) or len(value) != len(allowed):
            raise ValueError(f"{name} must hold {len(allowed)} numbers, got {value!r}")
        return tuple(checked(f"{name}[{i}]", value[i], part) for i, part in enumerate(allowed))
    if value is None and allowed.optional:
        return None
    if isinstance(value, Curve) and allowed.low < allowed.high:
        checked(f"{name}'s curve at step 0", value(0), allowed)
        return value
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"{name} must be one number, got a tensor of {value.numel()}")
        if value.is_cpu:  # reading any other would wait for its device
            checked(name, value.item(), allowed)
        return value
    if isinstance(value, bool) or not isinstance(value, Real) or float(value) not in allowed:
        raise ValueError(f"{name} must be {allowed}, got {value!r}")
    return float(value)


def checked_number(name: str, value: Any, allowed: Range) -> float:
    """Like `checked`, for a setting that can be neither a tensor nor a curve."""
    if isinstance(value, Tensor | Curve):
        raise ValueError(f"{name} must be a plain number, got a {type(value).__name__}")
    return checked(name, value, allowed)


def check_count(name: str, value: Any, minimum: int = 1) -> None:
    """Refuse anything but a whole number of at least `minimum`."""
    if isinstance(value, Tensor):  # Cerebras turns every number in a group into one
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")


def check_flag(name: str, value: Any) -> None:
    """Refuse anything but true, false and None. Text such as "false" would count as true."""
    is_opaque = isinstance(value, Tensor) and not value.is_cpu  # reading it would wait
    if not is_opaque and (isinstance(value, Sequence) or value not in (None, False, True)):
        raise ValueError(f"{name} must be True or False, got {value!r}")
