"""Dictionaries that report writes, so that a step need not search for what has changed."""

from typing import Any


class Staleness:
    """Raised when the optimizer's plan no longer describes its groups or its state."""

    def __init__(self) -> None:
        self.stale = True


class WatchedDict(dict[Any, Any]):
    """A dict that calls `changed` after every write. A copy or a pickle of it is a plain dict."""

    staleness: Staleness | None = None

    def changed(self, key: Any, previous: Any) -> None:
        if self.staleness is not None and self.get(key) is not previous:
            self.staleness.stale = True

    def __setitem__(self, key: Any, value: Any) -> None:
        previous = self.get(key)
        super().__setitem__(key, value)
        self.changed(key, previous)

    def __delitem__(self, key: Any) -> None:
        self.changed(key, super().pop(key))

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
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:
        previous = self.get(key)
        value = super().pop(key, *default)
        self.changed(key, previous)
        return value

    def popitem(self) -> tuple[Any, Any]:
        key, value = super().popitem()
        self.changed(key, value)
        return key, value

    def clear(self) -> None:
        for key in list(self):
            del self[key]


class StateTable(WatchedDict):
    """`optimizer.state`: like torch's, it makes an empty entry for a key that it lacks."""

    def __missing__(self, key: Any) -> WatchedDict:
        entry = WatchedDict()
        entry.staleness = self.staleness
        dict.__setitem__(self, key, entry)  # a mere look is no reason to plan again
        return entry
