"""What surrounds every rule: counting, scaling, precision and writing back."""

from collections.abc import Callable

import torch
from torch import Tensor

from static_optim.program.slots import Control, Task
from static_optim.rules import codes
from static_optim.rules.algorithm import Hyperparameters, Tensors, finished
from static_optim.rules.precision import (
    HALF_DTYPES,
    compute_dtype,
    dither_threshold,
    round_dithered,
    round_to_nearest,
)
from static_optim.rules.state import CODES, PARAM, RESIDUAL, RESIDUAL_CODES, SCALES, STEP
from static_optim.rules.widths import RATE_FACTOR


def advance(
    task: Task, tensors: Tensors, grad: Tensor, hp: Hyperparameters, multiplier: Tensor | None
) -> Tensors:
    """The new value of each stored tensor that changes. Pure: every backend runs or traces this."""
    before = widen(tensors, task.coded)
    state = {name: value for name, value in before.items() if name != PARAM}
    if task.counts:
        state[STEP] = state[STEP] + 1
    step = state[STEP]
    for name in task.anchors:
        state[name] = torch.where(tensors[STEP] == 0, before[PARAM], state[name])
    hp = {**hp, **dict(task.facts), "t": step.to(hp["lr"].dtype)}
    if RATE_FACTOR in hp:
        hp["lr"] = hp["lr"] * hp[RATE_FACTOR]

    grad = grad.to(before[PARAM].dtype)
    if multiplier is not None:
        grad = grad * multiplier
    if hp["maximize"]:
        grad = -grad

    given = dict(state)  # a rule ported from torch.optim may assign to it
    update = task.rule(before[PARAM], grad, given, hp)
    state.update({name: given[name] for name in state if name != STEP and name in given})
    param, changed = finished(task.parts, update, before[PARAM], grad, state, hp)

    after: Tensors = {}
    for name, value in {**state, **changed, PARAM: param}.items():
        if name not in before:
            raise KeyError(f"the rule returned state {name!r}, which was not declared")
        if value is not before[name]:
            after[name] = value
    return narrow(after, tensors, step, task.coded)


def widen(tensors: Tensors, coded: tuple[tuple[str, str], ...]) -> Tensors:
    """Stored tensors in at least float32, with the weight's residual added back."""
    wide = {
        name: tensor.to(compute_dtype(tensor.dtype)) if tensor.dtype in HALF_DTYPES else tensor
        for name, tensor in tensors.items()
    }
    for name, holds in coded:
        del wide[name + CODES], wide[name + SCALES]
        value = codes.decode(holds, tensors[name + CODES], tensors[name + SCALES])
        wide[name] = value.to(wide[PARAM].dtype)
    if RESIDUAL_CODES in wide:
        wide[PARAM] = codes.with_residual(
            wide[PARAM], wide.pop(RESIDUAL_CODES), tensors[PARAM].dtype
        )
    if RESIDUAL in wide:
        weight, exact = wide[PARAM], wide[PARAM] + wide.pop(RESIDUAL)
        # A residual too large to be this weight's own is left from one that has been overwritten.
        nearest = round_to_nearest(exact, tensors[PARAM].dtype)
        wide[PARAM] = torch.where(_is_as_near(weight, nearest, exact), exact, weight)
    return wide


def narrow(
    values: Tensors, tensors: Tensors, step: Tensor, coded: tuple[tuple[str, str], ...]
) -> Tensors:
    """New `values` in the dtypes of the stored `tensors`: the inverse of `widen`."""
    narrowed = _encoded(values, tensors, step, coded) if coded or RESIDUAL_CODES in tensors else {}
    for name, value in values.items():
        if name in narrowed or name not in tensors:
            continue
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


def _encoded(
    values: Tensors, tensors: Tensors, step: Tensor, coded: tuple[tuple[str, str], ...]
) -> Tensors:
    weight, encoded = tensors[PARAM], {}
    # State of one kind goes by the same bits of a word, and so takes a word of its own.
    kinds = [holds == "moment" for _, holds in coded]
    streams = [kinds[:index].count(kind) for index, kind in enumerate(kinds)]
    words = [codes.dither(weight, step, stream) for stream in range(1 + max([0, *streams]))]
    for index, (name, holds) in enumerate(coded):
        if name in values:
            # A rule may give one number for all, and `expand` would tie the program to a shape.
            value = torch.where(
                torch.ones_like(weight, dtype=torch.bool), values[name].float(), 0.0
            )
            pair = codes.encode(holds, value, tensors[name + SCALES], words[streams[index]])
            encoded[name + CODES], encoded[name + SCALES] = pair
    if PARAM in values and RESIDUAL_CODES in tensors:
        nearest, encoded[RESIDUAL_CODES] = codes.split_residual(
            values[PARAM].float(), weight.dtype, words[0]
        )
        encoded[PARAM] = nearest.to(weight.dtype)
    return encoded


def _is_as_near(weight: Tensor, nearest: Tensor, exact: Tensor) -> Tensor:
    return (exact - weight).abs() <= (exact - nearest).abs()


def write(
    target: Tensor, value: Tensor, control: Control, copy: Callable[..., None] | None = None
) -> None:
    if control.skip is not None:
        value = torch.where(control.skip.to(target.device), target, value)
    if copy is None:
        target.copy_(value)
    else:
        copy(target, value)
