"""Each parameter's norms: keeping them right in steps that pass it by, and handing them out."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from static_optim.program.memory import is_ordinary
from static_optim.program.slots import Control, Gradients, Slot, Task
from static_optim.program.streams import is_capturing
from static_optim.rules.algorithm import Hyperparameters, Tensors, Update
from static_optim.rules.keyword_parts import GRAD_NORM, NORMS, UPDATE_NORM, WEIGHT_NORM, Norms, norm
from static_optim.rules.state import STEP
from static_optim.runtime.planning.jobs import Job
from static_optim.runtime.planning.plan import Plan
from static_optim.runtime.store.allocation import assign

OF_THIS_STEP = GRAD_NORM, UPDATE_NORM  # the weight's norm holds until its next update


class Statistics(dict[str, Tensor]):
    """`"grad_norm"`, `"weight_norm"` and `"update_norm"`, as vectors. It prints as a table.

    Attributes:
        names: Each entry's parameter. One whose name is not known is described by its place.

    >>> import torch, static_optim
    >>> model = torch.nn.Linear(4, 1)
    >>> optimizer = static_optim.SGD(model.named_parameters(), statistics=True)
    >>> model(torch.full((4,), torch.inf)).backward(); optimizer.step()
    >>> optimizer.statistics().nonfinite()
    ['weight']
    """

    def __init__(self, vectors: Any = (), names: Iterable[str] = ()) -> None:
        super().__init__(vectors)
        self.names = list(names)

    def nonfinite(self) -> list[str]:
        """The names of the parameters whose gradient norm is infinite or NaN."""
        norms = zip(self.names, self[GRAD_NORM].tolist(), strict=True)
        return [name for name, value in norms if not math.isfinite(value)]

    def largest(self, key: str = GRAD_NORM) -> str:
        """The name of the parameter with the largest of these norms. NaN counts as largest."""
        return self.names[int(self[key].argmax())]

    def scalars(self) -> dict[str, float]:
        """Every number, under a key such as `"grad_norm/head.weight"`, as loggers take them."""
        return {
            f"{key}/{name}": value
            for key, vector in self.items()
            for name, value in zip(self.names, vector.tolist(), strict=True)
        }

    def __str__(self) -> str:
        width = max(map(len, ["parameter", *self.names]))
        columns = [[key, *(f"{x:.4g}" for x in vector.tolist())] for key, vector in self.items()]
        return "\n".join(
            name.ljust(width) + "".join(cell.rjust(13) for cell in cells)
            for name, *cells in zip(["parameter", *self.names], *columns, strict=True)
        )

    __repr__ = __str__


def read(plan: Plan, device: torch.device, model: nn.Module | None) -> Any:
    """The statistics of the trainable parameters. Compiled code gets them as a plain dict."""
    if not plan.has_statistics:
        raise RuntimeError("statistics() needs an optimizer that is built with statistics=True")
    indices = [i for i, p in enumerate(plan.params) if p.requires_grad or p.grad is not None]
    vectors = {key: plan.cells.vector(indices, key, device) for key in NORMS}
    if is_dynamo_compiling():
        return vectors
    known = _names(plan, model)
    return Statistics(vectors, [known.get(plan.params[i], plan.slots[i].name) for i in indices])


def _names(plan: Plan, model: nn.Module | None) -> dict[Tensor, str]:
    names: dict[Tensor, str] = {}
    for group in plan.groups:
        names |= zip(group.params, group.get("param_names", ()), strict=False)
    return names | {p: name for name, p in (() if model is None else model.named_parameters())}


def measure_weights(slots: list[Slot]) -> None:
    """Fill in the weights' norms before a plan's first step, which may be skipped."""
    for slot in slots:
        if is_ordinary(slot.param) and not is_capturing(slot.param.device):
            weight = slot.state[WEIGHT_NORM]
            assign(weight, torch.linalg.vector_norm(slot.param.detach(), dtype=weight.dtype))


def clear_idle(plan: Plan, gradients: Gradients) -> None:
    """Zero the norms of this step for the parameters that have no gradient in it."""
    for index in plan.without_gradients(gradients):
        for key in OF_THIS_STEP:
            plan.cells.one(index, key).zero_()


def record_gradients(plan: Plan, gradients: Gradients, control: Control) -> None:
    """Take the gradients' norms in a pass of their own, which no skip can stop."""
    plan.apply(gradients, Control(control.clock, control.multiplier, None, None), RECORD)


def sum_of_squares(plan: Plan, gradients: Gradients, control: Control) -> Tensor | None:
    """`plan.sum_of_squares`, by the one pass that also records each gradient's norm."""
    record_gradients(plan, gradients, control)
    every = list(range(len(plan.slots)))
    norms = plan.cells.vector(every, GRAD_NORM, control.clock.count.device)
    return plan.over_stages((norms * norms).sum(), control)


def _recording(slot: Slot) -> Slot | None:
    if not any(issubclass(part, Norms) for part in slot.task.parts):
        return None
    names = (STEP, *OF_THIS_STEP)
    state, task = {name: slot.state[name] for name in names}, Task(_record, counts=False)
    return replace(slot, state=state, scalars=names, elementwise=(), task=task, layer="")


def _record(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
    return param, {GRAD_NORM: norm(grad), UPDATE_NORM: torch.zeros_like(state[UPDATE_NORM])}


RECORD = Job("record", _recording)
