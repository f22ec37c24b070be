"""What surrounds every rule: counting, scaling, precision and writing back."""

import torch
from torch import Tensor

from static_optim.program.slots import Control, Task
from static_optim.rules.algorithm import Hyperparameters, Tensors
from static_optim.rules.precision import (
    HALF_DTYPES,
    compute_dtype,
    dither_threshold,
    round_dithered,
    round_to_nearest,
)
from static_optim.rules.state import PARAM, RESIDUAL, STEP


def advance(
    task: Task, tensors: Tensors, grad: Tensor, hp: Hyperparameters, multiplier: Tensor | None
) -> Tensors:
    """The new value of each stored tensor that changes. Pure: every backend runs or traces this."""
    before = widen(tensors)
    state = {name: value for name, value in before.items() if name != PARAM}
    if task.counts:
        state[STEP] = state[STEP] + 1
    step = state[STEP]
    for name in task.anchors:
        state[name] = torch.where(tensors[STEP] == 0, before[PARAM], state[name])
    hp = {**hp, **dict(task.facts), "t": step.to(hp["lr"].dtype)}

    grad = grad.to(before[PARAM].dtype)
    if multiplier is not None:
        grad = grad * multiplier
    if hp["maximize"]:
        grad = -grad

    param, changed = task.rule(before[PARAM], grad, dict(state), hp)

    after: Tensors = {}
    for name, value in {**state, **changed, PARAM: param}.items():
        if name not in before:
            raise KeyError(f"the rule returned state {name!r}, which was not declared")
        if value is not before[name]:
            after[name] = value
    return narrow(after, tensors, step)


def widen(tensors: Tensors) -> Tensors:
    """Stored tensors in at least float32, with the weight's residual added back."""
    wide = {
        name: tensor.to(compute_dtype(tensor.dtype)) if tensor.dtype in HALF_DTYPES else tensor
        for name, tensor in tensors.items()
    }
    if RESIDUAL in wide:
        weight, exact = wide[PARAM], wide[PARAM] + wide.pop(RESIDUAL)
        # A residual too large to be this weight's own is left from one that has been overwritten.
        nearest = round_to_nearest(exact, tensors[PARAM].dtype)
        wide[PARAM] = torch.where(_is_as_near(weight, nearest, exact), exact, weight)
    return wide


def narrow(values: Tensors, tensors: Tensors, step: Tensor) -> Tensors:
    """New `values` in the dtypes of the stored `tensors`: the inverse of `widen`."""
    narrowed = {}
    for name, value in values.items():
        dtype = tensors[name].dtype
        if name == PARAM and RESIDUAL in tensors:
            exact, weight = value.float(), tensors[PARAM].float()
            nearest = round_to_nearest(exact, dtype)
            value = torch.where(_is_as_near(weight, nearest, exact), weight, nearest)  # on a tie
            residual = torch.where(exact == value, 0.0, exact - value)  # inf - inf is NaN
            narrowed[RESIDUAL] = residual.to(tensors[RESIDUAL].dtype)
        elif name != PARAM and dtype == torch.bfloat16:
            value = round_dithered(value.float(), dither_threshold(step))
        narrowed[name] = value.to(dtype)
    return narrowed


def _is_as_near(weight: Tensor, nearest: Tensor, exact: Tensor) -> Tensor:
    return (exact - weight).abs() <= (exact - nearest).abs()


def write(target: Tensor, value: Tensor, control: Control) -> None:
    if control.skip is not None:
        value = torch.where(control.skip.to(target.device), target, value)
    target.copy_(value)
