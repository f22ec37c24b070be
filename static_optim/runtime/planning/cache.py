"""An optimizer's plans. They are a cache: losing one loses nothing."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from static_optim.backends.dtensor.layout import is_dtensor
from static_optim.program.slots import Gradients
from static_optim.runtime.planning.jobs import Job, Tracing
from static_optim.runtime.planning.packed_plan import PackedPlan
from static_optim.runtime.planning.plan import Blueprint, Plan
from static_optim.runtime.planning.sharded_plan import ShardedPlan

# DeepSpeed steps one group or shard at a time, which takes a plan for each. Together, plans may
# cover each parameter this many times.
_OVERLAP = 4


class Plans:
    def __init__(self, jobs: Iterable[Job]) -> None:
        self.current: Any = None  # a Plan, once `find` or `add` has returned
        self.tracing = Tracing(jobs)
        self._others: dict[tuple[int, ...], Plan] = {}

    def clear(self) -> None:
        self.current = None
        self._others.clear()

    def find(self, groups: list[Any]) -> Gradients | None:
        """Make a plan that serves the groups current, and return this step's gradients."""
        if self.current is not None and (gradients := self.current.gradients(groups)) is not None:
            return gradients
        key = _key(groups, [param for group in groups for param in group.params])
        if (other := self._others.pop(key, None)) is None:
            return None
        self._switch_to(other)
        return other.gradients(groups)

    def add(self, blueprint: Blueprint, stateful: int) -> Plan:
        """Make a new plan current. `stateful` is how many parameters have state, listed or not."""
        is_sharded = any(is_dtensor(slot.param) for slot in blueprint.slots)
        kind = PackedPlan if blueprint.options.packed else ShardedPlan if is_sharded else Plan
        plan = kind(blueprint, self.tracing)
        self._switch_to(plan)
        self._others.pop(_key(plan.groups, plan.all_params), None)
        excess = sum(1 + len(each.slots) for each in self._others.values()) - _OVERLAP * stateful
        while excess > 0:
            excess -= 1 + len(self._others.pop(next(iter(self._others))).slots)
        return plan

    def _switch_to(self, plan: Plan) -> None:
        if (before := self.current) is not None:
            self._others[_key(before.groups, before.all_params)] = before
        self.current = plan


def _key(groups: list[Any], params: list[Tensor]) -> tuple[int, ...]:
    return *map(id, groups), *map(id, params)
