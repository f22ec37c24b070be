"""Runners that write nothing. They are given each step's tensors, and collect the new values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from static_optim.backends.lists import ListRunner, ListWriter
from static_optim.backends.plain import active, advance_alone, on_copies
from static_optim.program.graph import Kind, Program
from static_optim.program.memory import is_ordinary
from static_optim.program.schedule import Progress, Runner
from static_optim.program.settings import DeviceSettings, arrange
from static_optim.program.slots import Control, Gradients, Slot
from static_optim.rules.algorithm import Hyperparameters, Tensors
from static_optim.rules.primitives import primitive
from static_optim.rules.state import PARAM


class Numbers:
    """In place of a group's `DeviceSettings`: the cells of its vector, as the caller gives them."""

    def __init__(self, layout: DeviceSettings, cells: list[Tensor]) -> None:
        self.layout, self.cells = layout, cells

    def number(self, index: int) -> Tensor:
        return self.cells[index]

    def read(self, steps_taken: Tensor) -> Hyperparameters:
        return arrange(self.cells, self.layout.positions, self.layout.constants, steps_taken)


class Held:
    """In place of a slot: its tensors in one step, and what has come of them.

    They are all in a dict, because Dynamo loses an attribute that is set after a `torch.cond`.
    """

    def __init__(self, slot: Slot, param: Tensor, state: Tensors, settings: Any) -> None:
        self.tensors, self.settings = {**state, PARAM: param}, settings
        self.scalars, self.layer = slot.scalars, slot.layer

    @property
    def param(self) -> Tensor:
        return self.tensors[PARAM]

    @property
    def state(self) -> Tensors:
        return {name: tensor for name, tensor in self.tensors.items() if name != PARAM}

    def put(self, name: str, value: Tensor, skip: Tensor | None) -> None:
        old = self.tensors[name]
        if value.shape != old.shape:
            value = value.reshape(old.shape) if old.numel() == 1 else value.expand(old.shape)
        value = value if value.dtype == old.dtype else value.to(old.dtype)
        value = value if skip is None else torch.where(skip, old, value)
        if is_ordinary(old) and old.is_contiguous():  # other strides would compile again
            value = value.reshape(()).clone()[None] if name in self.scalars else value.contiguous()
        self.tensors[name] = value


def _active(gradients: Gradients, control: Control) -> Progress | None:
    """These runners get a pair in place of each gradient: the `Held`, and its gradient or None."""
    pairs: Any = gradients.tensors
    return active([pair[0] for pair in pairs], Gradients([pair[1] for pair in pairs]), control)


class PureRunner(ListRunner):
    """A program in ATen's operators alone, with a bucket's scalars as vectors."""

    writer = ListWriter

    def begin(self, gradients: Gradients, control: Control) -> Progress | None:
        return _active(gradients, control)

    def stored(self, slots: list[Any], name: str) -> list[Tensor]:
        return [held.tensors[name] for held in slots]

    def store(self, slots: list[Any], name: str, values: Any, control: Control) -> None:
        if self.vectorised and name in slots[0].scalars:
            values = values.expand(len(slots)).split(1)
        for index, held in enumerate(slots):
            held.put(name, values[index], control.skip)


class _ScalarsApart(ListWriter):
    vectorised = False


class PureRunnerForXla(PureRunner):
    """Each tensor works out its own scalars, so that equal tensors share one compiled kernel."""

    writer = _ScalarsApart

    def __init__(self, slots: list[Slot], program: Program, device: Any = None) -> None:
        super().__init__(slots, program, device)
        if len(self.segments) == 1 and not program.of_kind(Kind.BATCHED):
            ((function, sources),) = self.segments
            self.segments = [(partial(independently, function), sources)]


@primitive
def independently(function: Callable[..., Any], count: int, *operands: Any) -> Any:
    """Calls a program in which no tensor depends on another, so a backend may take them apart."""
    return function(count, *operands)


class PureUntracedRunner(Runner):
    """For one slot whose rule cannot be traced."""

    def __init__(self, slots: list[Slot]) -> None:
        super().__init__(slots, None)
        self.task = slots[0].task._replace(rule=on_copies(slots[0].task.rule))

    def begin(self, gradients: Gradients, control: Control) -> Progress | None:
        return _active(gradients, control)

    def resume(self, segment: int, progress: Any, answers: Any) -> tuple[Progress, Any]:
        (held,), ((grad,), control, _) = progress
        steps_taken = control.clock.count.reshape(())
        hp = {**held.settings.read(steps_taken), "global_step": steps_taken + 1}
        tensors = {k: x.reshape(()) if k in held.scalars else x for k, x in held.state.items()}
        tensors[PARAM] = held.param.clone()
        for name, value in advance_alone(self.task, tensors, grad, hp, control.multiplier).items():
            held.put(name, value, control.skip)
        return progress, []
