"""Parameter groups under Cerebras's backend, which rewrites them and has no device vector."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from static_optim import Optimizer
from static_optim.groups import ParamGroup
from static_optim.hyperparameters import Hyperparameters, Mirror
from static_optim.watched import Staleness


class CerebrasGroup(ParamGroup):
    """A group whose settings stay Python values unless a scheduler writes to them.

    When a run starts, the CSX backend pops each entry and puts it back with its numbers and flags
    as 32-bit tensors. A rule could no longer branch on them, so the original goes back instead.
    """

    _popped: tuple[Any, Any] | None = None

    def pop(self, key: Any, *default: Any) -> Any:
        self._popped = key, super().pop(key, *default)
        return self._popped[1]

    def __setitem__(self, key: Any, value: Any) -> None:
        popped, self._popped = self._popped, None
        if popped is not None and popped[0] == key and _is_cast(value, popped[1]):
            value = popped[1]
        super().__setitem__(key, value)

    def bind(
        self, algorithm: type[Optimizer], setting_names: Iterable[str], staleness: Staleness
    ) -> None:
        traced = {param.device for param in self["params"] if param.device.type == "lazy"}
        if traced:  # the base class keeps the mirrors that it finds
            self.algorithm = algorithm
            self.mirrors = {device: _GraphSettings(device) for device in traced}
        super().bind(algorithm, setting_names, staleness)


def _is_cast(value: Any, original: Any) -> bool:
    if isinstance(original, list | tuple):
        same_form = type(value) is type(original) and len(value) == len(original)
        return same_form and all(map(_is_cast, value, original))
    if isinstance(original, int | float) and isinstance(value, Tensor):
        return value.is_cpu and bool((value == value.new_tensor(original)).all())
    return value is original


class _GraphSettings(Mirror):
    """The host cannot write to a running wafer.

    So a number is a constant of the graph, and a scheduled value is the tensor that Cerebras's
    scheduler computes in it.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.constants = {}
        self.values: dict[str, Any] = {}

    def write(self, name: str, value: Any) -> bool:
        self.values[name] = value
        return True

    def read(self) -> Hyperparameters:
        return self.constants | {name: self._in_graph(value) for name, value in self.values.items()}

    def _in_graph(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._in_graph, value))
        if value is None:
            return None
        if isinstance(value, Tensor) and not value.is_cpu:
            return value.reshape(()).float()
        return torch.tensor(float(value), dtype=torch.float32, device=self.device)
