"""The way back: torch's optimizer, with the state of ours."""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor

from static_optim.options import DEFAULTS
from static_optim.rules.curve import Curve
from static_optim.rules.direction import MASKS
from static_optim.rules.state import STEP, State
from static_optim.rules.widths import WIDTH_RATIO
from static_optim.runtime.optimizer import Optimizer
from static_optim.runtime.store.allocation import allocate
from static_optim.runtime.store.storage import converted

_LEFT_BEHIND = ("max_grad_norm", "skip_nonfinite", "skip_spikes", "ema")


def to_torch(optimizer: Optimizer) -> torch.optim.Optimizer:
    """The namesake in `torch.optim`, on the same parameters, at the same point of the run.

    Save it in any way that torch offers. It shares the state that needs no conversion, so step
    only one of the two afterwards.
    """
    name = optimizer.checkpoint_name()
    if (namesake := getattr(torch.optim, name, None)) is None:
        raise ValueError(f"torch.optim has no {name}")
    groups = [_group_for(namesake, optimizer, group) for group in optimizer.param_groups]
    theirs = namesake(groups)
    if lost := optimizer.options.differences(DEFAULTS, _LEFT_BEHIND):
        warnings.warn(f"torch.optim.{name} goes on without {', '.join(lost)}.", stacklevel=2)
    for group in optimizer.param_groups:
        for param in group["params"]:
            if (held := optimizer.state.get(param)) and held.get(STEP, 0) > 0:
                theirs.state[param] = _state_for(optimizer.declare(param, group), held, param)
    return theirs


def _group_for(namesake: Any, optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    """It is refused unless translating it back gives our settings again."""
    takes, ours = (
        inspect.signature(namesake).parameters,
        optimizer._engine.mixture.settings_of(group),
    )
    theirs = {key: group[key] for key in ours if key in takes}
    optimizer.adopt(again := {"maximize": False, **theirs}, [])
    different = [key for key in ours if key not in theirs and again.get(key) != group[key]]
    different += [key for key in (*MASKS, *optimizer.optional) if group.get(key)]
    different += [key for key, value in theirs.items() if isinstance(value, Curve)]
    if different := different + [WIDTH_RATIO] * (group.get(WIDTH_RATIO, 1) != 1):
        raise ValueError(f"torch.optim.{namesake.__name__} cannot go on with this {different[0]}")
    return theirs | {
        key: group[key] for key in ("params", "param_names", "initial_lr") if key in group
    }


def _state_for(
    declared: dict[str, State], held: dict[str, Tensor], param: Tensor
) -> dict[str, Tensor]:
    decoded = {k: allocate(declared[k], param, x) for k, x in converted(declared, held, param)}
    state = {STEP: held[STEP].reshape(()).float().cpu()}
    for key, spec in declared.items():
        value = decoded[key] if key in decoded else held[key]
        state[key] = value.reshape(()) if spec.shape == () else value.to(param.dtype)
    return state
