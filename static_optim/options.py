"""The keyword arguments that every optimizer takes."""

from dataclasses import dataclass
from typing import Literal, TypedDict, get_args

import torch

from static_optim.rules.ranges import Range, checked

Backend = Literal["auto", "triton", "plain"]


class Options(TypedDict, total=False):
    """For annotating a constructor: `**options: Unpack[Options]`. See `Configuration`."""

    maximize: bool
    cautious: bool
    cautious_decay: bool
    max_grad_norm: float | None
    skip_nonfinite: bool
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
        maximize: Ascend the gradient. A group may override this and the next two.
        cautious: Move only the weights whose gradient agrees with the update, and those further.
        cautious_decay: Decay only the weights that the update is moving towards 0 anyway.
        max_grad_norm: Scale the gradients down, as a whole, to at most this L2 norm.
        skip_nonfinite: Change nothing in a step whose gradient norm is infinite or NaN.
        state_dtype: `torch.bfloat16` halves the state that has a parameter's shape, and
            `torch.int8` stores it in blocks of 8-bit codes.
        compensate: Keep the part of each update that a half-precision weight rounds away.
        backend: `"triton"` requires the fused kernels and `"plain"` forbids them.
        packed: Make weights, gradients and state views of a few buffers, so that no cost follows
            the number of tensors. A trainable parameter then always has a gradient.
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

    @property
    def measures_norm(self) -> bool:
        return self.max_grad_norm is not None or self.skip_nonfinite

    def __post_init__(self) -> None:
        checked("max_grad_norm", self.max_grad_norm, Range(0, exclude_low=True, optional=True))
        if self.state_dtype not in (None, torch.float32, torch.bfloat16, torch.int8):
            raise ValueError(
                "state_dtype must be None, torch.float32, torch.bfloat16 or torch.int8 (second "
                f"moments underflow in float16), got {self.state_dtype!r}"
            )
        if self.backend not in get_args(Backend):
            raise ValueError(f"backend must be one of {get_args(Backend)}, got {self.backend!r}")
        if self.differentiable:
            raise ValueError("differentiable=True is not supported: a step writes in place")
