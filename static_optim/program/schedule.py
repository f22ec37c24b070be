"""Taking the buckets of a step through their programs, and through the meetings between them."""

from collections.abc import Callable
from itertools import compress, product
from typing import Any

import torch
from torch import Tensor

from static_optim.program.graph import Program, specialized
from static_optim.program.slots import Control, Gradients, Slot, share

Progress = tuple[list[Slot], Any]  # the slots that have gradients, and the runner's own notes


class Runner:
    """A backend's way of applying one program to one bucket of slots, a segment at a time."""

    def __init__(self, slots: list[Slot], program: Program | None) -> None:
        self.slots, self.program = slots, program

    def begin(self, gradients: Gradients, control: Control) -> Progress | None:
        """None if there is nothing to do."""
        raise NotImplementedError

    def resume(
        self, segment: int, progress: Progress, answers: list[Tensor]
    ) -> tuple[Progress, list[Tensor]]:
        """Run a segment, given the answers at the last meeting. Also returns its next offers."""
        raise NotImplementedError


class Schedule:
    """Runners in a fixed order. Dynamo traces `run`, so that reads only plain containers."""

    def __init__(self, runners: list[Runner], indices: list[list[int] | None]) -> None:
        self.runners, self.indices = runners, indices
        programs = {i: r.program for i, r in enumerate(runners) if r.program and r.program.times}
        self.last_segments = [len(r.program.times) if r.program else 0 for r in runners]
        # For each time: who comes, from which segment, and the tables at which they then sit
        self.rounds: list[tuple[list[tuple[int, int]], list[tuple[Any, list[Any]]]]] = []
        for time in sorted({time for program in programs.values() for time in program.times}):
            coming = [(i, p.times.index(time)) for i, p in programs.items() if time in p.times]
            tables: dict[Any, list[Any]] = {}
            for index, segment in coming:
                for place, node in enumerate(programs[index].segments[segment].ends_with):
                    among = node.op.epoch is not None and runners[index].slots[0].algorithm
                    seat = index, place, node.op.detail, node.op.spans_ranks
                    tables.setdefault((node.op.settle, among), []).append(seat)
            # Ranks that hold different parameters must still come to the tables in one order.
            keys = sorted(tables, key=lambda key: key[1].__name__ if key[1] else "")
            self.rounds.append((coming, [(key[0], tables[key]) for key in keys]))

    def run(self, gradients: Gradients, control: Control) -> None:
        if len(self.rounds) > 0:
            self.finish(self.begin(gradients, control))
            return
        for index, runner in enumerate(self.runners):  # the first launch need not wait for others
            progress = runner.begin(share(gradients, self.indices[index]), control)
            if progress is not None:
                runner.resume(0, progress, [])

    def begin(self, gradients: Gradients, control: Control) -> list[Any]:
        return [
            runner.begin(share(gradients, self.indices[index]), control)
            for index, runner in enumerate(self.runners)
        ]

    def finish(self, progress: list[Any]) -> None:
        values: list[list[Tensor]] = [[] for _ in self.runners]
        for coming, tables in self.rounds:
            for index, segment in coming:
                if progress[index] is not None:
                    resumed = self.runners[index].resume(segment, progress[index], values[index])
                    progress[index], values[index] = resumed[0], list(resumed[1])
            for settle, all_seats in tables:
                seats = [seat for seat in all_seats if progress[seat[0]] is not None]
                offers = [
                    (progress[i][0], values[i][place], detail) for i, place, detail, _ in seats
                ]
                if len(offers) == 0 and all_seats[0][3]:
                    device = self.runners[all_seats[0][0]].slots[0].param.device
                    settle([([], torch.zeros(1, device=device), all_seats[0][2])])
                for position, answer in enumerate(settle(offers) if len(offers) > 0 else []):
                    values[seats[position][0]][seats[position][1]] = answer
        for index, runner in enumerate(self.runners):
            if progress[index] is not None:
                runner.resume(self.last_segments[index], progress[index], values[index])
                progress[index], values[index] = None, []

    def sums(self, gradients: Gradients, control: Control) -> list[Tensor]:
        """For a program whose one purpose is a total: each bucket's share of it."""
        return [
            self.runners[index].resume(0, progress, [])[1][0].sum()
            for index, progress in enumerate(self.begin(gradients, control))
            if progress is not None
        ]


class Periodic:
    """A schedule for each choice of the periods that are due, where the host knows that."""

    def __init__(self, periods: list[int], build: Callable[[Callable[[Program], Program]], Any]):
        self.periods, self._build = periods, build
        self._schedules: dict[tuple[bool, ...], Any] = {}  # () for when the host does not know

    def run(self, gradients: Gradients, control: Control) -> None:
        dues = [control.clock.known_due(period) for period in self.periods]
        key: Any = () if None in dues else tuple(dues)
        for schedule in self._schedules[key] if key in self._schedules else self._add(key):
            schedule.run(gradients, control)

    def prepare(self, for_each_choice: bool) -> None:
        """Traced code can build none."""
        choices = product((False, True), repeat=len(self.periods)) if for_each_choice else ()
        for key in [(), *choices]:
            self._add(key)

    def _add(self, key: tuple[bool, ...]) -> Any:
        due = frozenset(compress(self.periods, key))
        self._schedules[key] = self._build(lambda p: specialized(p, due) if key else p)
        return self._schedules[key]
