"""Parameter groups: plain floats to their users, device tensors to the graph."""

import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from static_optim import torch_private
from static_optim.program.settings import DeviceSettings
from static_optim.rules.algorithm import Algorithm
from static_optim.rules.direction import MASKED, MASKS
from static_optim.rules.ranges import Ranges, checked
from static_optim.runtime.watched import WatchedDict

Kind = TypeVar("Kind", bound="ParamGroup")

_ALSO_READ = ("param_names", "adjust_learning_rate", *MASKS)

# So that one dict has one stand-in, however often and to whichever optimizers it is given.
_stand_ins: "weakref.WeakValueDictionary[tuple[type, int], Any]" = weakref.WeakValueDictionary()


class ParamGroup(WatchedDict):
    """An entry of `param_groups`. Writing a number to it also writes that number to the device.

    Any other change that concerns a rule raises `version`. So does a bad number, which the next
    step refuses: some schedulers overshoot zero after the last step, where it does no harm.
    """

    origin: dict[str, Any]

    def __init__(self, origin: dict[str, Any]) -> None:
        super().__init__(origin)
        self.origin = origin
        self.version = 0
        # For a setting of its own: its value, and that of the whole optimizer, as they were given
        self.proportions: dict[str, tuple[float, float]] = {}
        self._copies: dict[tuple[type[Algorithm], Any, torch.device], DeviceSettings] = {}

    @classmethod
    def of(cls: type[Kind], group: dict[str, Any]) -> Kind:
        if isinstance(group, cls):
            return group
        if (stand_in := _stand_ins.get((cls, id(group)))) is None:
            stand_in = _stand_ins[cls, id(group)] = cls(group)
        return stand_in

    def on_device(
        self, algorithm: type[Algorithm], names: tuple[str, ...], device: torch.device
    ) -> DeviceSettings:
        """These settings on a device. The group must have been validated."""
        key = algorithm, names, device
        if key not in self._copies:
            self._copies[key] = self.new_settings(algorithm.ranges, device)
        settings = self._copies[key]
        settings.constants = {key: self.flag(key) for key in names if key not in algorithm.ranges}
        settings.constants |= {k: self[k] for k in algorithm.optional if self.get(k) is not None}
        # A user's algorithm may have a setting of the same name, and its own use for it.
        if masks := tuple(key for key in MASKS if key not in names and self.get(key)):
            settings.constants[MASKED] = masks
        for name in algorithm.ranges:
            self._send(name, algorithm, settings)
        return settings

    def flag(self, key: str) -> Any:
        return self[key]

    def share_of(self, key: str, scheduled: Any) -> Any:
        """What this group gets of a value that a schedule gives to the whole optimizer."""
        if key not in self.proportions:
            return scheduled
        own, whole = self.proportions[key]
        return scheduled * (own / whole) if whole else own

    def new_settings(self, ranges: Ranges, device: torch.device) -> DeviceSettings:
        return DeviceSettings(ranges, device)

    @torch_private.never_traced
    def changed(self, key: Any, previous: Any) -> None:
        for (algorithm, names, _), settings in self._copies.items():
            if key in algorithm.ranges:
                served = self._send(key, algorithm, settings)
                if not served or self._calls_for_state(algorithm, key, previous):
                    self.version += 1
            elif (
                key in (*names, *algorithm.optional, *_ALSO_READ) and self.get(key) is not previous
            ):
                self.version += 1

    def _send(self, name: str, algorithm: type[Algorithm], settings: DeviceSettings) -> bool:
        """Returns whether a step that is already planned reads the number right."""
        try:
            value = checked(name, self.get(name), algorithm.ranges[name])
        except ValueError:
            return False
        self.store(name, value)
        return settings.write(name, value, self)

    def _calls_for_state(self, algorithm: type[Algorithm], key: str, previous: Any) -> bool:
        """Leaving zero can, as momentum does."""
        if not (isinstance(previous, float) and previous == 0):
            return False
        sample = [param for param in self["params"] if not torch.nn.parameter.is_lazy(param)][:1]
        return not sample or not (
            algorithm.declare(sample[0], self).keys()
            <= algorithm.declare(sample[0], {**self, key: previous}).keys()
        )


class TracedGroup:
    """A group as compiled code sees it: its numbers are tensors, so they cause no recompile.

    Dynamo cannot be trusted with a dict subclass, so the rest is read from the group's origin.
    """

    def __init__(self, plan: Any, token: str, index: int) -> None:
        self._origin, self._settings = plan.origins[index], plan.settings[index]
        self._token, self._index = token, index

    def __getitem__(self, key: str) -> Any:
        if key == "params":
            return tuple(self._origin[key])  # an edit here would come after the step in the graph
        return self._settings.read()[key] if key in self._settings.positions else self._origin[key]

    def __setitem__(self, key: str, value: Any) -> None:
        _write_outside_the_graph(self._token, self._index, key, value)

    def __contains__(self, key: str) -> bool:
        return key in self._origin

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._origin else default

    def keys(self) -> list[str]:
        return list(self._origin.keys())

    def items(self) -> list[tuple[str, Any]]:
        return [(key, self[key]) for key in self.keys()]


@torch_private.never_traced
def _write_outside_the_graph(token: str, index: int, key: str, value: Any) -> None:
    group = torch_private.owner_of(token).param_groups[index]
    group[key] = list(value) if key == "params" else value
