"""An optimizer's plans. They are a cache: losing one loses nothing."""

from typing import Any

from torch import Tensor

from static_optim.backends.dtensor.layout import is_dtensor
from static_optim.options import Configuration
from static_optim.program.settings import DeviceSettings
from static_optim.program.slots import Gradients, Slot
from static_optim.runtime.groups import ParamGroup
from static_optim.runtime.packed import PackedPlan
from static_optim.runtime.plan import Plan
from static_optim.runtime.sharded import ShardedPlan

# DeepSpeed steps one group or shard at a time, which takes a plan for each. Together, plans may
# cover each parameter this many times.
_OVERLAP = 4


class Plans:
    def __init__(self) -> None:
        self.current: Plan | None = None
        self._others: dict[tuple[int, ...], Plan] = {}
        # Compiled code looks for these jobs' schedules on whichever plan is current.
        self.compiled_jobs: set[str] = set()
        self.are_traced = False

    def clear(self) -> None:
        self.current = None
        self._others.clear()

    def find(self, groups: list[Any]) -> Gradients | None:
        """Make a plan that serves the groups current, and return this step's gradients."""
        if self.current is not None and (gradients := self.current.gradients(groups)) is not None:
            return gradients
        key = _key(groups, [param for group in groups for param in group["params"]])
        if (other := self._others.pop(key, None)) is None:
            return None
        self._switch_to(other)
        return other.gradients(groups)

    def add(
        self,
        groups: list[ParamGroup],
        settings: list[DeviceSettings],
        slots: list[Slot],
        idle: list[Tensor],
        options: Configuration,
        stateful: int,
    ) -> Plan:
        kind: type[Plan] = ShardedPlan if any(is_dtensor(slot.param) for slot in slots) else Plan
        kind = PackedPlan if options.packed else kind
        plan = kind(groups, settings, slots, idle, options, self.are_traced)
        if options.backend == "triton":
            plan.schedules()  # refuses now what it cannot serve
        self._switch_to(plan)
        self._others.pop(_key(plan.groups, plan.members), None)
        excess = sum(1 + len(each.slots) for each in self._others.values()) - _OVERLAP * stateful
        while excess > 0:
            excess -= 1 + len(self._others.pop(next(iter(self._others))).slots)
        return plan

    def _switch_to(self, plan: Plan) -> None:
        if (before := self.current) is not None:
            self._others[_key(before.groups, before.members)] = before
        self.current = plan


def _key(groups: list[Any], members: list[Tensor]) -> tuple[int, ...]:
    return *map(id, groups), *map(id, members)
