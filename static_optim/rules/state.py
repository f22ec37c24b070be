"""Declaring a parameter's state."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

PARAM = "param"
STEP = "step"
RESIDUAL = "residual"


@dataclass(frozen=True)
class State:
    """One state tensor.

    Attributes:
        initial: Its value before the first step; a tensor is broadcast to `shape`. With `"param"`
            it starts as the parameter, as that is at its first step.
        shape: By default the parameter's. `()` declares one number, which a rule sees as a 0-d
            tensor. Beside a DTensor, state whose sizes are each the parameter's or 1 is sharded
            like it.
        dtype: By default float32, or float64 beside a float64 parameter.
        restarts_count: If it is created late, or anew, the step count goes back to 0 with it.
    """

    initial: float | Tensor | Literal["param"] = 0.0
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None
    restarts_count: bool = False
