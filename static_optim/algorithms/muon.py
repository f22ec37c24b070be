"""Muon (Jordan et al., 2024)."""

import math
from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from static_optim.authoring import *
from static_optim.rules.matrices import NEWTON_SCHULZ
from static_optim.rules.ranges import checked

LR_ADJUSTMENTS = (None, "original", "match_rms_adamw", "cerebras")
INTERLEAVED = "interleaved"  # a stack of shape (rows, count, columns)


def matrix_shape(shape: Sequence[int], stacked: bool | str | None, heads: int) -> tuple[int, int]:
    """The rows and columns of each matrix in a tensor."""
    if stacked:
        return shape[0 if stacked == INTERLEAVED else -2] // heads, shape[-1]
    return shape[0] // heads, math.prod(shape[1:])


def lr_adjustment(rows: int, columns: int, kind: str | None = None) -> float:
    """The factor that gives orthogonal updates of different shapes a like size per element."""
    if kind in ("match_rms_adamw", "cerebras"):
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))


class Muon(Optimizer):
    """`torch.optim.Muon`: momentum, orthogonalised. Also for tensors that are not matrices.

        p = p (1 - lr weight_decay) - lr adjustment NewtonSchulz(Nesterov momentum)

    A convolution is flattened to `(out, rest)`. With `stacked=True` the last two dimensions are
    the matrices, as in a stack of experts; a 3-D tensor could be either, so its group must say.
    `stacked="interleaved"` is for ModelZoo's fused experts, of shape `(out, experts, in)`.
    `heads=n` splits each matrix's rows into `n` matrices. `adjust_lr_fn="cerebras"` is
    `"match_rms_adamw"` with the decay at the adjusted rate too.
    """

    ranges = {
        "lr": NON_NEGATIVE,
        "weight_decay": NON_NEGATIVE,
        "momentum": FRACTION,
        "eps": NON_NEGATIVE,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = NEWTON_SCHULZ,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        stacked: bool | Literal["interleaved"] | None = None,
        heads: int = 1,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, arguments(locals()), **options)

    @staticmethod
    def check_group(group: Group) -> None:
        checked("ns_coefficients", group["ns_coefficients"], (FINITE,) * 3)
        check_count("ns_steps", group["ns_steps"], minimum=0)
        check_count("heads", group["heads"])
        if group["stacked"] not in (None, False, True, INTERLEAVED):
            raise ValueError(f"stacked must be a flag or {INTERLEAVED!r}, got {group['stacked']!r}")
        if group["adjust_lr_fn"] not in LR_ADJUSTMENTS:
            raise ValueError(
                f"adjust_lr_fn must be one of {LR_ADJUSTMENTS}, got {group['adjust_lr_fn']!r}"
            )

    @staticmethod
    def check_param(param: Tensor, group: Group) -> None:
        shape = tuple(param.shape)
        if param.ndim < 2 or param.numel() == 0:
            raise ValueError(
                f"its shape is {shape}, not a non-empty matrix. "
                "Give it to AdamW, or use Hybrid for a whole model"
            )
        if param.ndim == 3 and group["stacked"] is None:
            raise ValueError(
                f"its shape {shape} is ambiguous. Set stacked=True for a stack of matrices, "
                "or stacked=False for a convolution"
            )
        if group["stacked"] == INTERLEAVED and param.ndim != 3:
            raise ValueError(f"its shape is {shape}, not (out, experts, in)")
        rows = matrix_shape(shape, group["stacked"], heads=1)[0]
        if rows % group["heads"] != 0:
            raise ValueError(f"its {rows} rows do not split into heads={group['heads']}")

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return {"momentum_buffer": MOMENT}

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        buffer, update = momentum(state["momentum_buffer"], grad, hp["momentum"], hp["nesterov"])
        matrix, swaps = (
            matrix_shape(param.shape, hp["stacked"], hp["heads"]),
            hp["stacked"] == INTERLEAVED,
        )
        update = update.transpose(0, 1) if swaps else update
        update = orthogonalize(update, hp["ns_coefficients"], hp["ns_steps"], hp["eps"], matrix)
        update = update.transpose(0, 1) if swaps else update

        step_size = hp["lr"] * lr_adjustment(*matrix, hp["adjust_lr_fn"])
        adjusted = hp["adjust_lr_fn"] == "cerebras"
        decay = step_size * hp["weight_decay"] if adjusted else decoupled_decay(hp)
        return Direction(update, step_size, {"momentum_buffer": buffer}, decay)
