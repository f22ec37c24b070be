"""Stochastic gradient descent."""

from typing import Any

import torch
from torch import Tensor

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


def declare_momentum(group: Group) -> dict[str, State]:
    """A momentum buffer, unless the group's momentum is zero."""
    momentum = group["momentum"]
    unused = not isinstance(momentum, Tensor) and momentum == 0
    return {} if unused else {"momentum_buffer": State()}


class SGD(Optimizer):
    """`torch.optim.SGD`.

        g = g + weight_decay p
        b = g on the first step, then momentum b + (1 - dampening) g
        p = p - lr (g + momentum b if nesterov else b)

    The buffer `b` exists only in groups whose momentum is not zero. With `dampen_first_step`
    the first step is like the others, as on Cerebras.
    """

    ranges = dict.fromkeys(("lr", "momentum", "dampening", "weight_decay"), NON_NEGATIVE)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        dampen_first_step: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError("nesterov needs a momentum above 0 and a dampening of 0")
        defaults = dict(
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            dampen_first_step=dampen_first_step,
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return declare_momentum(group)

    @staticmethod
    def rule(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        grad = grad + hp["weight_decay"] * param
        if "momentum_buffer" not in state:
            return param - hp["lr"] * grad, {}

        # As in torch, a momentum scheduled to 0 neither uses the buffer nor changes it.
        momentum, previous = hp["momentum"], state["momentum_buffer"]
        undampened = momentum == 0
        if not hp["dampen_first_step"]:
            undampened = undampened | (state["step"] == 1)
        buffer = momentum * previous + torch.where(undampened, 1.0, 1 - hp["dampening"]) * grad
        direction = grad + momentum * buffer if hp["nesterov"] else buffer
        kept = torch.where(momentum == 0, previous, buffer)
        return param - hp["lr"] * direction, {"momentum_buffer": kept}

    @classmethod
    def adopt(cls, group: dict[str, Any], states: list[dict[str, Any]]) -> None:
        group.setdefault("dampen_first_step", False)
        assume_started(states)
