"""Adam (Kingma and Ba, arXiv 1412.6980) and AdamW (Loshchilov and Hutter, arXiv 1711.05101)."""

from typing import Any

import torch
from torch import Tensor

from static_optim.authoring import (
    DECAY_RATE,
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


def moments(grad: Tensor, state: Tensors, hp: Hyperparameters) -> tuple[Tensor, Tensor]:
    """The new moving averages of the gradient and of its square."""
    beta1, beta2 = hp["betas"]
    return (
        beta1 * state["exp_avg"] + (1 - beta1) * grad,
        beta2 * state["exp_avg_sq"] + (1 - beta2) * grad * grad,
    )


class Adam(Optimizer):
    """`torch.optim.Adam`.

        m = b1 m + (1 - b1) g        v = b2 v + (1 - b2) g^2
        p = p - lr (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + eps)

    Weight decay is added to the gradient, or with `decoupled_weight_decay` shrinks `p` directly.
    """

    ranges = {
        "lr": NON_NEGATIVE,
        "betas": (DECAY_RATE, DECAY_RATE),
        "eps": NON_NEGATIVE,
        "weight_decay": NON_NEGATIVE,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        peak = {"max_exp_avg_sq": State()} if group["amsgrad"] else {}
        return {"exp_avg": State(), "exp_avg_sq": State(), **peak}

    @staticmethod
    def rule(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        lr, (beta1, beta2), t = hp["lr"], hp["betas"], hp["t"]
        if hp["decoupled_weight_decay"]:
            param = param * (1 - lr * hp["weight_decay"])
        else:
            grad = grad + hp["weight_decay"] * param
        mean, square = moments(grad, state, hp)
        new = {"exp_avg": mean, "exp_avg_sq": square}
        if hp["amsgrad"]:
            square = new["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], square)
        # Both corrections are moved onto scalars, which saves a pass over the elements.
        correction = (1 - beta2**t).sqrt()
        step_size = lr * correction / (1 - beta1**t)
        return param - step_size * mean / (square.sqrt() + hp["eps"] * correction), new

    @classmethod
    def adopt(cls, group: dict[str, Any], states: list[dict[str, Any]]) -> None:
        group.setdefault("decoupled_weight_decay", False)  # absent before torch 2.6


class AdamW(Adam):
    """`torch.optim.AdamW`: Adam with decoupled weight decay."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options
        )

    @classmethod
    def adopt(cls, group: dict[str, Any], states: list[dict[str, Any]]) -> None:
        if not group.setdefault("decoupled_weight_decay", True):
            raise ValueError("it was saved by Adam, whose weight decay is not decoupled")
