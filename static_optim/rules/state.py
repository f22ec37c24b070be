"""Declaring a parameter's state."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

PARAM = "param"
STEP = "step"
RESIDUAL = "residual"
CODES, SCALES = "_codes", "_scales"  # after the name of state that is stored in 8 bits
RESIDUAL_CODES = RESIDUAL + CODES
RESIDUALS = frozenset((RESIDUAL, RESIDUAL_CODES))  # nothing is lost with one that no longer fits

Contents = Literal["moment", "second moment", "magnitude", "precise"]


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
        holds: What `state_dtype` may do to it. A `"moment"` is a moving average or a sum of either
            sign, a `"second moment"` one of squares, and a `"magnitude"` is neither negative nor
            squared. These can be stored in 8 bits. `"precise"` state is never narrowed, and state
            that says nothing is narrowed to bfloat16 at most.
        shared: It is one number, to which the rule gives the same value for every parameter, as it
            can from a `total`. A parameter that sits out a step, or joins later, gets it too.
        aligned: If it has the parameter's shape, each element belongs to the weight at the same
            index, so a sparsity mask applies to it too. State in another basis is not aligned.
        averaged_over: It is an average of the weights, over as many steps as the state of this
            name counts. Once that is above 0, `averaged()` puts it in the weights' place.
        divided: It is a stack of matrices that is too large for every rank to keep. Beside a
            DTensor it is sharded, and one rank takes the parameter's whole step.

    >>> from static_optim.authoring import State
    >>> declared = {"mean": State(holds="moment"), "ratio": State(1.0, shape=())}
    """

    initial: float | Tensor | Literal["param"] = 0.0
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None
    restarts_count: bool = False
    holds: Contents | None = None
    shared: bool = False
    aligned: bool = True
    averaged_over: str | None = None
    divided: bool = False

    def __post_init__(self) -> None:
        if self.shared and self.shape != ():
            raise ValueError("only state of shape () can be shared")
        if self.averaged_over is not None and (self.shape, self.holds) != (None, "precise"):
            raise ValueError('an average has the parameter\'s shape, and holds="precise"')
        if self.divided and len(self.shape or ()) != 3:
            raise ValueError("divided state must have a shape of (count, rows, columns)")
        if isinstance(self.initial, str) and self.initial != PARAM:
            raise ValueError(f'state starts as a number, a tensor or "param", not {self.initial!r}')
        if self.holds not in (None, *get_args(Contents)):
            raise ValueError(f"holds must be one of {get_args(Contents)}, got {self.holds!r}")

    def stored_shape(self, param: Tensor) -> tuple[int, ...]:
        """The shape of the tensor that holds it beside `param`.

        One number has shape `(1,)`, because XLA recompiles when a 0-d tensor is 0 or 1.
        """
        return tuple(param.shape) if self.shape is None else tuple(self.shape) or (1,)


MOMENT, SECOND_MOMENT = State(holds="moment"), State(holds="second moment")
