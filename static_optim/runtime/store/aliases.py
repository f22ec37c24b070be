"""The tensors that `state_dict()` has handed out.

They share memory with the live state, as torch's do. But torch has no state before the first step,
and loads by replacing its tensors, so a caller may keep its state dict through both. Here, what a
caller still holds gets memory of its own just before either would overwrite it.
"""

import weakref
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from static_optim import torch_private
from static_optim.backends.dtensor.layout import local
from static_optim.program.clock import is_deferred


class _Record(NamedTuple):
    alias: "weakref.ref[Tensor]"
    source: int  # the id of the live tensor
    initial_version: int | None  # if it was made before training


class Aliases:
    def __init__(self) -> None:
        self._records: dict[int, _Record] = {}
        self._lazy: weakref.WeakValueDictionary[int, LazyState] = weakref.WeakValueDictionary()

    def new(self, value: Any, initial: bool = False) -> Any:
        """An alias of a live tensor. Any other value is returned as it is."""
        if not isinstance(value, Tensor) or (alias := value.detach()) is value:
            return value
        version = _version(alias) if initial else None
        self._records[id(alias)] = _Record(weakref.ref(alias), id(value), version)
        return alias

    def lazy(self, make: Callable[[], dict[Any, Any]]) -> "LazyState":
        state = LazyState(make)
        self._lazy[id(state)] = state
        return state

    def forget_dropped(self) -> None:
        self._records = {k: each for k, each in self._records.items() if each.alias() is not None}

    def is_of(self, value: Any, live: Tensor) -> bool:
        """Whether `value` is `live` itself, as after torch.distributed.checkpoint has filled it."""
        record = self._records.get(id(value))
        if record is None or record.alias() is not value or record.source != id(live):
            return value is live
        mine, theirs = local(live), local(value)
        is_readable = (mine.is_cpu or mine.is_cuda) and mine.device == theirs.device
        return is_readable and mine.is_set_to(theirs)

    def of(self, tensors: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Each alias that still shares the memory of one of these, with that one."""
        by_id = {id(tensor): tensor for tensor in tensors} if self._records else {}
        pairs: Any = [(each.alias(), by_id.get(each.source)) for each in self._records.values()]
        return [(a, live) for a, live in pairs if live is not None and self.is_of(a, live)]

    def detach(self, sources: Iterable[Tensor]) -> None:
        """Give their own memory to the aliases of tensors that a load is about to overwrite."""
        ids = set(map(id, sources))
        self._detach(lambda record, alias: record.source in ids)

    def detach_initial(self) -> None:
        """Likewise when training begins. What the caller has written to is being resumed from."""
        self._detach(lambda record, alias: record.initial_version == _version(alias))

    def _detach(self, is_due: Callable[[_Record, Tensor], bool]) -> None:
        for state in self._lazy.values():
            state.expire()
        self._lazy.clear()
        for key, record in list(self._records.items()):
            if (alias := record.alias()) is None:
                del self._records[key]
            elif is_due(record, alias):
                part = local(alias)
                with torch.no_grad():
                    part.data = part.cpu().to(part.device) if is_deferred(part) else part.clone()
                del self._records[key]


class LazyState(UserDict[Any, Any]):
    """The `"state"` of a checkpoint whose state is not allocated yet, and is once it is read.

    It is no dict, so that Accelerate, which copies all that it finds in a dict to the GPU before it
    shards the model, passes it by.
    """

    def __init__(self, make: Any) -> None:
        self._make = make if callable(make) else lambda: dict(make)

    @cached_property
    def data(self) -> dict[Any, Any]:  # type: ignore[override]
        return self._make()

    def expire(self) -> None:
        """Leave it empty, unless it has been read. So is torch's before training."""
        self._make = lambda: {}

    def copy(self) -> dict[Any, Any]:  # type: ignore[override]
        return dict(self.data)

    def __copy__(self) -> "LazyState":
        # torch_xla's helpers copy each part of a state dict, and expect no new tensors in it.
        copy = LazyState(lambda: dict(self.data))
        if "data" in vars(self):
            copy.data = dict(self.data)
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        # `xm.save` has found no tensors to move to the CPU, so they are moved here.
        state = {key: {name: _on_host(x) for name, x in held.items()} for key, held in self.items()}
        return OrderedDict, (), None, None, iter(state.items())  # weights_only cannot call `dict`


def _on_host(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) and is_deferred(value) else value


def _version(tensor: Tensor) -> int:
    return torch_private.version(tensor) + torch_private.version(local(tensor))
