"""A group's numbers as a tensor on a device, where a compiled graph can read them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from static_optim.rules.algorithm import Hyperparameters
from static_optim.rules.ranges import Ranges


class DeviceSettings:
    """One group's settings on one device.

    The numbers share one vector, because XLA compiles a lone 0 or 1 into the graph as a constant.
    """

    def __init__(self, ranges: Ranges, device: torch.device) -> None:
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
        self.constants: dict[str, Any] = {}
        # Settings given as tensors are read at each step, since their owner may write in place.
        self.tensors: dict[int, Tensor] = {}

    def write(self, name: str, value: Any) -> bool:
        """Send one setting to the device. Returns whether a traced rule still reads it right."""
        offset = self.offsets[name]
        if isinstance(value, tuple):
            position: Any = tuple(self._put(offset + i, part) for i, part in enumerate(value))
        else:
            position = self._put(offset, value)
        unmoved = self.positions.get(name) == position
        self.positions[name] = position
        return unmoved

    def _put(self, index: int, value: float | Tensor | None) -> int | None:
        if isinstance(value, Tensor):
            self.tensors[index] = value
            self.numbers[index] = float("nan")  # equal to no number that may follow
            return index
        self.tensors.pop(index, None)
        if value is None:
            return None
        if value != self.numbers[index]:
            self.numbers[index] = value
            if self.cells is not None:
                self.cells[index].fill_(value)  # in stream order, so graph replays follow it
            else:
                self.vector.copy_(torch.tensor(self.numbers, dtype=self.vector.dtype))
        return index

    def read(self) -> Hyperparameters:
        cells = [self.number(index) for index in range(self.vector.shape[0])]
        return arrange(cells, self.positions, self.constants)

    def number(self, index: int) -> Tensor:
        if index in self.tensors:
            return self.tensors[index].reshape(()).to(self.vector.device, self.vector.dtype)
        return self.vector[index]

    def collect_tensors(self) -> None:
        """Bring the vector up to date, for a kernel that reads it by address."""
        for index, tensor in self.tensors.items():
            self.vector[index].copy_(tensor.reshape(()), non_blocking=True)


def arrange(
    cells: list[Tensor], positions: Mapping[str, Any], constants: Mapping[str, Any]
) -> Hyperparameters:
    """Give the vector's cells their names."""
    hp = {name: value for name, value in constants.items()}  # noqa: C416 (old Dynamo needs it)
    for name, position in positions.items():
        if isinstance(position, tuple):
            hp[name] = tuple([None if index is None else cells[index] for index in position])
        else:
            hp[name] = None if position is None else cells[position]
    return hp
