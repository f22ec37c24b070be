"""Parameter groups: plain floats to their users, device tensors to the graph."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from static_optim import torch_private
from static_optim.hyperparameters import Mirror
from static_optim.ranges import checked
from static_optim.watched import Staleness, WatchedDict

if TYPE_CHECKING:
    from static_optim.optimizer import Optimizer


def checked_settings(
    algorithm: "type[Optimizer]", group: Mapping[str, Any], where: str
) -> dict[str, Any]:
    """Validate a group, and return its ranged settings as plain floats."""
    try:
        numbers = {
            name: checked(name, group.get(name), allowed)
            for name, allowed in algorithm.ranges.items()
        }
        algorithm.check_group({**group, **numbers})
    except ValueError as error:
        raise ValueError(f"{algorithm.__name__}, {where}: {error}") from None
    return numbers


class ParamGroup(WatchedDict):
    """An entry of `param_groups`. Writing a number to it also writes that number to the device.

    Any other change that concerns the rule marks the plan stale. So does a bad number, which the
    next step refuses: some schedulers overshoot zero after the last step, where it does no harm.
    """

    def __init__(self, items: Mapping[str, Any]) -> None:
        super().__init__(items)
        self.algorithm: type[Optimizer] | None = None
        self.mirrors: dict[torch.device, Mirror] = {}
        # Dynamo cannot be trusted with a dict subclass, so compiled code reads this twin.
        self.twin = dict(items)
        self._constant_names: list[str] = []
        self._declared: set[str] = set()

    def bind(
        self, algorithm: "type[Optimizer]", setting_names: Iterable[str], staleness: Staleness
    ) -> None:
        """Mirror this group, already validated, on the devices of its parameters."""
        kept = self.mirrors if algorithm is self.algorithm else {}
        devices = dict.fromkeys(param.device for param in self["params"]) or [torch.device("cpu")]
        self.mirrors = {
            device: kept.get(device) or Mirror(algorithm.ranges, device) for device in devices
        }
        self.algorithm, self.staleness = algorithm, staleness
        self._constant_names = [name for name in setting_names if name not in algorithm.ranges]
        self._declared = self._state_names()
        for mirror in self.mirrors.values():
            mirror.constants = {name: self[name] for name in self._constant_names}
        for name in algorithm.ranges:
            self._mirror_number(name)

    def changed(self, key: Any, previous: Any) -> None:
        if key in self:
            self.twin[key] = self[key]
        else:
            self.twin.pop(key, None)
        if self.algorithm is None or self.staleness is None:
            return
        if key in self.algorithm.ranges:
            self.staleness.stale |= not self._mirror_number(key)
            # Leaving zero can call for more state, as momentum does.
            if isinstance(previous, float) and previous == 0 and not self.staleness.stale:
                self.staleness.stale = not self._state_names() <= self._declared
        elif key in self._constant_names or key in ("params", "param_names"):
            super().changed(key, previous)

    def _mirror_number(self, name: str) -> bool:
        assert self.algorithm is not None
        try:
            value = checked(name, self.get(name), self.algorithm.ranges[name])
        except ValueError:
            return False
        dict.__setitem__(self, name, value)
        self.twin[name] = None  # Dynamo would guard on the number
        unmoved = [mirror.write(name, value) for mirror in self.mirrors.values()]
        return all(unmoved)

    def _state_names(self) -> set[str]:
        assert self.algorithm is not None
        return {
            name for param in self["params"][:1] for name in self.algorithm.declare(param, self)
        }


class TracedGroup:
    """A group as compiled code sees it: its numbers are tensors, so they cause no recompile."""

    def __init__(self, twin: dict[str, Any], mirror: Mirror, token: str, index: int) -> None:
        self._twin, self._mirror, self._token, self._index = twin, mirror, token, index

    def __getitem__(self, key: str) -> Any:
        return self._mirror.read()[key] if key in self._mirror.positions else self._twin[key]

    def __setitem__(self, key: str, value: Any) -> None:
        _write_outside_the_graph(self._token, self._index, key, value)

    def __contains__(self, key: str) -> bool:
        return key in self._twin

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._twin else default

    def keys(self) -> list[str]:
        return list(self._twin.keys())

    def items(self) -> list[tuple[str, Any]]:
        return [(key, self[key]) for key in self.keys()]


@torch_private.never_traced
def _write_outside_the_graph(token: str, index: int, key: str, value: Any) -> None:
    torch_private.owner_of(token).param_groups[index][key] = value
