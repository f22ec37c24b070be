"""The keyword arguments that every optimizer takes."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, TypedDict, get_args

import torch

from static_optim.rules.keyword_parts import EMA, EMA_RANGE
from static_optim.rules.ranges import POSITIVE, Range, check_flag, checked, checked_number

Backend = Literal["auto", "triton", "plain"]

CLIP = "max_grad_norm"
CLIP_RANGE = Range(0, exclude_low=True, optional=True)
SPIKES = "skip_spikes"
RECENT_NORMS = "recent_norms"  # the state of that option, which a checkpoint has in its place
PER_GROUP = ("state_dtype", "compensate", EMA)  # each group has its own
ADJUSTABLE = (CLIP, "skip_nonfinite")  # the same in all groups, and may change between steps
# The same in all groups, for the optimizer's life
FIXED = ("backend", "packed", "specialize", "statistics", SPIKES)
COMMON = ADJUSTABLE + FIXED
IN_GROUPS = PER_GROUP + COMMON


class Options(TypedDict, total=False):
    """For annotating a constructor: `**options: Unpack[Options]`. See `Configuration`."""

    maximize: bool
    cautious: bool
    cautious_decay: bool
    max_grad_norm: float | None
    skip_nonfinite: bool
    skip_spikes: float | None
    statistics: bool
    ema: float | None
    state_dtype: torch.dtype | None
    compensate: bool
    backend: Backend
    packed: bool
    specialize: bool
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool


@dataclass(frozen=True)
class Configuration:
    """The options with their defaults.

    Attributes:
        maximize: Ascend the gradient.
        cautious: Move only the weights whose gradient agrees with the update, and those further.
        cautious_decay: Decay only the weights that the update is moving towards 0 anyway.
        max_grad_norm: Scale the gradients down, as a whole, to at most this L2 norm. With
            `math.inf` the norm is only measured.
        skip_nonfinite: Change nothing in a step whose gradient norm is infinite or NaN.
        skip_spikes: Likewise, and in one whose norm is so many deviations above the recent mean.
        statistics: Record each parameter's norms, for `statistics()`.
        ema: Keep a moving average of the weights with this decay, for `averaged()`.
        state_dtype: `torch.bfloat16` halves the state that has a parameter's shape, and
            `torch.int8` stores it in blocks of 8-bit codes.
        compensate: Keep the part of each update that a half-precision weight rounds away.
        backend: `"triton"` requires the fused kernels and `"plain"` forbids them.
        packed: Move weights, gradients and state into a few buffers, so that a compiled
            graph does not grow with the tensors. A trainable parameter then always has a gradient.
        specialize: Count steps on the host, and use one graph with periodic work and one without.
        foreach, fused, capturable: Accepted from calls written for torch.optim; no effect.
        differentiable: Must be false.
    """

    maximize: bool = False
    cautious: bool = False
    cautious_decay: bool = False
    max_grad_norm: float | None = None
    skip_nonfinite: bool = False
    state_dtype: torch.dtype | None = None
    compensate: bool = True
    backend: Backend = "auto"
    packed: bool = False
    specialize: bool = False
    foreach: bool | None = None
    fused: bool | None = None
    capturable: bool = False
    differentiable: bool = False
    skip_spikes: float | None = None
    statistics: bool = False
    ema: float | None = None

    @property
    def measures_norm(self) -> bool:
        return self.max_grad_norm is not None or self.skips_nonfinite

    @property
    def skips_nonfinite(self) -> bool:
        return self.skip_nonfinite or self.skip_spikes is not None

    def differences(
        self, other: "Configuration", names: tuple[str, ...] = IN_GROUPS
    ) -> dict[str, Any]:
        """Its value for each of these options in which it differs from `other`."""
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in names}
        return {name: own for name, (own, theirs) in pairs.items() if not is_same(own, theirs)}

    def in_group(
        self, group: Mapping[str, Any], taken: Container[str], names: tuple[str, ...]
    ) -> "Configuration":
        """With the group's values for these names, but for those that its algorithm has `taken`."""
        given = [key for key in names if key in group and key not in taken]
        changes = {key: group[key] for key in given if not is_placeholder(group[key])}
        return replace(self, **changes) if changes else self

    def __post_init__(self) -> None:
        for option in fields(self):
            if option.type in (bool, bool | None):
                check_flag(option.name, getattr(self, option.name))
        checked_clip(self.max_grad_norm)
        checked(EMA, self.ema, EMA_RANGE)
        if self.skip_spikes is not None:
            checked_number(SPIKES, self.skip_spikes, POSITIVE)
        if self.state_dtype not in (None, torch.float32, torch.bfloat16, torch.int8):
            raise ValueError(
                "state_dtype must be None, torch.float32, torch.bfloat16 or torch.int8 (second "
                f"moments underflow in float16), got {self.state_dtype!r}"
            )
        if self.backend not in get_args(Backend):
            raise ValueError(f"backend must be one of {get_args(Backend)}, got {self.backend!r}")
        if self.differentiable:
            raise ValueError("differentiable=True is not supported: a step writes in place")


def checked_clip(limit: Any) -> Any:
    is_infinite = isinstance(limit, float) and limit == math.inf
    return limit if is_infinite else checked(CLIP, limit, CLIP_RANGE)


def is_same(first: Any, second: Any) -> bool:
    """Whether two values of an option are equal. A tensor equals only itself."""
    has_tensor = isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor)
    return first is second or (not has_tensor and first == second)


def is_placeholder(value: Any) -> bool:
    """Whether it is the dict that stands in a checkpoint for "as the optimizer was built"."""
    return isinstance(value, dict) and value.keys() <= {RECENT_NORMS}


DEFAULTS = Configuration()
