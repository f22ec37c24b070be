"""Lion (Chen et al., arXiv 2302.06675)."""

from typing import Any

from torch import Tensor

from static_optim.algorithms.takeover import assume_started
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


class Lion(Optimizer):
    """Steps of one size, in the direction of the momentum's sign.

    p = p (1 - lr weight_decay) - lr sign(b1 m + (1 - b1) g)
    m = b2 m + (1 - b2) g
    """

    ranges = {"lr": NON_NEGATIVE, "betas": (DECAY_RATE, DECAY_RATE), "weight_decay": NON_NEGATIVE}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, weight_decay=weight_decay), **options)

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return {"exp_avg": State()}

    @staticmethod
    def rule(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        lr, (beta1, beta2), mean = hp["lr"], hp["betas"], state["exp_avg"]
        direction = (beta1 * mean + (1 - beta1) * grad).sign()
        param = param * (1 - lr * hp["weight_decay"]) - lr * direction
        return param, {"exp_avg": beta2 * mean + (1 - beta2) * grad}

    @classmethod
    def adopt(cls, group: dict[str, Any], states: list[dict[str, Any]]) -> None:
        assume_started(states)
