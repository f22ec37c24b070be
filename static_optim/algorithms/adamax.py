"""Adamax (Kingma and Ba, arXiv 1412.6980, section 7)."""

import torch
from torch import Tensor

from static_optim.algorithms.adam import Adam
from static_optim.authoring import *


class Adamax(Optimizer):
    """`torch.optim.Adamax`: Adam with a decaying maximum in place of the second moment.

    g = g + weight_decay p
    m = b1 m + (1 - b1) g        u = max(b2 u, |g| + eps)
    p = p - lr m / ((1 - b1^t) u)

    >>> import torch, static_optim
    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer = static_optim.Adamax([weight], lr=0.1)
    >>> weight.sum().backward(); optimizer.step()
    >>> weight.data
    tensor([0.9000])
    """

    ranges = Adam.ranges
    width_exponent = 1.0

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, arguments(locals()), **options)

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return {"exp_avg": MOMENT, "exp_inf": State(holds="magnitude")}

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        beta1, beta2 = hp["betas"]
        grad = grad + l2_penalty(param, hp)
        mean = moving_average(state["exp_avg"], grad, beta1)
        peak = torch.maximum(beta2 * state["exp_inf"], grad.abs() + hp["eps"])
        step_size = hp["lr"] / (1 - beta1 ** hp["t"])
        return Direction(mean / peak, step_size, {"exp_avg": mean, "exp_inf": peak})
