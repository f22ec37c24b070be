"""`optimizer.state`. It belongs to the parameters, and other code may keep its own keys in it."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from torch import Tensor

from static_optim import torch_private
from static_optim.backends.dtensor.layout import local
from static_optim.rules.state import CODES
from static_optim.runtime.store.watched import WatchedDict


class Cache(Protocol):
    """Something that refers to state tensors. Cleared at once, it frees those that are replaced."""

    def clear(self) -> None: ...


class Entry(WatchedDict):
    """The state of one parameter.

    Attributes:
        own: The keys that the algorithm has declared.
        supplied: The keys whose values came from the caller, and so must stay where they lie.
    """

    def __init__(self, items: Mapping[str, Any], caches: "weakref.WeakSet[Cache]") -> None:
        super().__init__(items)
        self.caches = caches
        self.own: tuple[str, ...] = ()
        self.supplied = set(items)
        self._initial_versions: list[int] | None = None

    def changed(self, key: Any, previous: Any) -> None:
        if self.get(key) is previous:
            return
        self.supplied.add(key)
        # A value under the name that a rule knows is meant to replace that state's codes.
        if key in self.own or f"{key}{CODES}" in self.own:
            self.mark_used()
            _clear(self.caches)

    def put(self, key: str, tensor: Tensor) -> None:
        """Write a tensor that the library has allocated."""
        if self.get(key) is not tensor:
            self[key] = tensor
            self.supplied.discard(key)

    def is_initial(self) -> bool:
        """Whether it is still as it was declared, and so where torch would have no state yet."""
        return self._initial_versions is not None and self._initial_versions == self._versions()

    def mark_initial(self) -> None:
        self._initial_versions = self._versions()

    def mark_used(self) -> None:
        self._initial_versions = None

    def drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.pop(key, None)

    def _versions(self) -> list[int]:
        tensors = [self[key] for key in self.own]
        return [torch_private.version(part) for whole in tensors for part in (whole, local(whole))]


class StateTable(WatchedDict):
    """Like torch's, it makes an empty entry for a key that it lacks."""

    def __init__(self, items: Mapping[Any, Any]) -> None:
        super().__init__(items)
        self.caches: weakref.WeakSet[Cache] = weakref.WeakSet()

    def __missing__(self, key: Any) -> Entry:
        self.store(key, entry := Entry({}, self.caches))
        return entry

    def changed(self, key: Any, previous: Any) -> None:
        if isinstance(key, Tensor) and previous is not None and self.get(key) is not previous:
            _clear(self.caches)

    def entry(self, param: Tensor) -> Entry:
        """The parameter's entry, which is watched from now on if a caller has put it there."""
        held = self[param]
        if not (isinstance(held, Entry) and held.caches is self.caches):
            self.store(param, held := Entry(held, self.caches))
        return held


def is_initial(held: Any) -> bool:
    return isinstance(held, Entry) and held.is_initial()


def _clear(caches: Iterable[Cache]) -> None:
    for cache in caches:
        cache.clear()
