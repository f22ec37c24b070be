"""Every call from code that Dynamo traces to the engine on the host."""

import weakref
from collections.abc import Iterator
from typing import Any, Protocol

from torch import Tensor

from static_optim import torch_private
from static_optim.program.packs import overlapped_buffers
from static_optim.program.slots import Gradients
from static_optim.rules.state import PARAM
from static_optim.runtime.counters import Counters
from static_optim.runtime.planning.cache import Plans
from static_optim.runtime.planning.plan import Plan
from static_optim.runtime.store.store import Store
from static_optim.torch_private import before_each_run, never_traced, while_tracing


class Host(Protocol):
    """The engine, as far as the bridge needs to know it."""

    store: Store
    plans: Plans
    counters: Counters

    def prepare(self) -> tuple[Plan, Gradients]: ...
    def prepare_to_write(self) -> tuple[Plan, Gradients]: ...


class Bridge:
    """Traced code reads only the current plan. These methods make sure that it is the right one."""

    def __init__(self, host: Host) -> None:
        self.token, self._host = torch_private.register(self), weakref.proxy(host)

    @while_tracing
    def add_job(self, name: str) -> None:
        """Have plans build this job for the compiler, beside those of a step."""
        self._host.plans.tracing.add_job(name)

    @before_each_run
    def prepare_to_write(self) -> None:
        self._expect_tracing()
        plan, counters = self._host.prepare_to_write()[0], self._host.counters
        counters.clock.follow(counters.global_step)
        plan.build_for_tracing()
        self._mark_static(plan)

    @before_each_run
    def prepare_to_read(self) -> None:
        self._expect_tracing()
        self._mark_static(self._host.prepare()[0])

    @while_tracing
    def watch_packs(self) -> None:
        """Have the graph traced again if it takes both a pack's buffer and a tensor inside it."""
        torch_private.review_inputs(self.token, self._expose_overlaps)

    @while_tracing
    def are_weights_touched(self) -> bool:
        """Whether traced code uses the packed weights or gradients outside the step."""
        plans = self._host.plans
        return plans.tracing.touches_weights or torch_private.are_any_traced(plans.current.packed)

    @while_tracing
    def report_idle_step(self) -> None:
        if params := self._host.plans.current.params:
            self._host.store.follower.report_idle_step(params)

    @never_traced
    def write_to_group(self, index: int, key: str, value: Any) -> None:
        self._host.store.groups[index][key] = list(value) if key == "params" else value

    def _expect_tracing(self) -> None:
        plans = self._host.plans
        # Packing moves state, which a captured CUDA graph would not survive.
        if not (plans.tracing.is_expected or self._host.counters.clock.is_replayed):
            plans.tracing.is_expected = True
            plans.clear()

    def _expose_overlaps(self, inputs: list[Tensor]) -> bool:
        plans, addresses, found = self._host.plans, overlapped_buffers(inputs), False
        for pack, slots in plans.current.packs().items() if addresses else ():
            names = {name for name, each in pack.buffers.items() if each.data_ptr() in addresses}
            plans.tracing.touches_weights |= PARAM in names
            plans.tracing.expose(slots if names - {PARAM} else ())
            found |= bool(names)
        if found:
            plans.clear()
        return found

    def _mark_static(self, plan: Plan) -> None:
        """Let CUDA graphs record the addresses of all that the step writes."""
        if plan.is_marked:
            return
        counters = self._host.counters
        tensors = [*counters.saved().values(), counters.grad_norm]
        tensors += [] if plan.clip is None else [plan.clip.vector]
        for slot in plan.slots:
            tensors += [slot.settings.vector, *slot.state.values()]
        for tensor in tensors:
            torch_private.mark_static(tensor)
        for pack in plan.packs():
            for buffer in (*pack.buffers.values(), *pack.aliases.values()):
                torch_private.mark_static_unguarded(buffer)
        plan.is_marked = True


class TracedGroup:
    """A group as compiled code sees it: its numbers are tensors, so they cause no recompile.

    Dynamo cannot be trusted with a dict subclass, so the rest is read from the group's origin.
    """

    def __init__(self, plan: Plan, bridge: Bridge, index: int) -> None:
        self._origin, self._settings, self._clip = (
            plan.origins[index],
            plan.settings[index],
            plan.clip,
        )
        self._bridge, self._index = bridge, index

    def __getitem__(self, key: str) -> Any:
        if key == "params":
            return tuple(self._origin[key])  # an edit here would come after the step in the graph
        for settings in (self._settings, self._clip):
            if settings is not None and key in settings.positions:
                return settings.read()[key]
        return self._origin[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._bridge.write_to_group(self._index, key, value)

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
