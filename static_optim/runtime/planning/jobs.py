"""The kinds of work that a plan can run over its slots, and what compiled code needs of them."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from static_optim.backends.dtensor.layout import local
from static_optim.program.slots import Slot, Task
from static_optim.rules.algorithm import Hyperparameters, Rule, Tensors, Update
from static_optim.rules.primitives import total
from static_optim.rules.state import STEP


@dataclass(frozen=True, eq=False)
class Job:
    """A rule to run over the slots.

    Attributes:
        slot_for: Gives a slot with the job's rule as its task, or None if it takes no part.
        is_in_step: Whether `step()` may run it.
    """

    name: str
    slot_for: Callable[[Slot], Slot | None]
    is_in_step: bool = True


def with_rule(slot: Slot, rule: Rule) -> Slot:
    """The slot under a rule that changes state but counts no step."""
    return replace(slot, task=slot.task._replace(rule=rule, counts=False, parts=()))


def _measuring(slot: Slot) -> Slot:
    state, task = {STEP: slot.state[STEP]}, Task(_measure, counts=False)
    changes: dict[str, Any] = dict(state=state, scalars=(STEP,), elementwise=(), task=task, turn=0)
    return replace(slot, param=local(slot.param), layer="", **changes)


def _measure(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
    total(grad * grad)
    return param, {}


STEP_JOB = Job("step", lambda slot: slot)
MEASURE = Job("measure", _measuring)


class Tracing:
    """What has been learnt of the compiled code that runs an optimizer. It outlasts plans.

    Attributes:
        is_expected: Whether there is any. Plans then pack the state of small tensors.
        jobs: Those that it runs.
        touches_weights: Whether it uses packed weights beside the step, and so not their buffer.
    """

    def __init__(self, jobs: Iterable[Job]) -> None:
        self.known_jobs = {job.name: job for job in (STEP_JOB, MEASURE, *jobs)}
        self.jobs: list[Job] = []
        self.is_expected = self.touches_weights = False
        self._exposed: set[int] = set()
        self._numbers: dict[Hashable, int] = {}

    def add_job(self, name: str) -> None:
        known = self.known_jobs.values()
        self.jobs = [x for x in known if x.is_in_step or x.name == name or x in self.jobs]

    def expose(self, slots: Iterable[Slot]) -> None:
        """Note that it uses these slots' own state tensors, and so must not use their buffers."""
        self._exposed.update(id(slot.param) for slot in slots)

    def is_exposed(self, slot: Slot) -> bool:
        return id(slot.param) in self._exposed

    def number(self, traits: Hashable) -> int:
        """A number above 0 that only equal traits share."""
        return self._numbers.setdefault(traits, len(self._numbers) + 1)
