"""Dictionaries that report writes, so that a step need not search for what has changed."""

from collections.abc import Iterator
from operator import is_
from typing import Any


class WatchedDict(dict[Any, Any]):
    """A dict that calls `changed` after every write. A copy or a pickle of it is a plain dict.

    It may stand in for a caller's dict, its `origin`, which torch would have kept as it is. Writes
    here go on to the origin, and `pull` reports those that were made there.
    """

    origin: dict[Any, Any] | None = None

    def changed(self, key: Any, previous: Any) -> None:
        raise NotImplementedError

    def pull(self) -> None:
        origin = self.origin
        if origin is None or (
            len(origin) == dict.__len__(self)
            and all(map(is_, origin.values(), dict.values(self)))
            and all(map(is_, origin, dict.keys(self)))
        ):
            return
        wanted, known = dict(origin), dict(dict.items(self))
        for key in known.keys() - wanted.keys():
            del self[key]
        for key, value in wanted.items():
            if key not in known or known[key] is not value:
                self[key] = value
        # With the same keys in the same order, the test above can pass again.
        dict.clear(self)
        dict.update(self, origin)

    def store(self, key: Any, value: Any) -> None:
        """Write without reporting it."""
        dict.__setitem__(self, key, value)
        if self.origin is not None:
            self.origin[key] = value

    def __setitem__(self, key: Any, value: Any) -> None:
        previous = dict.get(self, key)
        self.store(key, value)
        self.changed(key, previous)

    def __delitem__(self, key: Any) -> None:
        if not (key in self or dict.__contains__(self, key)):
            raise KeyError(key)
        previous = dict.pop(self, key, None)
        if self.origin is not None:
            self.origin.pop(key, None)
        self.changed(key, previous)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())

    # dict's own versions of the methods below bypass __setitem__ and __delitem__.

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __ior__(self, other: Any) -> "WatchedDict":  # type: ignore[misc]
        self.update(other)
        return self

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self.get(key)

    def pop(self, key: Any, *default: Any) -> Any:
        if key not in self:
            return {}.pop(key, *default)
        value = self[key]
        del self[key]
        return value

    def popitem(self) -> tuple[Any, Any]:
        if not self:
            raise KeyError("popitem(): dictionary is empty")
        key = next(reversed(self))
        return key, self.pop(key)

    def clear(self) -> None:
        for key in list(self):
            del self[key]


class Mirror(WatchedDict):
    """A watched dict that reads its origin, so that a write there shows before any `pull`.

    Attributes:
        fallbacks: Items that it shows wherever the origin has none, and keeps out of the origin.
    """

    origin: dict[Any, Any]

    def __init__(self, origin: dict[Any, Any], fallbacks: dict[Any, Any] | None = None) -> None:
        super().__init__(origin)
        self.origin, self.fallbacks = origin, fallbacks or {}

    def contents(self) -> dict[Any, Any]:
        return self.origin | self.fallbacks | self.origin if self.fallbacks else self.origin

    def __getitem__(self, key: Any) -> Any:
        return self.origin[key] if key in self.origin else self.fallbacks[key]

    def __delitem__(self, key: Any) -> None:
        if key in self.fallbacks:
            self.store(key, self.origin.get(key, self.fallbacks.pop(key)))
        super().__delitem__(key)

    def __contains__(self, key: Any) -> bool:
        return key in self.origin or key in self.fallbacks

    def __iter__(self) -> Iterator[Any]:  # this also makes `dict(self)` and `**self` call the above
        return iter(self.contents())

    def __len__(self) -> int:
        return len(self.contents())

    def __eq__(self, other: object) -> bool:
        return self.contents() == (other.contents() if isinstance(other, Mirror) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return repr(self.contents())

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def keys(self) -> Any:
        return self.contents().keys()

    def values(self) -> Any:
        return {key: self[key] for key in self}.values()

    def items(self) -> Any:
        return {key: self[key] for key in self}.items()
