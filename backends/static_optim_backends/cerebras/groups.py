"""Parameter groups under Cerebras's backend, which rewrites them and has no device vector."""

import functools
from collections.abc import Iterable
from typing import Any

import cerebras.pytorch as cstorch
import torch
from torch import Tensor

from static_optim import Optimizer
from static_optim.groups import ParamGroup
from static_optim.hyperparameters import Mirror
from static_optim.ranges import Range, Ranges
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
            ParamGroup.__setitem__(self, *popped)
        else:
            super().__setitem__(key, value)

    def bind(
        self, algorithm: type[Optimizer], setting_names: Iterable[str], staleness: Staleness
    ) -> None:
        device = cstorch.current_torch_device()
        if cstorch.use_cs() and (algorithm is not self.algorithm or device not in self.mirrors):
            # The base class keeps the mirror that it finds.
            self.algorithm = algorithm
            self.mirrors = {device: _GraphSettings(algorithm.ranges, device)}
        super().bind(algorithm, setting_names, staleness)


def as_cerebras_group(group: dict[str, Any]) -> CerebrasGroup:
    if isinstance(group, CerebrasGroup):
        return group
    return (_combined(type(group)) if isinstance(group, ParamGroup) else CerebrasGroup)(group)


@functools.cache
def _combined(kind: type[ParamGroup]) -> type[CerebrasGroup]:
    """An algorithm may have a kind of group of its own, as Hybrid does."""
    return type(kind.__name__, (CerebrasGroup, kind), {})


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

    def __init__(self, ranges: Ranges, device: torch.device) -> None:
        with torch.device("cpu"):
            super().__init__(ranges, torch.device("cpu"))
        self.ranges, self.device = ranges, device

    def write(self, name: str, value: Any) -> bool:
        allowed = self.ranges[name]
        fixed = isinstance(allowed, Range) and allowed.low == allowed.high
        if fixed and isinstance(value, Tensor) and not value.is_cpu:  # so it cannot be checked
            raise ValueError(f"{name} must be {allowed} for this optimizer: do not schedule it")
        return super().write(name, value)

    def number(self, index: int) -> Tensor:
        value = self.tensors.get(index, self.numbers[index])
        if isinstance(value, Tensor) and not value.is_cpu:
            return value.reshape(()).float()
        return torch.tensor(float(value), dtype=torch.float32, device=self.device)
