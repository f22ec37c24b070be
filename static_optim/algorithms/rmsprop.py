"""RMSprop (Tieleman and Hinton, 2012; centred as in Graves, arXiv 1308.0850)."""

from typing import Any

import torch
from torch import Tensor

from static_optim.algorithms.sgd import declare_momentum
from static_optim.algorithms.takeover import assume_started
from static_optim.authoring import (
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


class RMSprop(Optimizer):
    """`torch.optim.RMSprop`: steps scaled by the root mean square of recent gradients.

        g = g + weight_decay p
        v = alpha v + (1 - alpha) g^2        m = alpha m + (1 - alpha) g if centered else 0
        b = momentum b + g / (sqrt(v - m^2) + eps)
        p = p - lr b

    The buffer `b` exists only in groups whose momentum is not zero.
    """

    ranges = dict.fromkeys(("lr", "alpha", "eps", "weight_decay", "momentum"), NON_NEGATIVE)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        mean = {"grad_avg": State()} if group["centered"] else {}
        return {"square_avg": State(), **mean, **declare_momentum(group)}

    @staticmethod
    def rule(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        alpha, momentum = hp["alpha"], hp["momentum"]
        grad = grad + l2_penalty(param, hp)
        variance = alpha * state["square_avg"] + (1 - alpha) * grad * grad
        new = {"square_avg": variance}
        if hp["centered"]:
            mean = new["grad_avg"] = alpha * state["grad_avg"] + (1 - alpha) * grad
            variance = variance - mean * mean

        update = grad / (variance.sqrt() + hp["eps"])
        if "momentum_buffer" in state:
            previous = state["momentum_buffer"]
            update = momentum * previous + update
            # As in torch, a momentum scheduled to 0 leaves the buffer alone.
            new["momentum_buffer"] = torch.where(momentum == 0, previous, update)
        return param - hp["lr"] * update, new

    @classmethod
    def adopt(cls, group: dict[str, Any], states: list[dict[str, Any]]) -> None:
        assume_started(states)
