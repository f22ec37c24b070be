"""The checkpoint format: torch's, with a stamp in each group.

The stamp is in the groups because torch.distributed.checkpoint drops other top-level keys.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

from static_optim.engine.binding import named_params
from static_optim.groups import checked_settings
from static_optim.state import RESIDUAL, STEP, State, assign, check_shapes, conform

if TYPE_CHECKING:
    from static_optim.optimizer import Optimizer

FORMAT_VERSION = 1
COUNTERS = ("global_step", "skipped_steps")
STAMP = ("saved_by", "format_version", "stateless", *COUNTERS)


def stamp(optimizer: "Optimizer", state_dict: dict[str, Any]) -> None:
    """Make torch's packed state plain, and say who saved it."""
    state_dict["state"] = {
        key: {name: _plain(value) for name, value in held.items()}
        for key, held in state_dict["state"].items()
        if held
    }
    for saved, group in zip(state_dict["param_groups"], optimizer.param_groups, strict=True):
        saved["saved_by"] = optimizer._algorithm_of(group).checkpoint_name()
        saved["format_version"] = FORMAT_VERSION
        # Tells a frozen parameter from one whose state has been lost. It is text because
        # torch.distributed.checkpoint takes sequences apart, and so loses an empty one.
        stateless = [i for i, key in enumerate(saved["params"]) if key not in state_dict["state"]]
        saved["stateless"] = " ".join(map(str, stateless))
        saved.update({name: _plain(getattr(optimizer, name)) for name in COUNTERS})


def _plain(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value  # sheds the compiler's marks


@dataclass
class Checkpoint:
    """A state dict that has been found to fit an optimizer."""

    settings: list[dict[str, Any]]
    state: list[tuple[Tensor, dict[str, State], dict[str, Any]]]
    counters: dict[str, Any]

    def copy_into(self, optimizer: "Optimizer") -> None:
        """Existing tensors are kept, so compiled and captured graphs stay valid."""
        _copy_settings(optimizer.param_groups, self.settings)
        for param, specs, saved in self.state:
            held = optimizer.state[param]
            if not (saved or held):
                continue
            conform(held, specs, param)
            for name, spec in specs.items():
                assign(held[name], saved.get(name, spec.initial))
            for name in saved.keys() - specs.keys() - {RESIDUAL}:
                value = saved[name]
                held[name] = (
                    value.to(param.device, copy=True) if isinstance(value, Tensor) else value
                )
        for name, value in self.counters.items():
            assign(getattr(optimizer, name), value)


def _copy_settings(groups: list[dict[str, Any]], saved: list[dict[str, Any]]) -> None:
    """A setting that is a tensor stays the same tensor, which a CUDA graph reads by address."""
    written: dict[Tensor, float] = {}  # groups may share one
    for group, settings in zip(groups, saved, strict=True):
        for key, value in settings.items():
            held = group.get(key)
            if (
                _is_live_number(held)
                and (isinstance(value, float) or _is_live_number(value))
                and written.setdefault(held, float(value)) == float(value)
            ):
                assign(held, float(value))
            else:
                group[key] = copy.deepcopy(value)


def _is_live_number(value: Any) -> TypeGuard[Tensor]:
    readable = type(value) is Tensor and (value.is_cpu or value.is_cuda)
    return readable and value.numel() == 1 and value.is_floating_point()


def read(optimizer: "Optimizer", state_dict: Mapping[str, Any]) -> Checkpoint:
    """Check all of `state_dict` against the optimizer, and change neither."""
    saved_groups, groups = _part(state_dict, "param_groups", list | tuple), optimizer.param_groups
    # The stamps come first: another version or algorithm explains every other difference.
    for saved_group, group in zip(saved_groups, groups, strict=False):
        if isinstance(saved_group, Mapping) and "saved_by" in saved_group:
            _check_stamp(saved_group, optimizer._algorithm_of(group).checkpoint_name())
    saved_state = _part(state_dict, "state", Mapping)
    if len(saved_groups) != len(groups):
        authors = [g["saved_by"] for g in saved_groups if isinstance(g, dict) and "saved_by" in g]
        raise ValueError(
            f"it has {len(saved_groups)} groups and the optimizer has {len(groups)}"
            + (f"; they were saved by {', '.join(map(str, authors))}" if authors else "")
        )

    checkpoint = Checkpoint([], [], {})
    for index, saved_group in enumerate(saved_groups):
        _read_group(optimizer, index, saved_group, saved_state, checkpoint)

    if saved_groups and "saved_by" in saved_groups[0]:
        checkpoint.counters = {name: saved_groups[0][name] for name in COUNTERS}
    else:
        steps = [int(saved[STEP]) for _, _, saved in checkpoint.state if saved]
        checkpoint.counters = {"global_step": max(steps, default=0), "skipped_steps": 0}
    return checkpoint


def _part(state_dict: Any, key: str, kind: Any) -> Any:
    if not isinstance(state_dict, Mapping) or not isinstance(state_dict.get(key), kind):
        raise ValueError(f"it has no {key!r}, so it is cut short or not an optimizer's")
    return state_dict[key]


def _read_group(
    optimizer: "Optimizer",
    index: int,
    saved_group: Any,
    saved_state: Mapping[Any, Any],
    checkpoint: Checkpoint,
) -> None:
    group = optimizer.param_groups[index]
    algorithm = optimizer._algorithm_of(group)
    if not isinstance(saved_group, Mapping):
        raise ValueError(f"its group {index} is a {type(saved_group).__name__}, not a dict")
    ours = "saved_by" in saved_group
    states = _states_of(saved_group, saved_state, index, len(group["params"]))
    settings = {key: value for key, value in saved_group.items() if key not in ("params", *STAMP)}
    defaults = optimizer._defaults_of(group)
    # torch's `flatten_optimizer_state_dict` drops the stamp.
    if not (ours or (_counts_like_ours(saved_state) and defaults.keys() <= settings.keys())):
        settings = {"maximize": False} | {k: _as_python(value) for k, value in settings.items()}
        try:
            algorithm.adopt(settings, states)
        except (KeyError, TypeError) as error:
            raise ValueError(f"it is not a checkpoint of {algorithm.__name__}: {error!r}") from None
    fault = "it is cut short" if ours else f"it is not a checkpoint of {algorithm.__name__}"
    if missing := sorted(defaults.keys() - settings.keys()):
        raise ValueError(f"group {index} lacks {missing}: {fault}")
    merged = {**group, **settings}
    checked_settings(algorithm, merged, f"group {index}")

    stateless = saved_group["stateless"].split() if ours else []
    for position, (name, param) in enumerate(named_params(group, index)):
        saved = states[position]
        algorithm.check_param(param, merged)
        specs = optimizer._state_of(param, merged)
        expected = ours and param.requires_grad and str(position) not in stateless
        if (saved or expected) and (missing := sorted(specs.keys() - saved.keys() - {RESIDUAL})):
            raise ValueError(f"{name} lacks state {missing}: {fault}")
        if not ours and (unknown := sorted(saved.keys() - specs.keys() - {RESIDUAL})):
            raise ValueError(f"{name} has unknown state {unknown}: {fault}")
        if not param.is_meta and any(getattr(value, "is_meta", False) for value in saved.values()):
            raise ValueError(f"the state of {name} is on the meta device and holds no values")
        if param.is_meta and any(not getattr(value, "is_meta", True) for value in saved.values()):
            raise ValueError(f"{name} is on the meta device: materialise the model first")
        check_shapes(saved, specs, param, name)
        checkpoint.state.append((param, specs, saved))
    checkpoint.settings.append(settings)


def _states_of(
    saved_group: Mapping[str, Any], saved_state: Mapping[Any, Any], index: int, count: int
) -> list[dict[str, Any]]:
    """A copy of each parameter's entry, for `adopt` to rewrite."""
    keys = saved_group.get("params")
    if not isinstance(keys, list | tuple):
        raise ValueError(f"its group {index} has no list of 'params': it is cut short")
    if len(keys) != count:
        raise ValueError(
            f"its group {index} has {len(keys)} parameters and the optimizer's has {count}"
        )
    entries = [saved_state.get(key, {}) for key in keys]
    if not all(isinstance(entry, Mapping) for entry in entries):
        raise ValueError(f"the state of its group {index} is not a dict for each parameter")
    return [{name: value for name, value in e.items() if value is not None} for e in entries]


def _counts_like_ours(saved_state: Mapping[Any, Any]) -> bool:
    entry = next((entry for entry in saved_state.values() if entry), None)
    step = entry.get(STEP) if isinstance(entry, Mapping) else None
    return isinstance(step, Tensor) and (step.shape, step.dtype) == ((1,), torch.int32)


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
        raise ValueError(f"it was saved by {saved_group['saved_by']}, not {algorithm}")
    if missing := [key for key in STAMP if key not in saved_group]:
        raise ValueError(f"a group lacks {missing}: it is cut short")
    if version != FORMAT_VERSION:
        raise ValueError(f"it has an unknown format version, {version!r}")
    if not isinstance(saved_group["stateless"], str):
        raise ValueError(f"its 'stateless' must be text, got {saved_group['stateless']!r}")
    counters = dict.fromkeys(COUNTERS, State(shape=()))
    check_shapes(saved_group, counters, Tensor(), "the optimizer")
