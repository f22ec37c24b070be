"""The path that works everywhere: the rule as written, for one parameter after another."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from static_optim.backends.dtensor.collectives import gather
from static_optim.backends.dtensor.layout import Layout, layout_of, local
from static_optim.program.memory import is_ordinary
from static_optim.program.schedule import Progress, Runner
from static_optim.program.slots import Control, Gradients, Slot, Task
from static_optim.program.update import advance, write
from static_optim.rules.algorithm import Hyperparameters, Rule, Tensors, Update
from static_optim.rules.primitives import context
from static_optim.rules.state import PARAM


def active(slots: list[Slot], gradients: Gradients, control: Control) -> Progress | None:
    """What `begin` returns for a runner that needs only the gradients that there are."""
    grads = [grad for grad in gradients.tensors if grad is not None]
    if len(grads) < len(slots):
        slots = [slots[index] for index, grad in enumerate(gradients.tensors) if grad is not None]
    return (slots, (grads, control, [])) if len(grads) > 0 else None


def part_of(slot: Slot, name: str) -> Tensor:
    """A stored tensor, as far as this rank holds it."""
    return local(slot.param if name == PARAM else slot.state[name])


class PlainRunner(Runner):
    def begin(self, gradients: Gradients, control: Control) -> Progress | None:
        return active(self.slots, gradients, control)

    def resume(self, segment: int, progress: Progress, answers: Any) -> tuple[Progress, Any]:
        slots, (grads, control, _) = progress
        settings, hp = None, {}
        for index, slot in enumerate(slots):
            grad = grads[index]
            if slot.settings is not settings:
                steps_taken = control.clock.count.to(grad.device).reshape(())
                settings, hp = slot.settings, slot.settings.read(steps_taken)
                hp["global_step"] = steps_taken + 1
            tensors = {name: part_of(slot, name) for name in (PARAM, *slot.state)}
            multiplier = None if control.multiplier is None else control.multiplier.to(grad.device)
            for name, value in self.advance(slot, dict(tensors), grad, hp, multiplier).items():
                value = value.reshape(tensors[name].shape) if name in slot.scalars else value
                write(tensors[name], value, control)
        return progress, []

    def advance(self, slot: Slot, tensors: Tensors, grad: Tensor, hp: Any, scale: Any) -> Tensors:
        tensors.update({name: tensors[name].reshape(()) for name in slot.scalars})
        new = advance_alone(slot.task, tensors, grad, hp, scale)
        if is_dynamo_compiling():
            return {name: value.clone() for name, value in new.items()}
        # A stored tensor that is handed on under another name must outlive the write to its own.
        held = {_memory(tensor) for tensor in tensors.values()}
        return {name: v.clone() if _memory(v) in held else v for name, v in new.items()}


def advance_alone(task: Task, tensors: Tensors, grad: Tensor, hp: Any, scale: Any) -> Tensors:
    """`advance`, which refuses a `total`, since no other parameter would join it."""
    if is_dynamo_compiling():
        return advance(task, tensors, grad, hp, scale)
    context.one_at_a_time = True
    try:
        return advance(task, tensors, grad, hp, scale)
    finally:
        context.one_at_a_time = False


def _memory(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if is_ordinary(tensor) else None


class UntracedRunner(PlainRunner):
    """For a rule that cannot be traced. It may write in place, so it works on copies."""

    def __init__(self, slots: list[Slot], program: None) -> None:
        tasks = [slot.task._replace(rule=on_copies(slot.task.rule)) for slot in slots]
        slots = [replace(slot, task=task) for slot, task in zip(slots, tasks, strict=True)]
        super().__init__(slots, program)


def on_copies(rule: Rule) -> Rule:
    def guarded(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        state.update({name: tensor.clone() for name, tensor in state.items()})
        before = param.clone()  # the rule gets the parameter itself, with its attributes
        new, changed = rule(param, grad.clone(), state, {k: _copy(v) for k, v in hp.items()})
        new, changed = new.clone(), {name: value.clone() for name, value in changed.items()}
        param.copy_(before)
        return new, changed

    return guarded


def _copy(setting: Any) -> Any:
    if type(setting) is tuple:
        return tuple([_copy(part) for part in setting])
    return setting.clone() if isinstance(setting, Tensor) else setting


class GatheringRunner(UntracedRunner):
    """For a sharded rule that cannot be traced: each rank runs it whole, and keeps its own part."""

    def __init__(self, slots: list[Slot], program: None) -> None:
        super().__init__(slots, program)
        self.layouts: dict[str, dict[str, Layout]] = {
            slot.name: {name: layout_of(t) for name, t in {PARAM: slot.param, **slot.state}.items()}
            for slot in slots
        }

    def advance(self, slot: Slot, tensors: Tensors, grad: Tensor, hp: Any, scale: Any) -> Tensors:
        layouts = self.layouts[slot.name]
        whole = {name: gather(part[None], layouts[name])[0] for name, part in tensors.items()}
        new = super().advance(slot, whole, gather(grad[None], layouts[PARAM])[0], hp, scale)
        return {
            name: v.expand(layouts[name].shape)[layouts[name].box] if layouts[name].axes else v
            for name, v in new.items()
        }
