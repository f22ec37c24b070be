"""The base of `static_optim.schedules`' curves, which a setting may be in place of a number."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, ClassVar, NoReturn


@dataclass(frozen=True)
class Curve(ABC):
    """A schedule's shape. Every number in one is finite and not negative.

    >>> from static_optim.schedules import Curve
    >>> class Harmonic(Curve):
    ...     def __call__(self, step): return 1 / (step + 1)
    >>> Harmonic()(3)
    0.25
    """

    _divisors: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for argument in fields(self):
            given = getattr(self, argument.name)
            for value in given if isinstance(given, list | tuple) else [given]:
                if isinstance(value, Real) and not 0 <= float(value) < math.inf:
                    raise ValueError(f"{argument.name} must be finite and at least 0, got {given}")
            if argument.name in self._divisors and given == 0:
                raise ValueError(f"{argument.name} must be greater than 0")

    @abstractmethod
    def __call__(self, step: Any) -> Any:
        """The value to use after `step` steps. As a setting, it gets a 0-d floating tensor."""

    def __deepcopy__(self, memo: Any) -> "Curve":
        return self  # it is frozen, and a copy would be compiled anew

    def _refuse_arithmetic(self, *operands: Any) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} is a curve, which the step works out by itself, so a scheduler "
            "cannot scale it. Give the optimizer a number, and leave the schedule to the scheduler"
        )

    __mul__ = __rmul__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse_arithmetic
    __truediv__ = __float__ = _refuse_arithmetic

    def factor(self, group: Mapping[str, Any]) -> float:
        """What its values are multiplied by in this parameter group."""
        return 1.0


def at_start(setting: Any) -> Any:
    """A setting's value before the first step."""
    if isinstance(setting, tuple):
        return tuple(map(at_start, setting))
    return setting(0) if isinstance(setting, Curve) else setting
