"""How declared state is stored, and converting it from one storage to another."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from static_optim.backends.dtensor.layout import whole_of
from static_optim.options import Configuration
from static_optim.rules import codes
from static_optim.rules.curve import at_start
from static_optim.rules.precision import HALF_DTYPES, compute_dtype
from static_optim.rules.state import (
    CODES,
    PARAM,
    RESIDUAL,
    RESIDUAL_CODES,
    RESIDUALS,
    SCALES,
    STEP,
    State,
)

_PIECE = 2**22  # the elements that are converted at once


@dataclass(frozen=True)
class Scales(State):
    """The scales of the blocks of some 8-bit state."""


def complete(
    declared: Mapping[str, State], param: Tensor, options: Configuration, narrowing: str | None
) -> dict[str, State]:
    """The tensors that hold an algorithm's declarations and the base class's, with their dtypes.

    `narrowing` is the environment variable, if any, under which the device has no float32.
    """
    _check_names(declared)
    specs, wide = {STEP: State(0, (), torch.int32)}, compute_dtype(param.dtype)
    is_coded = options.state_dtype == torch.int8
    # State that does not say what it holds may not survive 8 bits.
    narrow = wide if wide == torch.float64 else torch.bfloat16 if is_coded else options.state_dtype
    for name, spec in declared.items():
        spec = replace(spec, initial=at_start(spec.initial))
        is_free = spec.shape is None and spec.dtype is None
        if not is_free or spec.holds == "precise" or isinstance(spec.initial, str):
            specs[name] = replace(spec, dtype=spec.dtype or wide)
        elif is_coded and spec.holds and not isinstance(spec.initial, Tensor):
            specs |= _coded(name, spec, param)
        else:
            specs[name] = replace(spec, dtype=narrow or wide)
    if options.compensate and param.dtype in HALF_DTYPES:
        specs[RESIDUAL_CODES if is_coded else RESIDUAL] = State(dtype=options.state_dtype or wide)
    if narrowing:
        return {name: _without_float32(name, spec, narrowing) for name, spec in specs.items()}
    return specs


def _check_names(declared: Mapping[str, State]) -> None:
    taken = {PARAM, STEP, *RESIDUALS, *(name + end for name in declared for end in (CODES, SCALES))}
    for name in taken.intersection(declared):
        raise ValueError(f"the name {name!r} is taken by the library's own state: rename yours")


def _without_float32(name: str, spec: State, variable: str) -> State:
    """The spec in bfloat16, which the device would use anyway. It is then rounded without bias."""
    if spec.holds == "precise" or isinstance(spec.initial, str) or isinstance(spec, Scales):
        what = "state_dtype=torch.int8" if isinstance(spec, Scales) else f"the state {name!r}"
        raise ValueError(
            f"{variable} turns float32 into bfloat16, which {what} does not survive. "
            "Unset it, and cast the model to torch.bfloat16 instead"
        )
    is_wide = spec.dtype in (torch.float32, torch.float64)
    return replace(spec, dtype=torch.bfloat16) if is_wide else spec


def _coded(name: str, spec: State, param: Tensor) -> dict[str, State]:
    code, scale = 0.0, 0.0
    if spec.initial:
        code, scale = map(
            float, _encoded(spec, torch.full((1,), float(spec.initial), device="cpu"))
        )
    return {
        name + CODES: replace(spec, initial=code, dtype=_code_dtype(spec)),
        name + SCALES: Scales(scale, codes.scales_shape(param.shape), torch.bfloat16),
    }


def _code_dtype(spec: State) -> torch.dtype:
    return torch.int8 if spec.holds == "moment" else torch.uint8


def coded_in(specs: Mapping[str, State]) -> tuple[tuple[str, str], ...]:
    """The name under which a rule knows each state that is in blocks, and what it holds."""
    names = [key.removesuffix(SCALES) for key, spec in specs.items() if isinstance(spec, Scales)]
    return tuple((name, str(specs[name + CODES].holds)) for name in names)


# Converting


def as_saved(
    specs: Mapping[str, State], saved: Mapping[str, Any], param: Tensor
) -> dict[str, State]:
    """`specs`, but with the storage that `saved` has wherever that is another."""
    theirs = dict(specs)
    for name, _ in coded_in(specs):
        if name in saved:
            theirs[name] = replace(theirs.pop(name + CODES), initial=0.0, dtype=torch.float32)
            del theirs[name + SCALES]
    for name, spec in specs.items():
        if name not in saved and name + CODES in saved and spec.holds not in (None, "precise"):
            theirs |= _coded(name, theirs.pop(name), param)
    for own, other in ((RESIDUAL, RESIDUAL_CODES), (RESIDUAL_CODES, RESIDUAL)):
        if own in specs and other in saved and own not in saved:
            theirs[other] = theirs.pop(own)
    return theirs


def converted(
    specs: Mapping[str, State], saved: Mapping[str, Any], param: Tensor
) -> Iterator[tuple[str, Tensor]]:
    """The tensors of `specs` that `saved` has in another storage. Each is made in its turn."""
    theirs = as_saved(specs, saved, param)
    for name in [name for name in theirs if name not in specs and not name.endswith(SCALES)]:
        value, base = whole_of(saved[name]), name.removesuffix(CODES)
        if base == RESIDUAL:
            weight = whole_of(param.detach()).to(value.device)
            own = RESIDUAL if name == RESIDUAL_CODES else RESIDUAL_CODES
            yield own, _in_pieces(_other_residual, value, weight)[0].reshape(value.shape)
        elif name in (base for base, _ in coded_in(specs)):
            new, scales = _in_pieces(lambda piece: _encoded(theirs[name], piece), value)  # noqa: B023
            yield name + CODES, new.reshape(value.shape)
            yield name + SCALES, scales.reshape(codes.scales_shape(value.shape))
        else:
            yield base, codes.decode(str(theirs[name].holds), value, whole_of(saved[base + SCALES]))


def _encoded(spec: State, value: Tensor) -> tuple[Tensor, Tensor]:
    like = value.new_empty(codes.scales_shape(value.shape))
    return codes.encode(str(spec.holds), value.float(), like, _nearest(value))


def _nearest(like: Tensor) -> Tensor:
    return torch.full_like(like, codes.NEAREST, dtype=torch.int32)


def _other_residual(residual: Tensor, weight: Tensor) -> tuple[Tensor]:
    wide = weight.float()
    if residual.dtype == torch.int8:
        difference = codes.with_residual(wide, residual, weight.dtype) - wide
        return (difference.nan_to_num(0.0),)
    nearest, new = codes.split_residual(wide + residual, weight.dtype, _nearest(wide))
    return (torch.where(nearest == wide, new, 0),)  # otherwise a tie, or another weight's


def _in_pieces(function: Any, *tensors: Tensor) -> list[Tensor]:
    pieces = zip(*(tensor.reshape(-1).split(_PIECE) for tensor in tensors), strict=True)
    return [torch.cat(parts) for parts in zip(*(function(*each) for each in pieces), strict=True)]
