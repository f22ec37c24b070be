"""Averaged stochastic gradient descent (Polyak and Juditsky, 1992)."""

import torch
from torch import Tensor

from static_optim.authoring import *


class ASGD(Optimizer):
    """`torch.optim.ASGD`: SGD with a decaying rate, and the mean `ax` of its iterates after `t0`.

        p   = p (1 - lambd eta) - eta (g + weight_decay p)
        ax  = ax + mu (p - ax)
        eta = lr / (1 + lambd lr t)^alpha        mu = 1 / max(1, t - t0)

    `eta` and `mu` lag by a step, as in torch. Evaluate inside `with optimizer.averaged():`.

    >>> import torch, static_optim
    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer = static_optim.ASGD([weight], lr=0.1)
    >>> weight.sum().backward(); optimizer.step()
    >>> with optimizer.averaged(): print(weight.data)
    tensor([0.9000])
    """

    ranges = dict.fromkeys(("lr", "lambd", "alpha", "t0", "weight_decay"), NON_NEGATIVE)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, arguments(locals()), **options)

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return {
            "ax": State(holds="precise", averaged_over="step"),
            "eta": State(group["lr"], shape=()),
            "mu": State(1.0, shape=()),
        }

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        lr, lambd, t = hp["lr"], hp["lambd"], hp["t"]
        # torch makes its state on the first step, and so starts from the rate scheduled by then.
        eta = torch.where(state["step"] == 1, lr, state["eta"])
        new = {
            "eta": lr / (1 + lambd * lr * t) ** hp["alpha"],
            "mu": 1 / (t - hp["t0"]).clamp(min=1),
        }
        return Direction(grad + l2_penalty(param, hp), eta, new, decay=lambd * eta)

    @classmethod
    def rule(cls, param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        param, new = super().rule(param, grad, state, hp)
        mu, average = state["mu"], state["ax"]
        return param, {**new, "ax": torch.where(mu == 1, param, average + (param - average) * mu)}
