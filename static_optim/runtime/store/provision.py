"""Bringing the entries of state in line with what a survey has found."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from static_optim.backends.dtensor import layout
from static_optim.program.streams import is_capturing
from static_optim.rules.state import RESIDUALS, STEP, State
from static_optim.runtime.store.allocation import allocate, assign, check_shapes, conform
from static_optim.runtime.store.members import Member
from static_optim.runtime.store.table import Entry, StateTable, is_initial


def provide(member: Member, held: Entry, moves: bool) -> None:
    """Give the member whatever state it lacks, and make the rest fit it."""
    initial = held.is_initial() or not any(key in held for key in member.specs)
    undeclared = [key for key in held.own if key in held and key not in member.specs]
    if undeclared and (initial or (STEP in held and int(held[STEP]) == 0)):
        held.drop(undeclared)  # no step has used them
    for key, spec in member.specs.items():
        if key in held and (initial or key in RESIDUALS):  # nothing is lost with these
            try:
                check_shapes(held, {key: spec}, member.param, member.name)
            except ValueError:
                del held[key]
    conform(held, member.specs, member.param, moves or initial)
    held.own = tuple(member.specs)
    if initial:
        held.mark_initial()


def refuse_in_capture(members: list[Member], state: StateTable) -> None:
    devices = {each.param.device for each in members if STEP not in state.get(each.param, ())}
    if any(map(is_capturing, devices)):
        raise RuntimeError(
            "The optimizer needs new state, which each replay of this CUDA graph would reset. "
            "Call optimizer.preinitialize() before the capture."
        )


def settle_unlisted(state: StateTable, members: list[Member], listed: set[Tensor]) -> None:
    """See to the state of parameters that are in no group now. It is kept for their return.

    A moved, cast or sharded copy of one takes it over. What was never used is dropped.
    """
    absent: dict[torch.Size, list[Tensor]] = {}
    for old in [key for key in state if isinstance(key, Tensor) and key not in listed]:
        if is_initial(held := state[old]):
            held.drop(held.own)
        if not held:
            del state[old]
        elif STEP in held and not old.is_meta:
            absent.setdefault(old.shape, []).append(old)
    for new in (member.param for member in members if member.param.shape in absent):
        if STEP not in (held := state.get(new, {})) or is_initial(held):
            candidates = absent[new.shape]
            found = next((i for i, old in enumerate(candidates) if _is_copy(old, new)), None)
            if found is not None:
                state[new] = state.pop(candidates.pop(found))


def _is_copy(old: Tensor, new: Tensor) -> bool:
    """Whether `new` is `old` converted. Only the values tell it from another that takes a turn."""
    before, after = ((type(p), p.device, p.dtype, layout.placement_of(p)) for p in (old, new))
    if before == after or new.is_meta:
        return False
    converted = allocate(State(dtype=new.dtype), new, old.detach())
    return torch.equal(layout.local(converted), layout.local(new))


def copy_shared_scalars(
    members: list[Member], state: Mapping[Any, Any], listed: Iterable[tuple[type, Tensor]]
) -> None:
    """Give parameters that join during training the `shared` scalars of those `listed`."""
    names = {m.param: [key for key, spec in m.specs.items() if spec.shared] for m in members}
    newcomers = [m for m in members if names[m.param] and is_initial(state[m.param])]
    wanted, sources = {member.terms.algorithm for member in newcomers}, {}
    for algorithm, param in listed:
        if not wanted:
            break
        if algorithm in wanted and STEP in state.get(param, ()) and not is_initial(state[param]):
            wanted.remove(algorithm)
            sources[algorithm] = state[param]
    for member in newcomers:
        for name in names[member.param] if member.terms.algorithm in sources else ():
            assign(state[member.param][name], sources[member.terms.algorithm][name])


def redo_initial_values(member: Member, held: Entry) -> None:
    """Renew initial values that came from the parameter, which may have been loaded since."""
    param = member.param
    if not held.is_initial() or param.device.type == "lazy":
        return
    for key, spec in member.specs.items():
        is_derived = isinstance(spec.initial, Tensor) and spec.initial.shape == param.shape
        if is_derived and spec.shape is None and not is_capturing(param.device):
            assign(held[key], spec.initial)  # type: ignore[arg-type]
