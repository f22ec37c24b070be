"""Parameter groups under Cerebras's backend, which rewrites them and has no device vector."""

from typing import Any

import cerebras.pytorch as cstorch
import torch
from torch import Tensor

from static_optim.program.settings import DeviceSettings
from static_optim.rules.ranges import Range, Ranges
from static_optim.runtime.store.groups import ParamGroup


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
        elif popped is None and isinstance(value, Tensor):  # as its schedulers write
            super().__setitem__(key, self.share_of(key, value))
        else:
            super().__setitem__(key, value)

    def flag(self, key: str) -> Any:
        return self[key].item() if isinstance(self[key], Tensor) else self[key]

    def new_settings(self, ranges: Ranges, device: torch.device) -> DeviceSettings:
        on_wafer = cstorch.use_cs() and device == cstorch.current_torch_device()
        return _GraphSettings(ranges, device) if on_wafer else super().new_settings(ranges, device)


def _is_cast(value: Any, original: Any) -> bool:
    if isinstance(original, list | tuple):
        same_form = type(value) is type(original) and len(value) == len(original)
        return same_form and all(map(_is_cast, value, original))
    if isinstance(original, int | float) and isinstance(value, Tensor):
        return value.is_cpu and bool((value == value.new_tensor(original)).all())
    return value is original


class _GraphSettings(DeviceSettings):
    """The host cannot write to a running wafer.

    So a number is a constant of the graph, and a scheduled value is the tensor that Cerebras's
    scheduler computes in it.
    """

    def __init__(self, ranges: Ranges, device: torch.device) -> None:
        with torch.device("cpu"):
            super().__init__(ranges, torch.device("cpu"))
        self.device, self.dtype = device, torch.float32

    def write(self, name: str, value: Any, group: Any) -> bool:
        allowed = self.ranges[name]
        fixed = isinstance(allowed, Range) and allowed.low == allowed.high
        if fixed and isinstance(value, Tensor) and not value.is_cpu:  # so it cannot be checked
            raise ValueError(f"{name} must be {allowed} for this optimizer: do not schedule it")
        return super().write(name, value, group)

    def number(self, index: int) -> Tensor:
        value = self.tensors.get(index, self.numbers[index])
        if isinstance(value, Tensor) and not value.is_cpu:
            return value.reshape(()).float()
        return torch.tensor(float(value), dtype=torch.float32, device=self.device)
