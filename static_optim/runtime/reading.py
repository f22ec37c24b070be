"""Checking a whole state dict against an optimizer, before anything is loaded."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from static_optim.rules.algorithm import checked_settings
from static_optim.rules.state import CODES, RESIDUALS, STEP, State
from static_optim.runtime.allocation import check_shapes
from static_optim.runtime.checkpoint import (
    COUNTERS,
    FORMAT_VERSION,
    STAMP,
    Checkpoint,
    count_in,
    with_curves,
)
from static_optim.runtime.loans import Promise
from static_optim.runtime.members import Owner, named_params, will_train
from static_optim.runtime.storage import as_saved

# What torch.optim's algorithms keep. Where one is not expected, it gives another algorithm away.
_TORCH_STATE = {
    *("acc_delta", "ax", "col_var", "eta", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg"),
    *("max_exp_avg_sq", "mu", "mu_product", "prev", "row_var", "square_avg", "step_size", "sum"),
    "variance",
}


class AnotherAlgorithm(ValueError):
    """The checkpoint is sound, but it is not this optimizer's."""


def read(owner: Owner, groups: list[Any], state_dict: Mapping[str, Any]) -> Checkpoint:
    """Check all of `state_dict` against the optimizer, and change neither."""
    saved_groups = _part(state_dict, "param_groups", list | tuple)
    # The stamps come first: another version or algorithm explains every other difference.
    for saved_group, group in zip(saved_groups, groups, strict=False):
        if isinstance(saved_group, Mapping) and "saved_by" in saved_group:
            _check_stamp(saved_group, owner._algorithm_of(group).checkpoint_name())
    saved_state = _part(state_dict, "state", Mapping)
    if isinstance(saved_state, Promise):
        saved_state.lapse()
    if len(saved_groups) != len(groups):
        authors = [g["saved_by"] for g in saved_groups if isinstance(g, dict) and "saved_by" in g]
        raise AnotherAlgorithm(
            f"it has {len(saved_groups)} groups and the optimizer has {len(groups)}"
            + (f"; they were saved by {', '.join(map(str, authors))}" if authors else "")
        )

    checkpoint = Checkpoint([], {}, {}, {})
    for index, (group, saved_group) in enumerate(zip(groups, saved_groups, strict=True)):
        _read_group(owner, index, group, saved_group, saved_state, checkpoint)
    keys = {key for saved_group in saved_groups for key in saved_group["params"]}
    checkpoint.others = {key: saved_state[key] for key in saved_state if key not in keys}

    if saved_groups and "saved_by" in saved_groups[0]:
        checkpoint.counters = {name: saved_groups[0][name] for name in COUNTERS}
    else:
        steps = [int(saved[STEP]) for _, saved in checkpoint.state.values() if STEP in saved]
        checkpoint.counters = {"global_step": max(steps, default=0), "skipped_steps": 0}
    return checkpoint


def _part(state_dict: Any, key: str, kind: Any) -> Any:
    if not isinstance(state_dict, Mapping) or not isinstance(state_dict.get(key), kind):
        raise ValueError(f"it has no {key!r}, so it is cut short or not an optimizer's")
    return state_dict[key]


def _read_group(
    owner: Owner,
    index: int,
    group: Any,
    saved_group: Any,
    saved_state: Mapping[Any, Any],
    checkpoint: Checkpoint,
) -> None:
    algorithm = owner._algorithm_of(group)
    if not isinstance(saved_group, Mapping):
        raise ValueError(f"its group {index} is a {type(saved_group).__name__}, not a dict")
    ours = "saved_by" in saved_group
    states = _states_of(saved_group, saved_state, index, len(group["params"]))
    settings = {key: value for key, value in saved_group.items() if key not in ("params", *STAMP)}
    defaults = owner._settings_of(group)
    fault = "it is cut short" if ours else f"it is not a checkpoint of {algorithm.__name__}"
    refusal = ValueError if ours else AnotherAlgorithm
    # torch's `flatten_optimizer_state_dict` drops the stamp.
    if not (ours or (_counts_like_ours(states) and defaults.keys() <= settings.keys())):
        settings = {"maximize": False} | {k: _as_python(value) for k, value in settings.items()}
        try:
            algorithm.adopt(settings, states)
        except (KeyError, TypeError) as error:
            raise AnotherAlgorithm(f"{fault}: {error!r}") from None
        except ValueError as error:
            raise AnotherAlgorithm(str(error)) from None
    if missing := sorted(defaults.keys() - settings.keys()):
        raise refusal(f"group {index} lacks {missing}: {fault}")
    for key, default in defaults.items():
        if isinstance(default, bool) and not _is_flag(settings[key]):
            raise ValueError(f"{key} of group {index} must be True or False, got {settings[key]!r}")
    settings |= {key: with_curves(key, settings[key], group.get(key)) for key in algorithm.ranges}
    merged = {**group, **settings}
    checked_settings(algorithm, merged, f"group {index}")

    stateless = saved_group["stateless"].split() if ours else []
    trained = ours and (len(saved_state) > 0 or count_in(saved_group["global_step"]))
    for position, (name, param) in enumerate(named_params(group, index)):
        saved = states[position]
        if is_lazy(param):
            if count_in(saved.get(STEP, 0)) != 0:
                raise ValueError(f"{name} is lazy and has no shape yet: load the model first")
            continue
        algorithm.check_param(param, merged)
        own = owner._state_of(param, merged)
        specs = as_saved(own, saved, param)
        present = saved.keys() & (specs.keys() | _TORCH_STATE)
        expected = trained and will_train(param) and str(position) not in stateless
        if (present or expected) and (missing := sorted(specs.keys() - saved.keys() - RESIDUALS)):
            raise refusal(f"{name} lacks state {missing}: {fault}")
        if not ours and (unknown := sorted(present - specs.keys())):
            raise refusal(f"{name} has unknown state {unknown}: {fault}")
        _check_values(saved, specs, param, name)
        checkpoint.state[param] = own, saved
    checkpoint.settings.append(settings)


def _check_values(saved: dict[str, Any], specs: dict[str, State], param: Tensor, name: str) -> None:
    on_meta = [value.is_meta for value in saved.values() if isinstance(value, Tensor)]
    if not param.is_meta and any(on_meta):
        raise ValueError(f"the state of {name} is on the meta device and holds no values")
    if param.is_meta and not all(on_meta):
        raise ValueError(f"{name} is on the meta device: materialise the model first")
    check_shapes(saved, specs, param, name)
    for key in (key for key in specs if key.endswith(CODES) and key in saved):
        if saved[key].is_floating_point() and specs[key].holds:
            raise ValueError(
                f"state {key!r} of {name} must hold 8-bit codes, not {saved[key].dtype}"
            )
    _check_count(saved.get(STEP, 0), f"the step count of {name}")


def _check_count(value: Any, name: str) -> None:
    count = count_in(value)
    if count is not None and not (0 <= count < 2**31 and count.is_integer()):
        raise ValueError(f"{name} must be a whole number from 0 to 2^31 - 1, got {count:g}")


def _is_flag(value: Any) -> bool:
    value = _as_python(value)
    return not isinstance(value, str | list | tuple) and value in (False, True)


def _states_of(
    saved_group: Mapping[str, Any], saved_state: Mapping[Any, Any], index: int, count: int
) -> list[dict[str, Any]]:
    """A copy of each parameter's entry, for `adopt` to rewrite."""
    keys = saved_group.get("params")
    if not isinstance(keys, list | tuple):
        raise ValueError(f"its group {index} has no list of 'params': it is cut short")
    if len(keys) != count:
        raise AnotherAlgorithm(
            f"its group {index} has {len(keys)} parameters and the optimizer's has {count}"
        )
    entries = [saved_state.get(key, {}) for key in keys]
    if not all(isinstance(entry, Mapping) for entry in entries):
        raise ValueError(f"the state of its group {index} is not a dict for each parameter")
    return [{name: value for name, value in e.items() if value is not None} for e in entries]


def _counts_like_ours(states: list[dict[str, Any]]) -> bool:
    steps = [state[STEP] for state in states if STEP in state]
    return all(isinstance(step, Tensor) and step.dtype == torch.int32 for step in steps) and (
        bool(steps) or not any(states)
    )


def _as_python(setting: Any) -> Any:
    """Cerebras saves a group's numbers and flags as tensors, and its tags as a set."""
    if isinstance(setting, Tensor) and setting.numel() == 1:
        return setting.item()
    if isinstance(setting, set):
        return sorted(setting)  # older releases of torch load no set with weights_only=True
    return type(setting)(map(_as_python, setting)) if type(setting) in (tuple, list) else setting


def _check_stamp(saved_group: Mapping[str, Any], algorithm: str) -> None:
    version = saved_group.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, newer than {FORMAT_VERSION}: upgrade static_optim"
        )
    if saved_group["saved_by"] != algorithm:
        raise AnotherAlgorithm(f"it was saved by {saved_group['saved_by']}, not {algorithm}")
    if missing := [key for key in STAMP if key not in saved_group]:
        raise ValueError(f"a group lacks {missing}: it is cut short")
    if version != FORMAT_VERSION:
        raise ValueError(f"it has an unknown format version, {version!r}")
    if not isinstance(saved_group["stateless"], str):
        raise ValueError(f"its 'stateless' must be text, got {saved_group['stateless']!r}")
    check_shapes(saved_group, dict.fromkeys(COUNTERS, State(shape=())), Tensor(), "the optimizer")
    for name in COUNTERS:
        if saved_group[name] is None:
            raise ValueError(f"its {name} is None")
        _check_count(saved_group[name], f"its {name}")
