"""The checkpoint format: torch's, with a stamp in each group.

The stamp is in the groups because torch.distributed.checkpoint drops other top-level keys.
"""

import copy
import warnings
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor

from static_optim.rules.curve import Curve
from static_optim.rules.state import RESIDUALS, STEP, State
from static_optim.runtime.allocation import assign, conform, initial_value
from static_optim.runtime.loans import Loans
from static_optim.runtime.members import Owner
from static_optim.runtime.state_table import StateTable, is_initial
from static_optim.runtime.storage import as_saved, converted

FORMAT_VERSION = 1
COUNTERS = ("global_step", "skipped_steps")
STAMP = ("saved_by", "format_version", "stateless", *COUNTERS)
_CURVE = "the curve "


def positions(groups: list[Any]) -> dict[Tensor, int]:
    """The key of each parameter in a checkpoint, as torch numbers them."""
    keys: dict[Tensor, int] = {}
    for key, param in enumerate(param for group in groups for param in group["params"]):
        keys.setdefault(param, key)
    return keys


def saved_state(state: StateTable, groups: list[Any], loans: Loans) -> dict[Any, Any]:
    keys, saved = positions(groups), {}
    loans.forget_returned()
    for key, held in state.items():
        if not isinstance(key, Tensor):
            saved[key] = held
        elif held and key in keys:
            initial = is_initial(held)
            saved[keys[key]] = {name: loans.lend(value, initial) for name, value in held.items()}
        elif held:
            warnings.warn(
                "A parameter has state but is in no group, so the checkpoint leaves that state "
                "out. Put the parameter back before saving, or delete optimizer.state[parameter].",
                stacklevel=4,
            )
    return saved


def saved_groups(
    owner: Owner,
    groups: list[Any],
    stateful: set[Tensor],
    counters: dict[str, Tensor],
    loans: Loans,
) -> list[dict[str, Any]]:
    keys, saved = positions(groups), []
    initial = all(is_initial(held) or STEP not in held for held in _entries(owner._state))
    for group in groups:
        # Tells a frozen parameter from one whose state has been lost. It is text because
        # torch.distributed.checkpoint takes sequences apart, and so loses an empty one.
        stateless = [index for index, param in enumerate(group["params"]) if param not in stateful]
        saved.append(
            {key: loans.lend(v) if _is_live_number(v) else _as_data(v) for key, v in group.items()}
            | {name: loans.lend(counter, initial) for name, counter in counters.items()}
            | {
                "params": [keys[param] for param in group["params"]],
                "saved_by": owner._algorithm_of(group).checkpoint_name(),
                "format_version": FORMAT_VERSION,
                "stateless": " ".join(map(str, stateless)),
            }
        )
    return saved


def _as_data(setting: Any) -> Any:
    """A curve is saved as a description. Like a scheduler's, it comes from the constructor."""
    if type(setting) is tuple:
        return tuple(map(_as_data, setting))
    return f"{_CURVE}{setting!r}" if isinstance(setting, Curve) else setting


def with_curves(name: str, saved: Any, held: Any) -> Any:
    """The setting that a group has after loading. `global_step` is the position on its curves."""
    if isinstance(held, tuple) and isinstance(saved, tuple | list) and len(saved) == len(held):
        return type(saved)(with_curves(name, *pair) for pair in zip(saved, held, strict=True))
    if isinstance(saved, str) and saved.startswith(_CURVE) and not isinstance(held, Curve):
        raise ValueError(f"its {name} follows {saved}: build the optimizer with a curve too")
    return held if isinstance(held, Curve) else saved


def _entries(state: StateTable) -> list[Any]:
    return [held for key, held in state.items() if isinstance(key, Tensor)]


@dataclass
class Checkpoint:
    """A state dict that has been found to fit an optimizer."""

    settings: list[dict[str, Any]]
    state: dict[Tensor, tuple[dict[str, State], dict[str, Any]]]
    counters: dict[str, Any]
    others: dict[Any, Any]  # what other code keeps in `state` under keys of its own

    def copy_into(
        self, groups: list[Any], state: StateTable, counters: dict[str, Tensor], loans: Loans
    ) -> None:
        """Existing tensors are kept, so compiled and captured graphs stay valid."""
        writes = [(counters[name], value) for name, value in self.counters.items()]
        writes += _copy_settings(groups, self.settings)
        for key in [key for key in state if key not in self.state]:
            del state[key]
        state.update(copy.deepcopy(self.others))
        recoded: list[Tensor] = []

        for param, (specs, saved) in self.state.items():
            if not (saved or state.get(param)):
                continue
            held = state.entry(param)
            held.drop(held.keys() - specs.keys())
            theirs = as_saved(specs, saved, param)
            for name in saved.keys() - theirs.keys() - RESIDUALS:
                held[name] = _copied(saved[name], param.device)
            if STEP in saved or STEP in held:
                conform(held, specs, param)
                held.own = tuple(specs)
                writes += [
                    (held[name], saved.get(name, initial_value(specs[name])))
                    for name in specs
                    if name in theirs
                ]
                recoded += [held[name] for name in specs if name not in theirs]

        writes = [(live, value) for live, value in writes if not loans.is_of(value, live)]
        loans.recall([*recoded, *(live for live, _ in writes)])
        for live, value in writes:
            assign(live, value)
        for param, (specs, saved) in self.state.items():
            if STEP in (held := state.get(param, {})):
                for name, value in converted(specs, saved, param):
                    assign(held[name], value)
                if STEP not in saved:
                    held.mark_initial()
                elif count_in(saved[STEP]) != 0:
                    held.mark_used()


def count_in(value: Any) -> float | None:
    """The number, or None if reading it is impossible or would run a graph."""
    if isinstance(value, Tensor) and value.device.type not in ("cpu", "cuda"):
        return None
    return float(value)


def _copied(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True)
    if type(value) in (list, tuple):
        return type(value)(_copied(part, device) for part in value)
    if type(value) is dict:
        return {key: _copied(part, device) for key, part in value.items()}
    return copy.deepcopy(value)


def _copy_settings(
    groups: list[dict[str, Any]], saved: list[dict[str, Any]]
) -> list[tuple[Tensor, Any]]:
    """A setting that is a tensor stays that tensor, which a CUDA graph reads by address.

    Returns what is to be written to those.
    """
    written: dict[Tensor, float] = {}  # groups may share one
    for group, settings in zip(groups, saved, strict=True):
        for key, value in settings.items():
            held = group.get(key)
            if not (
                _is_live_number(held)
                and (isinstance(value, float) or _is_live_number(value))
                and written.setdefault(held, float(value)) == float(value)
            ):
                group[key] = copy.deepcopy(value)
    return list(written.items())


def _is_live_number(value: Any) -> TypeGuard[Tensor]:
    readable = type(value) is Tensor and (value.is_cpu or value.is_cuda)
    return readable and value.numel() == 1 and value.is_floating_point()
