"""Muon (Jordan et al., 2024)."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from static_optim.algorithms.takeover import assume_started
from static_optim.authoring import (
    FINITE,
    FRACTION,
    NON_NEGATIVE,
    Group,
    Hyperparameters,
    Optimizer,
    Options,
    ParamsT,
    State,
    Tensors,
    Unpack,
    Update,
)
from static_optim.engine.slots import hand_tuned
from static_optim.linalg.matrices import INTERLEAVED, LR_ADJUSTMENTS, lr_adjustment, matrix_shape
from static_optim.linalg.newton_schulz import COEFFICIENTS, orthogonalize
from static_optim.rules.ranges import check_count, checked


def momentum_direction(
    buffer: Tensor, grad: Tensor, momentum: Tensor, nesterov: bool
) -> tuple[Tensor, Tensor]:
    """The new moving average of the gradient, and the direction that it gives."""
    buffer = momentum * buffer + (1 - momentum) * grad
    return buffer, momentum * buffer + (1 - momentum) * grad if nesterov else buffer


def orthogonal_update(direction: Tensor, hp: Hyperparameters) -> Tensor:
    """The one part of Muon that needs whole matrices."""
    shape = matrix_shape(direction.shape, hp["stacked"], hp["heads"])
    stack = direction.transpose(0, 1) if hp["stacked"] == INTERLEAVED else direction
    update = orthogonalize(stack.reshape(shape), hp["ns_coefficients"], hp["ns_steps"], hp["eps"])
    update = update.reshape(stack.shape)
    return update.transpose(0, 1) if hp["stacked"] == INTERLEAVED else update


def descend(param: Tensor, update: Tensor, shape: Sequence[int], hp: Hyperparameters) -> Tensor:
    """The new value of `param`, which is all or a shard of a tensor of `shape`."""
    _, rows, columns = matrix_shape(shape, hp["stacked"], hp["heads"])
    step_size = hp["lr"] * lr_adjustment(rows, columns, hp["adjust_lr_fn"])
    decay_rate = step_size if hp["adjust_lr_fn"] == "cerebras" else hp["lr"]
    return param * (1 - decay_rate * hp["weight_decay"]) - step_size * update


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
        ns_coefficients: tuple[float, float, float] = COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        stacked: bool | Literal["interleaved"] | None = None,
        heads: int = 1,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            stacked=stacked,
            heads=heads,
        )
        super().__init__(params, defaults, **options)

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
        rows = matrix_shape(shape, group["stacked"], heads=1)[1]
        if rows % group["heads"] != 0:
            raise ValueError(f"its {rows} rows do not split into heads={group['heads']}")

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return {"momentum_buffer": State()}

    @staticmethod
    @hand_tuned("muon")
    def rule(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        buffer, direction = momentum_direction(
            state["momentum_buffer"], grad, hp["momentum"], hp["nesterov"]
        )
        update = orthogonal_update(direction, hp)
        return descend(param, update, param.shape, hp), {"momentum_buffer": buffer}

    @classmethod
    def adopt(cls, group: dict[str, Any], states: list[dict[str, Any]]) -> None:
        group.setdefault("stacked", None)
        group.setdefault("heads", 1)
        assume_started(states)  # torch does not count
