"""NAdam (Dozat, Incorporating Nesterov Momentum into Adam, 2016)."""

import math

from torch import Tensor

from static_optim.algorithms.adam import Adam, moments, with_decay
from static_optim.authoring import *

_LOG_DECAY = math.log(0.96)


class NAdam(Optimizer):
    """`torch.optim.NAdam`: Adam with Nesterov momentum that warms up.

        mu(t) = b1 (1 - 0.96^(t momentum_decay) / 2)        P = P mu(t)
        u = (1 - mu(t)) g / (1 - P) + mu(t + 1) m / (1 - P mu(t + 1))
        p = p - lr u / (sqrt(v / (1 - b2^t)) + eps)

    The moments `m` and `v` and the weight decay are Adam's.

    >>> import torch, static_optim
    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer = static_optim.NAdam([weight], lr=0.1)
    >>> weight.sum().backward(); optimizer.step()
    >>> weight.data
    tensor([0.8944])
    """

    ranges = {**Adam.ranges, "momentum_decay": NON_NEGATIVE}
    width_exponent = 1.0

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, arguments(locals()), **options)

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return {"exp_avg": MOMENT, "exp_avg_sq": SECOND_MOMENT, "mu_product": State(1.0, shape=())}

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        (beta1, beta2), t = hp["betas"], hp["t"]
        grad, decay = with_decay(param, grad, hp)
        mean, square = moments(grad, state, hp)

        rate = _LOG_DECAY * hp["momentum_decay"]
        mu = beta1 * (1 - (rate * t).exp() / 2)
        next_mu = beta1 * (1 - (rate * (t + 1)).exp() / 2)
        product = state["mu_product"] * mu
        update = (1 - mu) / (1 - product) * grad + next_mu / (1 - product * next_mu) * mean

        correction = (1 - beta2**t).sqrt()
        update = update / (square.sqrt() + hp["eps"] * correction)
        new = {"exp_avg": mean, "exp_avg_sq": square, "mu_product": product}
        return Direction(update, hp["lr"] * correction, new, decay)
