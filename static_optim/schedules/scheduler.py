"""The scheduler that writes curves into an optimizer's parameter groups."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from static_optim.rules.ranges import Range
from static_optim.runtime.optimizer import Optimizer
from static_optim.runtime.store.groups import ParamGroup
from static_optim.schedules.curves import Curve

Function = Callable[[int], float]
Schedule = Function | Mapping[str | None, Function]
"""One curve for all groups, or a curve for each tag. The tag `None` selects untagged groups."""


class Scheduler(LRScheduler):
    """Sets the learning rate, the weight decay or both from curves.

    Call `step()` after each optimizer step, outside any compiled function. It writes plain floats
    into `param_groups`, so it works with any optimizer. A group that no curve selects keeps its
    value, and so does one whose algorithm has no weight decay, such as Hybrid's Sinkhorn groups.
    A value that Hybrid was given for one algorithm keeps its ratio to Hybrid's own.

    Args:
        optimizer: Its groups are selected by their "tags", a name or a list of names.
        lr: A curve, any other function of the step, or a dict from tag to either.
        weight_decay: Likewise.

    >>> import torch, static_optim.schedules as schedules
    >>> optimizer = torch.optim.SGD(torch.nn.Linear(4, 2).parameters())
    >>> scheduler = schedules.Scheduler(optimizer, lr=schedules.Linear(0.0, 1.0, 10))
    >>> optimizer.step(); scheduler.step()
    >>> scheduler.get_last_lr()
    [0.1]
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        lr: Schedule | None = None,
        weight_decay: Schedule | None = None,
    ) -> None:
        given = {"lr": lr, "weight_decay": weight_decay}
        self.schedules = {key: schedule for key, schedule in given.items() if schedule is not None}
        for key, schedule in self.schedules.items():
            _check(key, schedule, _groups_with(key, optimizer))
        super().__init__(optimizer)

    def step(self, epoch: int | None = None) -> None:
        """Moves on by one step, or to the step `epoch`."""
        self._move_to(self.last_epoch + 1 if epoch is None else epoch)

    def get_lr(self) -> list[Any]:
        """The rates at the present step. torch's `SequentialLR` asks for them."""
        self._move_to(self.last_epoch)
        return self.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        """The position on the curves. The curves themselves come from the constructor."""
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the position from a checkpoint of this, a torch or a Cerebras scheduler."""
        if "last_epoch" not in state_dict:
            raise ValueError("not a scheduler's checkpoint: it has no 'last_epoch'")
        self._move_to(int(state_dict["last_epoch"]))

    def _move_to(self, step: int) -> None:
        if step < 0:
            raise ValueError(f"a scheduler's step must be at least 0, got {step}")
        # Work out every value first, so that a bad one changes nothing.
        updates = [
            (group, key, _value(key, curve, group, step))
            for key, schedule in self.schedules.items()
            for group in _groups_with(key, self.optimizer)
            if (curve := select(schedule, group)) is not None
        ]
        for group, key, value in updates:
            group[key] = value
        self.last_epoch = step
        self._last_lr = [group["lr"] for group in self.optimizer.param_groups]


def select(schedule: Schedule, group: Mapping[str, Any]) -> Function | None:
    """The curve that `schedule` has for `group`, if it has one."""
    if not isinstance(schedule, Mapping):
        return schedule
    tags = [tag for tag in _tags(group) if tag in schedule]
    if any(schedule[tag] is not schedule[tags[0]] for tag in tags):
        raise ValueError(f"one parameter group has the tags {tags}, which have different curves")
    return schedule[tags[0]] if tags else None


def _groups_with(key: str, optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    def varies(group: dict[str, Any]) -> bool:
        if not isinstance(optimizer, Optimizer):
            return key in group
        allowed = optimizer._engine.mixture.algorithm_of(group).ranges.get(key)
        return isinstance(allowed, Range) and allowed.low < allowed.high

    return list(filter(varies, optimizer.param_groups))


def _tags(group: Mapping[str, Any]) -> list[str | None]:
    tags = group.get("tags") or [None]
    return [tags] if isinstance(tags, str) else list(tags)


def _value(key: str, curve: Function, group: Mapping[str, Any], step: int) -> float:
    value = float(curve(step))
    if isinstance(curve, Curve):
        value *= curve.factor(group)
    if not 0 <= value < math.inf:
        raise ValueError(f"the curve for {key} gives {value} at step {step}")
    return group.share_of(key, value) if isinstance(group, ParamGroup) else value


def _check(key: str, schedule: Schedule, groups: list[dict[str, Any]]) -> None:
    if not groups:
        raise ValueError(f"the optimizer has no {key} to schedule")
    for curve in schedule.values() if isinstance(schedule, Mapping) else [schedule]:
        if not callable(curve):
            raise TypeError(f"{key} must be a function of the step, got {curve!r}")
    if isinstance(schedule, Mapping):
        present = {tag for group in groups for tag in _tags(group)}
        if missing := set(schedule) - present - {None}:
            raise ValueError(f"no parameter group has the tags {sorted(missing, key=str)}")
    for group in groups:
        select(schedule, group)
