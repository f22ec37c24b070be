"""Declaring a parameter's state, and keeping it where the parameter is."""

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from static_optim.distributed import layout
from static_optim.options import Configuration
from static_optim.precision import HALF_DTYPES, compute_dtype

STEP = "step"
RESIDUAL = "residual"


@dataclass(frozen=True)
class State:
    """One state tensor.

    Attributes:
        initial: Its value before the first step; a tensor is broadcast to `shape`.
        shape: By default the parameter's. `()` declares one number, which a rule sees as a 0-d
            tensor and which is stored with shape `(1,)`: XLA recompiles when a 0-d one is 0 or 1.
            Beside a DTensor, state whose sizes are each the parameter's or 1 is sharded like it.
        dtype: By default float32, or float64 beside a float64 parameter.
    """

    initial: float | Tensor = 0.0
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None

    def stored_shape(self, param: Tensor) -> tuple[int, ...]:
        return tuple(param.shape) if self.shape is None else tuple(self.shape) or (1,)


def complete(
    declared: Mapping[str, State], param: Tensor, options: Configuration
) -> dict[str, State]:
    """An algorithm's declarations plus the base class's own, each with its dtype settled."""
    specs = {STEP: State(0, (), torch.int32), **declared}
    if options.compensate and param.dtype in HALF_DTYPES:
        specs[RESIDUAL] = State()
    wide = compute_dtype(param.dtype)
    elementwise = (options.state_dtype or wide) if wide == torch.float32 else wide
    return {
        name: replace(spec, dtype=spec.dtype or (elementwise if spec.shape is None else wide))
        for name, spec in specs.items()
    }


def check_shapes(
    held: Mapping[str, Any], specs: Mapping[str, State], param: Tensor, name: str
) -> None:
    for key, spec in specs.items():
        if key not in held:
            continue
        value, expected = held[key], spec.stored_shape(param)
        if not isinstance(value, Tensor | int | float):
            raise ValueError(f"state {key!r} of {name} must be a tensor, got {value!r}")
        if isinstance(value, Tensor) and (value.layout != torch.strided or value.is_complex()):
            raise ValueError(f"state {key!r} of {name} must be dense and real")
        shape = tuple(value.shape) if isinstance(value, Tensor) else ()
        if shape != expected and not (shape == () and spec.shape == ()):
            raise ValueError(f"state {key!r} of {name} has shape {shape}, expected {expected}")


def conform(held: MutableMapping[str, Any], specs: Mapping[str, State], param: Tensor) -> None:
    """Make `held` match `specs` and `param`, keeping each tensor that does and every value."""
    if RESIDUAL not in specs:
        held.pop(RESIDUAL, None)
    for key, spec in specs.items():
        value = held.get(key)
        if value is None or (isinstance(value, Tensor) and value.is_meta and not param.is_meta):
            held[key] = allocate(spec, param, spec.initial)
        elif not _fits(value, spec, param):
            held[key] = allocate(spec, param, value)


def allocate(spec: State, param: Tensor, value: float | Tensor) -> Tensor:
    if spec.shape is None and param.device.type in ("cpu", "cuda", "meta"):
        return assign(torch.empty_like(param, dtype=spec.dtype, requires_grad=False), value)
    if _is_sharded(spec, param):
        return assign(layout.empty_beside(param, spec.stored_shape(param), spec.dtype), value)
    # A tensor made on a lazy device would be part of the first graph, which then compiles twice.
    on_host = torch.empty(spec.stored_shape(param), dtype=spec.dtype, device="cpu")
    return assign(on_host, value).to(param.device)


def assign(target: Tensor, value: float | Tensor) -> Tensor:
    with torch.no_grad():
        if isinstance(value, Tensor):
            if layout.is_dtensor(target) or layout.is_dtensor(value):
                return layout.copy_between(target, value)
            return target.copy_(value)
        if target.device.type == "xla":  # fill_ would be recorded, with the value as a constant
            return target.copy_(torch.full(target.shape, value, dtype=target.dtype))
        return target.fill_(value)


def new_scalar(dtype: torch.dtype, device: torch.device, value: Tensor | None = None) -> Tensor:
    """A counter or a measurement of the whole optimizer, stored like a scalar of state."""
    known = value if value is not None and not value.is_meta else 0
    return assign(torch.empty(1, dtype=dtype, device="cpu"), known).to(device)


def _fits(value: Any, spec: State, param: Tensor) -> bool:
    if not isinstance(value, Tensor) or (value.dtype, value.device) != (spec.dtype, param.device):
        return False
    sharded = _is_sharded(spec, param)
    expected = layout.placement_beside(param, spec.stored_shape(param)) if sharded else None
    if layout.placement_of(value) != expected:
        return False
    if spec.shape is not None:
        return value.shape == spec.stored_shape(param)
    value, param = layout.local(value), layout.local(param)
    return not is_dense(param) or same_order(value, param)


def _is_sharded(spec: State, param: Tensor) -> bool:
    """Beside a DTensor, other state is an ordinary tensor, the same on every rank."""
    if not layout.is_dtensor(param) or spec.shape is None:
        return layout.is_dtensor(param)
    return 0 < len(spec.shape) == param.ndim and all(
        size in (1, whole) for size, whole in zip(spec.shape, param.shape, strict=True)
    )


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in whatever order."""
    if tensor.is_contiguous():
        return True
    by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.detach().permute(by_stride).is_contiguous()


def same_order(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape lay out their elements alike."""
    return a.stride() == b.stride() or all(
        size <= 1 or i == j for size, i, j in zip(a.shape, a.stride(), b.stride(), strict=True)
    )
