"""A group's numbers as a tensor on a device, where a compiled graph can read them."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from numbers import Number
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import Any

import torch
from torch import Tensor

from static_optim.rules.algorithm import Hyperparameters
from static_optim.rules.curve import Curve
from static_optim.rules.ranges import Ranges

_VALUES = (NoneType, str, bytes, Number, Enum, torch.dtype, torch.device)
_DEFINITIONS = (type, FunctionType, BuiltinFunctionType)


@dataclass(eq=False)
class Computed:
    """In place of a position in the vector: a curve, which the graph works out by itself."""

    curve: Curve
    factor: float


@dataclass(frozen=True)
class _Identity:
    """A key for one object as one owner has it. Another may be given it in a changed state."""

    ids: tuple[int, int]
    objects: tuple[Any, Any] = field(compare=False)  # so that the ids stay theirs


class DeviceSettings:
    """One group's settings on one device.

    The numbers share one vector, because XLA compiles a lone 0 or 1 into the graph as a constant.
    """

    def __init__(self, ranges: Ranges, device: torch.device) -> None:
        self.ranges = ranges
        self.offsets: dict[str, int] = {}
        size = 0
        for name, allowed in ranges.items():
            self.offsets[name] = size
            size += len(allowed) if isinstance(allowed, tuple) else 1
        # 1 - beta2 loses four digits in float32, so use float64 wherever it is native.
        self.dtype = dtype = torch.float64 if device.type in ("cpu", "cuda") else torch.float32
        self.numbers = [0.0] * size
        self.vector = torch.zeros(size, dtype=dtype).to(device)
        self.cells = self.vector.unbind() if device.type in ("cpu", "cuda") else None
        # Where each setting lies in the vector: an index, a tuple of them, or None if it is None.
        self.positions: dict[str, Any] = {}
        self._curves: dict[int, Computed] = {}
        self.constants: dict[str, Any] = {}
        # Settings given as tensors are read at each step, since their owner may write in place.
        self.tensors: dict[int, Tensor] = {}

    @property
    def has_curves(self) -> bool:
        return bool(self._curves)

    def key(self) -> Hashable:
        """Equal for settings under which a rule does the same, whatever their numbers are."""
        return self._key_of(self.constants), tuple(self.positions.items())

    def _key_of(self, flag: Any) -> Hashable:
        if isinstance(flag, float):
            return float, flag.hex()  # tells -0.0 from 0.0, and takes NaN for NaN
        if isinstance(flag, _VALUES + _DEFINITIONS):
            return type(flag), flag
        if isinstance(flag, tuple | list | set | frozenset | dict):
            parts = flag.items() if isinstance(flag, dict) else flag
            return type(flag), *map(self._key_of, parts)
        return _Identity((id(flag), id(self)), (flag, self))

    def write(self, name: str, value: Any, group: Mapping[str, Any]) -> bool:
        """Send one setting to the device. Returns whether a traced rule still reads it right."""
        offset = self.offsets[name]
        if isinstance(value, tuple):
            position: Any = tuple(
                self._put(offset + i, part, group) for i, part in enumerate(value)
            )
        else:
            position = self._put(offset, value, group)
        unmoved = self.positions.get(name) == position
        self.positions[name] = position
        return unmoved

    def _put(self, index: int, value: Any, group: Mapping[str, Any]) -> int | Computed | None:
        if isinstance(value, Tensor):
            self.tensors[index] = value
            self.numbers[index] = float("nan")  # equal to no number that may follow
            return index
        self.tensors.pop(index, None)
        if value is None:
            return None
        if type(value) is not float and isinstance(value, Curve):  # the first test is quicker
            held, factor = self._curves.get(index), value.factor(group)
            if held is None or held.curve is not value or held.factor != factor:
                self._curves[index] = Computed(value, factor)
            return self._curves[index]
        if value != self.numbers[index]:
            self.numbers[index] = value
            if self.cells is not None:
                self.cells[index].fill_(value)  # in stream order, so graph replays follow it
            else:
                self.vector.copy_(torch.tensor(self.numbers, dtype=self.vector.dtype))
        return index

    def read(self, steps_taken: Tensor | None = None) -> Hyperparameters:
        cells = [self.number(index) for index in range(self.vector.shape[0])]
        return arrange(cells, self.positions, self.constants, steps_taken)

    def number(self, index: int) -> Tensor:
        if index in self.tensors:
            return self.tensors[index].reshape(()).to(self.vector.device, self.vector.dtype)
        return self.vector[index]

    def whole(self) -> Tensor:
        """The vector, with the values that settings given as tensors have now."""
        if not self.tensors:
            return self.vector
        return torch.stack([self.number(index) for index in range(len(self.numbers))])

    def collect_tensors(self) -> None:
        """Bring the vector up to date, for a kernel that reads it by address."""
        for index, tensor in self.tensors.items():
            self.vector[index].copy_(tensor.reshape(()), non_blocking=True)


def arrange(
    cells: list[Tensor],
    positions: Mapping[str, Any],
    constants: Mapping[str, Any],
    steps_taken: Tensor | None,
) -> Hyperparameters:
    """Give the vector's cells their names. Without `steps_taken`, a curve stays a curve."""

    def value_at(position: Any) -> Any:
        if not isinstance(position, Computed):
            return None if position is None else cells[position]
        if steps_taken is None:
            return position.curve
        step = steps_taken.to(cells[0].dtype)
        return position.curve(step) * position.factor + 0 * step  # a constant one gives a float

    hp = {name: value for name, value in constants.items()}  # noqa: C416 (old Dynamo needs it)
    for name, position in positions.items():
        is_many = isinstance(position, tuple)
        hp[name] = tuple([value_at(each) for each in position]) if is_many else value_at(position)
    return hp
