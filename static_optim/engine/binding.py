"""Matching state to the parameters that the groups hold now."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from static_optim.distributed.layout import is_dtensor, is_flat_shard, layout_of, placement_of
from static_optim.engine.program import count_sums
from static_optim.engine.slots import Slot
from static_optim.groups import ParamGroup
from static_optim.precision import HALF_DTYPES
from static_optim.state import State, check_shapes, conform
from static_optim.watched import StateTable, WatchedDict

if TYPE_CHECKING:
    from static_optim.optimizer import Optimizer

_DTYPES = (torch.float32, torch.float64, *HALF_DTYPES)
_NEED_FSDP2 = "cannot see across the shards of FullyShardedDataParallel: use fully_shard"


class Member(NamedTuple):
    """A parameter that needs state."""

    name: str
    param: Tensor
    group: ParamGroup
    algorithm: "type[Optimizer]"
    specs: dict[str, State]


def named_params(group: Mapping[str, Any], group_index: int) -> Iterator[tuple[str, Tensor]]:
    names = group.get("param_names", ())
    for index, param in enumerate(group["params"]):
        label = repr(names[index]) if index < len(names) else f"{index} of group {group_index}"
        yield f"parameter {label}", param


def survey(optimizer: "Optimizer") -> tuple[list[Member], list[Tensor]]:
    """Check every parameter, and tell those that need state from the frozen. Changes nothing."""
    members: dict[Tensor, Member] = {}  # by parameter, so that a tied weight is updated once
    frozen: list[Tensor] = []
    for group_index, group in enumerate(optimizer.param_groups):
        algorithm = optimizer._algorithm_of(group)
        for name, param in named_params(group, group_index):
            try:
                if param.dtype not in _DTYPES or param.layout != torch.strided:
                    kind = param.dtype if param.dtype not in _DTYPES else param.layout
                    raise ValueError(f"it must be dense and real floating point, not {kind}")
                if is_dtensor(param):
                    layout_of(param)
                if is_flat_shard(param) and optimizer.options.measures_norm:
                    raise ValueError(f"max_grad_norm and skip_nonfinite {_NEED_FSDP2}")
                algorithm.check_param(param, group)
            except ValueError as error:
                raise ValueError(f"{algorithm.__name__} cannot update {name}: {error}") from None
            held = optimizer.state.get(param, {})
            if param.requires_grad or param.grad is not None or held:
                specs = optimizer._state_of(param, group)
                check_shapes(held, specs, param, name)
                members.setdefault(param, Member(name, param, group, algorithm, specs))
            else:
                frozen.append(param)
    return list(members.values()), frozen


def hand_over(state: StateTable, before: Sequence[Tensor], now: Sequence[Tensor]) -> None:
    """Drop the state of parameters that have left, unless a moved or sharded copy replaced them."""
    present = set(now)
    for old, new in zip(before, now, strict=True) if len(before) == len(now) else ():
        if old not in present and _is_converted(old, new) and not state.get(new):
            state[new] = state.get(old, {})
    for key in [key for key in state if isinstance(key, Tensor) and key not in present]:
        del state[key]


def _is_converted(old: Tensor, new: Tensor) -> bool:
    before, after = ((type(p), p.device, p.dtype, placement_of(p)) for p in (old, new))
    return old.shape == new.shape and before != after


def allocate_state(member: Member, state: StateTable) -> None:
    held = state[member.param]
    if not isinstance(held, WatchedDict):
        held = state[member.param] = WatchedDict(held)
    held.staleness = state.staleness
    conform(held, member.specs, member.param)


def make_slot(member: Member, state: StateTable) -> Slot:
    held = state[member.param]
    slot = Slot(
        member.name,
        member.param,
        state={key: held[key] for key in member.specs},
        scalars=tuple(key for key, spec in member.specs.items() if spec.shape == ()),
        elementwise=tuple(key for key, spec in member.specs.items() if spec.shape is None),
        mirror=member.group.mirrors[member.param.device],
        rule=member.algorithm.rule,
    )
    if is_flat_shard(slot.param) and count_sums(slot, None) != 0:
        rules = "rules that are not elementwise"
        raise ValueError(
            f"{member.algorithm.__name__} cannot update {slot.name}: {rules} {_NEED_FSDP2}"
        )
    return slot
