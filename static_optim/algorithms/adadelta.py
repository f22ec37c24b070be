"""Adadelta (Zeiler, arXiv 1212.5701)."""

from typing import Any

from torch import Tensor

from static_optim.algorithms.takeover import assume_started
from static_optim.authoring import (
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
from static_optim.rules.parts import l2_penalty


class Adadelta(Optimizer):
    """`torch.optim.Adadelta`: steps scaled by the size of past steps over that of past gradients.

    g = g + weight_decay p
    v = rho v + (1 - rho) g^2        d = g sqrt(u + eps) / sqrt(v + eps)
    u = rho u + (1 - rho) d^2        p = p - lr d
    """

    ranges = {
        "lr": NON_NEGATIVE,
        "rho": FRACTION,
        "eps": NON_NEGATIVE,
        "weight_decay": NON_NEGATIVE,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(lr=lr, rho=rho, eps=eps, weight_decay=weight_decay)
        super().__init__(params, defaults, **options)

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return {"square_avg": State(), "acc_delta": State()}

    @staticmethod
    def rule(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        rho, eps = hp["rho"], hp["eps"]
        grad = grad + l2_penalty(param, hp)
        square = rho * state["square_avg"] + (1 - rho) * grad * grad
        delta = ((state["acc_delta"] + eps) / (square + eps)).sqrt() * grad
        delta_square = rho * state["acc_delta"] + (1 - rho) * delta * delta
        return param - hp["lr"] * delta, {"square_avg": square, "acc_delta": delta_square}

    @classmethod
    def adopt(cls, group: dict[str, Any], states: list[dict[str, Any]]) -> None:
        assume_started(states)
