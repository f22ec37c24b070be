"""A record of what one step adds to Cerebras's graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from .. import blame
from ..findings import Location


class Call(NamedTuple):
    """An operation on the device, with the arguments that become constants of the graph."""

    text: str
    location: Location | None


class Recording(TorchFunctionMode):
    """Lists the calls that give a tensor on the device, and the first line to write each tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.writers = WeakTensorKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        # In-place foreach operations return nothing.
        written = args[0] if name.startswith("_foreach") and name.endswith("_") else [result]
        on_device = [t for t in written if isinstance(t, Tensor) and t.device.type == "lazy"]
        if on_device and name != "__get__":
            location = blame.caller()
            self.calls.append(Call(name + _describe([*args, *kwargs.values()]), location))
            if name.endswith("_") or not any(result is argument for argument in args):
                for tensor in on_device:
                    self.writers.setdefault(tensor, location)
        return result


def _describe(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_describe, value))})"
    if isinstance(value, Tensor):
        return repr(value.tolist()) if value.is_cpu else "tensor"
    return repr(value) if isinstance(value, int | float | str | slice) else "_"
