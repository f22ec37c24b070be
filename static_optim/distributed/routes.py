"""Choosing how each parameter is updated: with as little communication as its rule allows."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from static_optim.distributed import muon
from static_optim.distributed.layout import layout_of, local
from static_optim.distributed.runners import GatheringRunner, KernelSums, Sharding, SummingRunner
from static_optim.distributed.stages import split
from static_optim.engine.dispatch import Choice, Path, choose
from static_optim.engine.memory import is_dense
from static_optim.engine.plain import PlainRunner
from static_optim.engine.program import count_sums
from static_optim.engine.slots import Runner, Slot, Unsupported
from static_optim.engine.update import stored
from static_optim.options import Backend
from static_optim.rules.algorithm import Rule
from static_optim.rules.precision import compute_dtype
from static_optim.rules.state import PARAM

RunnerType = Callable[[list[Slot], Rule | None, list[Sharding]], Runner]


@dataclass
class Route:
    """Slots with equal runners and keys are updated together, and share their collectives."""

    runner: RunnerType
    key: Hashable
    sharding: Sharding
    path: Path


def local_slot(slot: Slot) -> Slot:
    state = {name: local(tensor) for name, tensor in slot.state.items()}
    return Slot(
        slot.name, local(slot.param), state, slot.scalars, slot.elementwise, slot.mirror, slot.rule
    )


def kernel_of(slot: Slot, rule: Rule | None) -> str | None:
    return getattr(rule or slot.rule, "kernel", None)


@dataclass
class Router:
    """Finds routes for one rule, or for each slot's own if that is None.

    A `backend` of None stands for a compiler, which must see only torch's operators.
    """

    rule: Rule | None
    backend: Backend | None

    def route(self, slot: Slot) -> Route:
        layouts = {name: layout_of(tensor) for name, tensor in stored(slot).items()}
        sharding, layout = Sharding(layouts), layouts[PARAM]
        if not layout.axes:
            return self._local(slot, sharding, self.backend)

        if kernel_of(slot, self.rule) == "muon":
            if muon.holds_whole_matrices(slot, layout):
                empty = local(slot.param).numel() == 0
                return self._local(slot, sharding, None if empty else self.backend)
            key = (layout.axes, slot.param.device, compute_dtype(slot.param.dtype))
            reason = "its shards are gathered on one rank"
            return Route(muon.MuonRunner, key, sharding, self._plain_path(slot, reason))

        sums = count_sums(slot, self.rule)
        if sums == 0:
            return self._local(slot, sharding, self.backend)
        if sums is not None and (fused := self._fused_with_sums(slot, sharding)):
            return fused
        try:
            sharding.stages = split(slot, self.rule, layouts)
        except Unsupported as obstacle:
            path = self._plain_path(slot, f"all its shards and state are gathered: {obstacle}")
            return Route(GatheringRunner, None, sharding, path)
        count = len(sharding.stages) - 1
        path = self._plain_path(slot, f"its shards exchange sums (rounds: {count})")
        return Route(SummingRunner, None, sharding, path)

    def _local(self, slot: Slot, sharding: Sharding, backend: Backend | None) -> Route:
        """The route of an ordinary tensor."""
        if backend is None:
            choice, path = Choice(PlainRunner), Path(slot.name, "plain", "nothing is to be fused")
        else:
            choice, path = choose(local_slot(slot), self.rule, backend)
        return Route(_silent(choice.runner), choice.key, sharding, path)

    def _fused_with_sums(self, slot: Slot, sharding: Sharding) -> Route | None:
        if self.backend is None:
            return None
        part = local_slot(slot)
        if part.param.is_cuda and not is_dense(part.param):  # other ranks might choose otherwise
            raise ValueError(f"the shard of {slot.name} has gaps in memory: make it contiguous")
        choice, path = choose(part, self.rule, self.backend)
        if path.backend != "triton":
            return None
        return Route(_summing(choice.runner), choice.key, sharding, path)

    def _plain_path(self, slot: Slot, reason: str) -> Path:
        if self.backend == "triton":
            raise ValueError(f'backend="triton" cannot update {slot.name}: {reason}')
        return Path(slot.name, "plain", reason)


# Cached, so that routes through one class compare equal.


@functools.cache
def _silent(runner: Callable[..., Runner]) -> RunnerType:
    return lambda slots, rule, shardings: runner(slots, rule)


@functools.cache
def _summing(runner: Callable[..., Runner]) -> RunnerType:
    def build(slots: list[Slot], rule: Rule | None, shardings: list[Sharding]) -> Runner:
        layouts = [sharding.layouts[PARAM] for sharding in shardings]
        return runner(slots, rule, KernelSums(layouts, slots[0].param.device))

    return build
