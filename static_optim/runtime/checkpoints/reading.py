"""Checking a whole state dict against an optimizer, before anything is loaded."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from static_optim.options import (
    ADJUSTABLE,
    IN_GROUPS,
    RECENT_NORMS,
    SPIKES,
    is_placeholder,
    is_same,
)
from static_optim.rules.curve import Curve
from static_optim.rules.direction import MASKS
from static_optim.rules.keyword_parts import EMA, NORMS
from static_optim.rules.state import CODES, RESIDUALS, STEP, State
from static_optim.runtime import spikes
from static_optim.runtime.checkpoints.writing import CURVE, FORMAT_VERSION, STAMP
from static_optim.runtime.counters import SAVED as COUNTERS
from static_optim.runtime.store.aliases import LazyState
from static_optim.runtime.store.allocation import check_shapes
from static_optim.runtime.store.groups import ParamGroup
from static_optim.runtime.store.loading import Checkpoint, SavedEntry, SavedGroup, count_in
from static_optim.runtime.store.members import Terms, named_params, will_train
from static_optim.runtime.store.storage import as_saved
from static_optim.runtime.store.store import Store

# What torch.optim's algorithms keep. Where one is not expected, it gives another algorithm away.
_TORCH_STATE = {
    *("acc_delta", "ax", "col_var", "eta", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg"),
    *("max_exp_avg_sq", "mu", "mu_product", "prev", "row_var", "square_avg", "step_size", "sum"),
    "variance",
}
_ABSENT = object()  # in place of the saved form of an empty group


class AnotherAlgorithm(ValueError):
    """The checkpoint is sound, but it is not this optimizer's."""


def read(store: Store, state_dict: Mapping[str, Any]) -> Checkpoint:
    """Check all of `state_dict` against the optimizer, and change neither."""
    groups, mixture = store.groups, store.surveyor.mixture
    saved_groups = _lined_up(_part(state_dict, "param_groups", list | tuple), groups)
    # The stamps come first: another version or algorithm explains every other difference.
    for saved_group, group in zip(saved_groups, groups, strict=False):
        if isinstance(saved_group, Mapping) and "saved_by" in saved_group:
            _check_stamp(saved_group, mixture.algorithm_of(group).checkpoint_name())
    saved_state = _part(state_dict, "state", Mapping)
    if isinstance(saved_state, LazyState):
        saved_state.expire()
    if len(saved_groups) != len(groups):
        authors = [g["saved_by"] for g in saved_groups if isinstance(g, dict) and "saved_by" in g]
        raise AnotherAlgorithm(
            f"it has {len(saved_groups)} groups and the optimizer has {len(groups)}"
            + (f"; they were saved by {', '.join(map(str, authors))}" if authors else "")
        )

    pairs = list(zip(groups, saved_groups, strict=True))
    saved_groups = [group for group in saved_groups if group is not _ABSENT]
    checkpoint, adjusted = Checkpoint(), _adjusted_options(saved_groups)
    for index, (group, saved_group) in enumerate(pairs):
        if saved_group is _ABSENT:
            common = {key: x for key, x in adjusted.items() if not isinstance(x, str)}
            checkpoint.groups.append(SavedGroup(common, []))
            continue
        if not isinstance(saved_group, Mapping):
            raise ValueError(f"its group {index} is a {type(saved_group).__name__}, not a dict")
        saved_group = _in_order_of(group, saved_group)
        states = _states_of(saved_group, saved_state, index, len(group.params))
        checkpoint.groups.append(
            saved := _read_settings(store, index, saved_group, states, adjusted)
        )
        terms = store.surveyor.terms(index, _after_loading(store, group, saved), IN_GROUPS)
        store.surveyor.check_settings([(index, terms.group)])
        has_state = "saved_by" in saved_group and (
            saved_state or count_in(saved_group["global_step"])
        )
        checkpoint.entries |= _read_entries(
            store, index, terms, saved_group, states, bool(has_state)
        )
    keys = {key for saved_group in saved_groups for key in saved_group["params"]}
    checkpoint.foreign = copy.deepcopy({k: saved_state[k] for k in saved_state if k not in keys})

    if saved_groups and "saved_by" in saved_groups[0]:
        checkpoint.counters = {name: saved_groups[0][name] for name in COUNTERS}
    else:
        steps = [int(saved[STEP]) for _, saved, _ in checkpoint.entries.values() if STEP in saved]
        checkpoint.counters = {"global_step": max(steps, default=0), "skipped_steps": 0}
    checkpoint.counters[RECENT_NORMS] = _recent_norms(saved_groups[0] if saved_groups else {})
    return checkpoint


def _lined_up(saved: list[Any], groups: list[ParamGroup]) -> list[Any]:
    """A saved group for each live one, if only their empty groups differ."""
    filled = [
        group for group in saved if not isinstance(group, Mapping) or group.get("params") != []
    ]
    if len(saved) == len(groups) or len(filled) != sum(bool(group.params) for group in groups):
        return saved
    if len(saved) > len(groups) and all("initial_lr" in x for x in saved if isinstance(x, Mapping)):
        warnings.warn(
            f"This checkpoint's scheduler had {len(saved)} groups, some of them empty, and the "
            f"optimizer has {len(groups)}. To load the state of one of torch's schedulers too, "
            "build Hybrid with attach(model, keep_empty_groups=True).",
            stacklevel=4,
        )
    return [filled.pop(0) if group.params else _ABSENT for group in groups]


def _in_order_of(group: ParamGroup, saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """The saved group, rearranged if it has the group's names in another order."""
    names, theirs = group.get("param_names"), saved.get("param_names")
    if not (names and isinstance(theirs, list) and len(theirs) == len(saved.get("params") or ())):
        return saved
    places = {name: place for place, name in enumerate(theirs)}
    if names == theirs or len(places) != len(names) or places.keys() != set(names):
        return saved
    order = [places[name] for name in names]
    changes = {"params": [saved["params"][place] for place in order], "param_names": list(names)}
    if isinstance(stateless := saved.get("stateless"), str):
        frozen = set(stateless.split())
        changes["stateless"] = " ".join(str(i) for i, x in enumerate(order) if str(x) in frozen)  # type: ignore[assignment]
    return {**saved, **changes}


def _recent_norms(saved_group: Mapping[str, Any]) -> Any:
    """Those of `skip_spikes`. A run that did not have it starts with none."""
    held = saved_group.get(SPIKES)
    if not (isinstance(held, Mapping) and RECENT_NORMS in held):
        return spikes.EMPTY
    if not isinstance(recent := held[RECENT_NORMS], Tensor) or recent.shape != (spikes.WINDOW,):
        raise ValueError(f"its {RECENT_NORMS} must be a tensor of {spikes.WINDOW} numbers")
    return recent


def _part(state_dict: Any, key: str, kind: Any) -> Any:
    if not isinstance(state_dict, Mapping) or not isinstance(state_dict.get(key), kind):
        raise ValueError(f"it has no {key!r}, so it is cut short or not an optimizer's")
    return state_dict[key]


def _refusal(terms: Terms, saved_group: Mapping[str, Any], problem: str) -> ValueError:
    if "saved_by" in saved_group:
        return ValueError(f"{problem}: it is cut short")
    return AnotherAlgorithm(f"{problem}: it is not a checkpoint of {terms.algorithm.__name__}")


def _adjusted_options(saved_groups: list[Any]) -> dict[str, Any]:
    """The options that had been changed in the course of the run, in all its groups alike."""
    if not all(isinstance(group, Mapping) and "saved_by" in group for group in saved_groups):
        return {}
    found = {key: [group.get(key, {}) for group in saved_groups] for key in ADJUSTABLE}
    return {
        key: values[0]
        for key, values in found.items()
        if values and not is_placeholder(values[0]) and all(x == values[0] for x in values)
    }


def _read_settings(
    store: Store,
    index: int,
    saved_group: Mapping[str, Any],
    states: list[dict[str, Any]],
    adjusted: dict[str, Any],
) -> SavedGroup:
    """A group's settings in our terms. Another library's `states` are translated in place."""
    group, mixture, ours = store.groups[index], store.surveyor.mixture, "saved_by" in saved_group
    algorithm, defaults = mixture.algorithm_of(group), mixture.settings_of(group)
    terms = Terms(group, algorithm, tuple(defaults), store.surveyor.options)
    options = [key for key in (*IN_GROUPS, "differentiable") if key not in defaults]
    settings = {k: v for k, v in saved_group.items() if k not in ("params", *STAMP, *options)}
    # torch's `flatten_optimizer_state_dict` drops the stamp.
    if not (ours or (_counts_like_ours(states) and defaults.keys() <= settings.keys())):
        settings = {"maximize": False} | {k: _as_python(value) for k, value in settings.items()}
        try:
            algorithm.adopt(settings, states)
        except (KeyError, TypeError) as error:
            raise _refusal(terms, saved_group, repr(error)) from None
        except ValueError as error:
            raise AnotherAlgorithm(str(error)) from None
    if missing := sorted(defaults.keys() - settings.keys()):
        raise _refusal(terms, saved_group, f"group {index} lacks {missing}")
    for key, default in defaults.items():
        if isinstance(default, bool) and not _is_flag(settings[key]):
            raise ValueError(f"{key} of group {index} must be True or False, got {settings[key]!r}")
    settings = copy.deepcopy(settings)
    settings |= {key: _with_curves(key, settings[key], group.get(key)) for key in algorithm.ranges}
    mixture.amend_saved(group, settings)
    if EMA in options and saved_group.get(EMA) is not None:
        settings[EMA] = _with_curves(EMA, saved_group[EMA], group.get(EMA))
    if not ours:
        return SavedGroup(settings, [])
    for key in (key for key in ADJUSTABLE if key in options):
        built = getattr(terms.options, key)
        value = _with_curves(key, adjusted[key], group.get(key)) if key in adjusted else built
        if not is_same(value, group.get(key, built)):
            settings[key] = value
    switches = (*MASKS, *algorithm.optional)
    return SavedGroup(settings, [key for key in switches if key in group and key not in settings])


def _with_curves(name: str, saved: Any, held: Any) -> Any:
    """The setting that a group has after loading. `global_step` is the position on its curves."""
    if isinstance(held, tuple) and isinstance(saved, tuple | list) and len(saved) == len(held):
        return type(saved)(_with_curves(name, *pair) for pair in zip(saved, held, strict=True))
    if isinstance(saved, str) and saved.startswith(CURVE) and not isinstance(held, Curve):
        raise ValueError(f"its {name} follows {saved}: build the optimizer with a curve too")
    return held if isinstance(held, Curve) else saved


def _after_loading(store: Store, group: ParamGroup, saved: SavedGroup) -> ParamGroup:
    """A copy of the group as the load would leave it."""
    kept = {key: value for key, value in group.items() if key not in saved.switched_off}
    return store.group_type(kept | saved.settings)


def _read_entries(
    store: Store,
    index: int,
    terms: Terms,
    saved_group: Mapping[str, Any],
    states: list[dict[str, Any]],
    has_state: bool,
) -> dict[Tensor, SavedEntry]:
    """The state of a group's parameters. With `has_state`, each that was trained must have some."""
    entries, ours = {}, "saved_by" in saved_group
    stateless = set(saved_group["stateless"].split()) if ours else set()
    for position, (name, param) in enumerate(named_params(terms.group.origin, index)):
        saved = states[position]
        if is_lazy(param):
            if count_in(saved.get(STEP, 0)) != 0:
                raise ValueError(f"{name} is lazy and has no shape yet: load the model first")
            continue
        member = store.surveyor.checked(name, param, terms)
        member = member._replace(specs=store.surveyor.specs(param, terms))
        specs = as_saved(member.specs, saved, param)
        present = saved.keys() & (specs.keys() | _TORCH_STATE)
        expected = has_state and will_train(param) and str(position) not in stateless
        optional = RESIDUALS | _may_begin_late(terms, saved_group, param)
        if (present or expected) and (missing := sorted(specs.keys() - saved.keys() - optional)):
            raise _refusal(terms, saved_group, f"{name} lacks state {missing}")
        if not ours and (unknown := sorted(present - specs.keys())):
            raise _refusal(terms, saved_group, f"{name} has unknown state {unknown}")
        _check_values(saved, specs, param, name)
        others = saved.keys() - specs.keys() - RESIDUALS
        others -= set(NORMS) if others.issuperset(NORMS) else set()  # only of their own last step
        foreign = {key: _copied(saved[key], param.device) for key in saved if key in others}
        entries[param] = SavedEntry(member, saved, foreign)
    return entries


def _may_begin_late(terms: Terms, saved_group: Mapping[str, Any], param: Tensor) -> set[str]:
    """The state of the keyword parts, which the run that saved it need not have had."""
    had_average = saved_group.get(EMA) is not None
    parts = [part for part in terms.parts if not (had_average and EMA in part.ranges)]
    return {name for part in parts for name in part.declare(param, terms.group)}


def _copied(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True)
    if type(value) in (list, tuple):
        return type(value)(_copied(part, device) for part in value)
    if type(value) is dict:
        return {key: _copied(part, device) for key, part in value.items()}
    return copy.deepcopy(value)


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
    check_shapes(
        saved_group, dict.fromkeys(COUNTERS, State(shape=())), torch.empty(0), "the optimizer"
    )
    for name in COUNTERS:
        if saved_group[name] is None:
            raise ValueError(f"its {name} is None")
        _check_count(saved_group[name], f"its {name}")
