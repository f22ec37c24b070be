"""A dictionary that reports writes, so that a step need not search for what has changed."""

from operator import is_
from typing import Any


class WatchedDict(dict[Any, Any]):
    """A dict that calls `changed` after every write. A copy or a pickle of it is a plain dict.

    It may stand in for a caller's dict, its `origin`, which torch would have kept as it is. Writes
    here go on to the origin, and `pull` fetches those that were made there.
    """

    origin: dict[Any, Any] | None = None

    def changed(self, key: Any, previous: Any) -> None:
        raise NotImplementedError

    def pull(self) -> None:
        origin = self.origin
        if origin is None or (
            len(origin) == len(self)
            and all(map(is_, origin.values(), self.values()))
            and all(map(is_, origin, self))
        ):
            return
        wanted = dict(origin)
        for key in self.keys() - wanted.keys():
            del self[key]
        for key, value in wanted.items():
            if key not in self or self[key] is not value:
                self[key] = value
        # With the same keys in the same order, the test above can pass again.
        ordered = {key: self[key] for key in origin if key in self}
        dict.clear(self)
        dict.update(self, ordered)

    def store(self, key: Any, value: Any) -> None:
        """Write without reporting it."""
        dict.__setitem__(self, key, value)
        if self.origin is not None:
            self.origin[key] = value

    def __setitem__(self, key: Any, value: Any) -> None:
        previous = self.get(key)
        self.store(key, value)
        self.changed(key, previous)

    def __delitem__(self, key: Any) -> None:
        previous = dict.pop(self, key)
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
            return dict.pop(self, key, *default)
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
