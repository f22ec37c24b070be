"""Parameter groups: plain floats to their users, device tensors to the graph."""

import warnings
import weakref
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from static_optim import torch_private
from static_optim.options import CLIP, CLIP_RANGE, IN_GROUPS, checked_clip, is_placeholder
from static_optim.program.settings import DeviceSettings
from static_optim.rules.algorithm import Algorithm
from static_optim.rules.curve import Curve
from static_optim.rules.direction import MASKED, MASKS
from static_optim.rules.keyword_parts import EMA, Average
from static_optim.rules.ranges import Ranges, checked
from static_optim.rules.widths import RATE_FACTOR, WIDTH_RATIO, rate_factor
from static_optim.runtime.store.watched import Mirror

_READ_BY_PLANS = frozenset(("param_names", "differentiable", WIDTH_RATIO, *MASKS, *IN_GROUPS))


class Holder(Protocol):
    """A store that holds the group."""

    def follow_in(self, group: "ParamGroup") -> None: ...


class ParamGroup(Mirror):
    """An entry of `param_groups`. Writing a number to it also writes that number to the device.

    Any other change that concerns a step raises `version`. So does a bad number, which the next
    step refuses: some schedulers overshoot zero after the last step, where it does no harm.

    Attributes:
        fallbacks: The optimizer's options. In the caller's dict, they would reach the next
            optimizer that is built from it.
        holders: The stores that expect the model to replace parameters. They get to put in the new
            ones before other code sees `group["params"]`. Our own code reads `group.params`.
    """

    def __init__(self, origin: dict[str, Any], fallbacks: dict[str, Any] | None = None) -> None:
        super().__init__(origin, fallbacks)
        self.version = 0
        self.holders: weakref.WeakSet[Holder] = weakref.WeakSet()
        self._copies: dict[tuple[Any, ...], DeviceSettings] = {}
        self._clips: dict[torch.device, DeviceSettings] = {}

    @property
    def params(self) -> list[Tensor]:
        return self.origin["params"]

    def __getitem__(self, key: Any) -> Any:
        if key == "params" and self.holders:
            for holder in list(self.holders):
                holder.follow_in(self)
        return Mirror.__getitem__(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if key == "lr" and type(held := self.origin.get(key)) is not float:
            _warn_of_lost_curve(self.origin, held, value)
        if not (key in IN_GROUPS and is_placeholder(value)):  # DeepSpeed copies saved groups in
            super().__setitem__(key, value)

    def restore(self, key: str, value: Any) -> None:
        """Write a value from a checkpoint, which is already this group's own."""
        Mirror.__setitem__(self, key, value)

    def share_of(self, key: str, scheduled: Any) -> Any:
        """What this group gets of a value that a schedule gives to the whole optimizer."""
        return scheduled

    def flag(self, key: str) -> Any:
        """A setting as a Python value, on which a rule may branch."""
        return self[key]

    # Copies on devices

    def on_device(
        self, algorithm: type[Algorithm], names: tuple[str, ...], device: torch.device
    ) -> DeviceSettings:
        """The settings of these names on a device. The group must have been validated."""
        key = algorithm, names, device, (averages := self.averages(names))
        if key not in self._copies:
            ranges = algorithm.ranges | Average.ranges if averages else algorithm.ranges
            self._copies[key] = self.new_settings(ranges, device)
        settings = self._copies[key]
        settings.constants = {key: self.flag(key) for key in names if key not in algorithm.ranges}
        settings.constants |= {k: self[k] for k in algorithm.optional if self.get(k) is not None}
        if masks := self.masks(names):
            settings.constants[MASKED] = masks
        if WIDTH_RATIO in self and WIDTH_RATIO not in names:
            settings.constants[RATE_FACTOR] = rate_factor(algorithm, self)
        for name in settings.ranges:
            self._send(name, settings)
        return settings

    def averages(self, taken: tuple[str, ...]) -> bool:
        """Whether `ema` is on, unless the algorithm has `taken` that name for itself."""
        return EMA not in taken and self.get(EMA) is not None

    def masks(self, taken: tuple[str, ...]) -> tuple[str, ...]:
        """The masks that are on, but for those whose names the algorithm has `taken` for itself."""
        return tuple(key for key in MASKS if key not in taken and self.get(key))

    def clip_on_device(self, limit: Any, device: torch.device) -> DeviceSettings:
        if device not in self._clips:
            self._clips[device] = self.new_settings({CLIP: CLIP_RANGE}, device)
        self._clips[device].write(CLIP, checked_clip(limit), self)
        return self._clips[device]

    def new_settings(self, ranges: Ranges, device: torch.device) -> DeviceSettings:
        return DeviceSettings(ranges, device)

    @torch_private.never_traced
    def changed(self, key: Any, previous: Any) -> None:
        is_new = self.origin.get(key) is not previous or key in self.fallbacks
        if key in _READ_BY_PLANS and is_new and not self._is_only_a_number(key, previous):
            self.version += 1
        for (algorithm, names, *_), settings in self._copies.items():
            if key in settings.ranges:
                is_served = self._send(key, settings)
                self.version += not is_served or self._needs_more_state(algorithm, key, previous)
            elif key in names or key in algorithm.optional:
                self.version += is_new
            elif settings.has_curves:  # whose factor may come from any key
                self.version += not all(self._send(name, settings) for name in settings.ranges)

    def _is_only_a_number(self, key: str, previous: Any) -> bool:
        """Whether an option that plans read has changed in a way that they still serve."""
        if key == EMA:
            return previous is not None and self.get(EMA) is not None
        return key == CLIP and self._send_clip(previous)

    def _send(self, name: str, settings: DeviceSettings) -> bool:
        """Write a number to the device. Returns whether existing plans read it right."""
        try:
            value = checked(name, self.get(name), settings.ranges[name])
        except ValueError:
            return False
        if name in self.origin:
            self.store(name, value)
        return settings.write(name, value, self)

    def _send_clip(self, previous: Any) -> bool:
        """Likewise for the clip. Only the first group has it on a device."""
        try:
            limit = checked_clip(self.get(CLIP))
        except ValueError:
            return False
        served = [settings.write(CLIP, limit, self) for settings in self._clips.values()]
        return limit is not None and (all(served) if served else previous is not None)

    def _needs_more_state(self, algorithm: type[Algorithm], key: str, previous: Any) -> bool:
        """Whether a setting that has left zero, as momentum may, declares state that it did not."""
        if not (isinstance(previous, float) and previous == 0):
            return False
        sample = next((param for param in self.params if not is_lazy(param)), None)
        return sample is None or not (
            algorithm.declare(sample, self.origin).keys()
            <= algorithm.declare(sample, {**self.origin, key: previous}).keys()
        )


def normalised(group: dict[str, Any], defaults: dict[str, Any], first: Any) -> dict[str, Any]:
    """A copy of a new group, with the defaults and torch's checks. `first` is group 0, if any."""
    group = _with_names_apart(group)
    # torch would walk all the groups, and needs only to know whether they have names.
    others: list[Any] = (
        [] if first is None else [{k: [] for k in ("params", "param_names") if k in first}]
    )
    scratch: Any = SimpleNamespace(defaults=defaults, param_groups=others)
    torch.optim.Optimizer.add_param_group(scratch, group | defaults | group)
    return others[-1]


def _with_names_apart(group: dict[str, Any]) -> dict[str, Any]:
    """A copy, with `(name, parameter)` pairs split as torch does from 2.6 on."""
    params = group["params"]
    if isinstance(params, Tensor | set):
        return dict(group)
    params = list(params)
    if params and all(isinstance(entry, tuple) for entry in params):
        names, params = map(list, zip(*params, strict=True))
        return {**group, "params": params, "param_names": names}
    return {**group, "params": params}


def _warn_of_lost_curve(group: dict[str, Any], held: Any, value: Any) -> None:
    has_scheduler = "initial_lr" in group
    if has_scheduler and isinstance(held, Curve) and not isinstance(value, Curve):
        warnings.warn("A scheduler has replaced the curve that was given as lr.", stacklevel=4)
