"""Adadelta (Zeiler, arXiv 1212.5701)."""

from torch import Tensor

from static_optim.authoring import *


class Adadelta(Optimizer):
    """`torch.optim.Adadelta`: steps scaled by the size of past steps over that of past gradients.

    g = g + weight_decay p
    v = rho v + (1 - rho) g^2        d = g sqrt(u + eps) / sqrt(v + eps)
    u = rho u + (1 - rho) d^2        p = p - lr d

    >>> import torch, static_optim
    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer = static_optim.Adadelta([weight])
    >>> weight.sum().backward(); optimizer.step()
    >>> weight.data
    tensor([0.9968])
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
        super().__init__(params, arguments(locals()), **options)

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return {"square_avg": SECOND_MOMENT, "acc_delta": SECOND_MOMENT}

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        rho, eps = hp["rho"], hp["eps"]
        grad = grad + l2_penalty(param, hp)
        square = moving_average(state["square_avg"], grad * grad, rho)
        delta = ((state["acc_delta"] + eps) / (square + eps)).sqrt() * grad
        delta_square = moving_average(state["acc_delta"], delta * delta, rho)
        return Direction(delta, hp["lr"], {"square_avg": square, "acc_delta": delta_square})
