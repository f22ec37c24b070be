"""Making state, and keeping it where its parameter is."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from static_optim.backends.dtensor import layout
from static_optim.program.clock import is_deferred
from static_optim.program.memory import is_dense, same_order
from static_optim.rules.codes import BLOCK
from static_optim.rules.state import RESIDUALS, STEP, State
from static_optim.runtime.store.storage import Scales, as_saved, converted
from static_optim.runtime.store.table import Entry


def stored_shape(spec: State, param: Tensor) -> tuple[int, ...]:
    """`spec.stored_shape`, but the first FSDP takes all state for a shard unless it is 0-d."""
    return () if spec.shape == () and layout.is_flat_parameter(param) else spec.stored_shape(param)


def check_shapes(
    held: Mapping[str, Any], specs: Mapping[str, State], param: Tensor, name: str
) -> None:
    for key, spec in specs.items():
        if (value := held.get(key)) is None:
            continue
        if not isinstance(value, Tensor | int | float):
            raise ValueError(f"state {key!r} of {name} must be a tensor, got {value!r}")
        if isinstance(value, Tensor) and (value.layout != torch.strided or value.is_complex()):
            raise ValueError(f"state {key!r} of {name} must be dense and real")
        shape, expected = tuple(getattr(value, "shape", ())), stored_shape(spec, param)
        if shape != expected and not (spec.shape == () and shape in ((), (1,))):
            raise ValueError(f"state {key!r} of {name} has shape {shape}, expected {expected}")


def conform(held: Entry, specs: Mapping[str, State], param: Tensor, moves: bool = True) -> None:
    """Make `held` match `specs` and `param`, keeping each tensor that does and every value.

    Unless it `moves`, a tensor that is sharded like the parameter stays wherever it is.
    """
    if others := as_saved(specs, held, param).keys() - specs.keys():  # another storage's
        for key, new in list(converted(specs, held, param)):
            held.put(key, allocate(specs[key], param, new))
    for key in [*others, *(RESIDUALS - specs.keys() if moves else ())]:
        held.pop(key, None)
    has_counted = STEP in held
    for key, spec in specs.items():
        value = held.get(key)
        if value is None or (isinstance(value, Tensor) and value.is_meta and not param.is_meta):
            held.put(key, allocate(spec, param, initial_value(spec)))
            if spec.restarts_count and has_counted:
                assign(held[STEP], 0)
        elif not _is_placed(value, spec, param) or (moves and not _fits(value, spec, param)):
            held.put(key, allocate(spec, param, value))


def initial_value(spec: State) -> float | Tensor:
    """What new state is filled with. State that starts as the parameter is 0 until a step."""
    return 0.0 if isinstance(spec.initial, str) else spec.initial


def allocate(spec: State, param: Tensor, value: float | Tensor) -> Tensor:
    shape = stored_shape(spec, param)
    if spec.shape is None and param.device.type in ("cpu", "cuda", "meta"):
        return assign(torch.empty_like(param, dtype=spec.dtype, requires_grad=False), value)
    if (placement := _placement(spec, param)) is not None:
        return assign(layout.empty_beside(param, placement, shape, spec.dtype), value)
    # A tensor made on a lazy device would be part of the first graph, which then compiles twice.
    return assign(torch.empty(shape, dtype=spec.dtype, device="cpu"), value).to(param.device)


def assign(target: Tensor, value: float | Tensor) -> Tensor:
    with torch.no_grad():
        if isinstance(value, Tensor):
            if value.ndim > target.ndim and value.numel() == 1:
                value = value.reshape(())
            if layout.is_dtensor(target) or layout.is_dtensor(value):
                return layout.copy_between(target, value)
            return target.copy_(value)
        if is_deferred(target):  # fill_ would be recorded, with the value as a constant
            return target.copy_(torch.full(target.shape, value, dtype=target.dtype, device="cpu"))
        return target.fill_(value)


def _is_placed(value: Any, spec: State, param: Tensor) -> bool:
    return isinstance(value, Tensor) and layout.placement_of(value) == _placement(spec, param)


def _fits(value: Tensor, spec: State, param: Tensor) -> bool:
    wanted = spec.dtype, param.device, stored_shape(spec, param)
    if (value.dtype, value.device, value.shape) != wanted:
        return False
    value, param = layout.local(value), layout.local(param)
    if spec.shape is not None:
        return value.is_contiguous()
    return not is_dense(param) or same_order(value, param)


def _placement(spec: State, param: Tensor) -> Any:
    """The mesh and the placements of the state, or None if it is an ordinary tensor."""
    if spec.divided and layout.is_dtensor(param):
        return layout.placement_across(param)
    dims = _sharded_dims(spec, param)
    return None if dims is None else layout.placement_beside(param, dims)


def _sharded_dims(spec: State, param: Tensor) -> set[int] | None:
    """The dimensions that are cut as the parameter's are, or None for an ordinary tensor."""
    shape = stored_shape(spec, param)
    if not layout.is_dtensor(param) or spec.shape == ():
        return None
    if isinstance(spec, Scales):
        return {0, 1} if layout.keeps_runs_whole(param, BLOCK) else None
    pairs = zip(shape, param.shape, strict=False)
    broadcasts = len(shape) == param.ndim and all(size in (1, whole) for size, whole in pairs)
    return (
        {dim for dim, size in enumerate(shape) if size == param.shape[dim]} if broadcasts else None
    )
