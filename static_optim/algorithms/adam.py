"""Adam (Kingma and Ba, arXiv 1412.6980) and AdamW (Loshchilov and Hutter, arXiv 1711.05101)."""

from typing import Any

import torch
from torch import Tensor

from static_optim.algorithms.takeover import assume_started, count_from_powers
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
from static_optim.rules.parts import l2_penalty


def moments(grad: Tensor, state: Tensors, hp: Hyperparameters) -> tuple[Tensor, Tensor]:
    """The new moving averages of the gradient and of its square."""
    beta1, beta2 = hp["betas"]
    return (
        beta1 * state["exp_avg"] + (1 - beta1) * grad,
        beta2 * state["exp_avg_sq"] + (1 - beta2) * grad * grad,
    )


def decay(param: Tensor, grad: Tensor, hp: Hyperparameters) -> tuple[Tensor, Tensor]:
    """The parameter and the gradient, with weight decay applied to one of them."""
    if hp["decoupled_weight_decay"]:
        return param * (1 - hp["lr"] * hp["weight_decay"]), grad
    return param, grad + l2_penalty(param, hp)


class Adam(Optimizer):
    """`torch.optim.Adam`.

        m = b1 m + (1 - b1) g        v = b2 v + (1 - b2) g^2
        p = p - lr (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + eps)

    Weight decay is added to the gradient, or with `decoupled_weight_decay` shrinks `p` directly.

    Args:
        correct_bias: False leaves out both `1 - b^t`, as BERT's Adam does.
        eps_before_correction: Divide by `(sqrt(v) + eps) / sqrt(1 - b2^t)`, as Cerebras does.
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
        correct_bias: bool = True,
        eps_before_correction: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            decoupled_weight_decay=decoupled_weight_decay,
            correct_bias=correct_bias,
            eps_before_correction=eps_before_correction,
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        peak = {"max_exp_avg_sq": State()} if group["amsgrad"] else {}
        return {"exp_avg": State(), "exp_avg_sq": State(), **peak}

    @staticmethod
    def rule(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        param, grad = decay(param, grad, hp)
        mean, square = moments(grad, state, hp)
        new = {"exp_avg": mean, "exp_avg_sq": square}
        if hp["amsgrad"]:
            square = new["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], square)

        step_size, eps = hp["lr"], hp["eps"]
        if hp["correct_bias"]:
            # Both corrections are moved onto scalars, which saves a pass over the elements.
            (beta1, beta2), t = hp["betas"], hp["t"]
            correction = (1 - beta2**t).sqrt()
            step_size = step_size * correction / (1 - beta1**t)
            eps = eps if hp["eps_before_correction"] else eps * correction
        return param - step_size * mean / (square.sqrt() + eps), new

    @classmethod
    def adopt(cls, group: dict[str, Any], states: list[dict[str, Any]]) -> None:
        cerebras = "l2_regularization_rate" in group
        if cerebras:
            # There `weight_decay` is always decoupled, and the other kind has a key of its own.
            coupled, decoupled = group.pop("l2_regularization_rate"), group.get("weight_decay")
            if coupled and decoupled:
                raise ValueError("it has both coupled and decoupled weight decay")
            if coupled or decoupled:
                group["weight_decay"] = coupled or decoupled
                group["decoupled_weight_decay"] = bool(decoupled)
            count_from_powers(group, states)
            assume_started(states)  # Without `correct_bias` it keeps no powers either.
        group.setdefault("correct_bias", True)
        group.setdefault("eps_before_correction", cerebras)
        group.setdefault("decoupled_weight_decay", issubclass(cls, AdamW))  # new in torch 2.6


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
        *,
        correct_bias: bool = True,
        eps_before_correction: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            decoupled_weight_decay=True,
            correct_bias=correct_bias,
            eps_before_correction=eps_before_correction,
            **options,
        )

    @classmethod
    def adopt(cls, group: dict[str, Any], states: list[dict[str, Any]]) -> None:
        super().adopt(group, states)
        if not group["decoupled_weight_decay"]:
            raise ValueError("it was saved by Adam, whose weight decay is not decoupled")
