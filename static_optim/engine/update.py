"""What surrounds every rule: counting, scaling, precision and writing back."""

import torch
from torch import Tensor

from static_optim.engine.slots import Control, Slot
from static_optim.rules.algorithm import Hyperparameters, Rule, Tensors
from static_optim.rules.precision import (
    HALF_DTYPES,
    compute_dtype,
    dither_threshold,
    round_dithered,
    round_to_nearest,
)
from static_optim.rules.state import PARAM, RESIDUAL, STEP


def stored(slot: Slot) -> Tensors:
    """The slot's state as `advance` takes it, with the parameter under the key `PARAM`."""
    tensors = {PARAM: slot.param}
    for name, tensor in slot.state.items():
        tensors[name] = tensor.reshape(()) if name in slot.scalars else tensor
    return tensors


def advance(
    rule: Rule,
    tensors: Tensors,
    grad: Tensor,
    hp: Hyperparameters,
    multiplier: Tensor | None,
    counts: bool = True,
) -> Tensors:
    """The new value of each stored tensor that changes. Pure: every backend runs or traces this."""
    before = widen(tensors)
    state = {name: value for name, value in before.items() if name != PARAM}
    if counts:
        state[STEP] = state[STEP] + 1
    step = state[STEP]
    hp = {**hp, "t": step.to(hp["lr"].dtype)}

    grad = grad.to(before[PARAM].dtype)
    if multiplier is not None:
        grad = grad * multiplier
    if hp["maximize"]:
        grad = -grad

    param, changed = rule(before[PARAM], grad, state, hp)

    after: Tensors = {}
    for name, value in {**changed, PARAM: param, STEP: changed.get(STEP, step)}.items():
        if name not in before:
            raise KeyError(f"the rule returned state {name!r}, which was not declared")
        if value is not before[name]:
            # A stored tensor handed on under another name must outlive the write to its own.
            borrowed = any([value is old for old in before.values()])  # noqa: C419 (for Dynamo)
            after[name] = value.clone() if borrowed else value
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


def commit(slot: Slot, values: Tensors, control: Control) -> None:
    """Write new values into the slot, unless the step is skipped."""
    for name, value in values.items():
        target = slot.param if name == PARAM else slot.state[name]
        write(target, value.reshape(target.shape) if name in slot.scalars else value, control)


def write(target: Tensor, value: Tensor, control: Control) -> None:
    if control.skip is not None:
        value = torch.where(control.skip.to(target.device), target, value)
    target.copy_(value)
