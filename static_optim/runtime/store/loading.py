"""Copying a checked checkpoint into the groups and the state. Nothing here can refuse it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor

from static_optim.rules.state import STEP, State
from static_optim.runtime.store.aliases import Aliases
from static_optim.runtime.store.allocation import assign, conform, initial_value
from static_optim.runtime.store.groups import ParamGroup
from static_optim.runtime.store.members import Member
from static_optim.runtime.store.storage import as_saved, converted
from static_optim.runtime.store.table import StateTable

Writes = list[tuple[Tensor, Any]]  # live tensors, with the values that they are to get


class SavedGroup(NamedTuple):
    settings: dict[str, Any]
    switched_off: list[str]  # flags that a group holds only while they are on


class SavedEntry(NamedTuple):
    member: Member  # under the saved settings
    values: dict[str, Any]
    foreign: dict[str, Any]  # copies of what other code keeps beside our state


@dataclass
class Checkpoint:
    """A state dict that has been found to fit an optimizer."""

    groups: list[SavedGroup] = field(default_factory=list)
    entries: dict[Tensor, SavedEntry] = field(default_factory=dict)
    counters: dict[str, Any] = field(default_factory=dict)
    foreign: dict[Any, Any] = field(default_factory=dict)  # under keys that are no parameters


def copy_settings(groups: list[ParamGroup], saved: list[SavedGroup]) -> Writes:
    """Write the settings. One that is a tensor stays that tensor, which a CUDA graph may read."""
    written: dict[Tensor, float] = {}  # groups may share one
    for group, (settings, switched_off) in zip(groups, saved, strict=True):
        for key in switched_off:
            del group[key]
        for key, value in settings.items():
            held = group.get(key)
            if not (
                is_live_number(held)
                and (isinstance(value, float) or is_live_number(value))
                and written.setdefault(held, float(value)) == float(value)
            ):
                group.restore(key, value)
    return list(written.items())


def copy_state(checkpoint: Checkpoint, state: StateTable, writes: Writes, aliases: Aliases) -> None:
    """Write the state, and `writes`, into the existing tensors. Graphs then stay valid."""
    for key in [key for key in state if key not in checkpoint.entries]:
        del state[key]
    state.update(checkpoint.foreign)
    recoded: list[Tensor] = []
    for param, (member, saved, foreign) in checkpoint.entries.items():
        if not (saved or state.get(param)):
            continue
        held, specs = state.entry(param), member.specs
        held.drop(held.keys() - specs.keys())
        held.update(foreign)
        if STEP in saved or STEP in held:
            conform(held, specs, param)
            held.own, theirs = tuple(specs), as_saved(specs, saved, param)
            writes += [(held[n], _value(n, specs[n], saved)) for n in specs if n in theirs]
            recoded += [held[name] for name in specs if name not in theirs]

    writes = [(live, value) for live, value in writes if not aliases.is_of(value, live)]
    aliases.detach([*recoded, *(live for live, _ in writes)])
    for live, value in writes:
        assign(live, value)
    for param, (member, saved, _) in checkpoint.entries.items():
        if STEP in (held := state.get(param, {})):
            for name, value in converted(member.specs, saved, param):
                assign(held[name], value)
            if STEP not in saved:
                held.mark_initial()
            elif count_in(saved[STEP]) != 0:
                held.mark_used()


def _value(name: str, spec: State, saved: dict[str, Any]) -> Any:
    return saved.get(name, initial_value(spec))


def count_in(value: Any) -> float | None:
    """The number, or None if reading it is impossible or would run a graph."""
    if isinstance(value, Tensor) and value.device.type not in ("cpu", "cuda"):
        return None
    return float(value)


def is_live_number(value: Any) -> TypeGuard[Tensor]:
    """Whether a setting is a tensor that its owner may write to between steps."""
    readable = type(value) is Tensor and (value.is_cpu or value.is_cuda)
    return readable and value.numel() == 1 and value.is_floating_point()
