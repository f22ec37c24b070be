"""RMSprop (Tieleman and Hinton, 2012; centred as in Graves, arXiv 1308.0850)."""

import torch
from torch import Tensor

from static_optim.algorithms.sgd import declare_momentum
from static_optim.authoring import *


class RMSprop(Optimizer):
    """`torch.optim.RMSprop`: steps scaled by the root mean square of recent gradients.

        g = g + weight_decay p
        v = alpha v + (1 - alpha) g^2        m = alpha m + (1 - alpha) g if centered else 0
        b = momentum b + g / (sqrt(v - m^2) + eps)
        p = p - lr b

    The buffer `b` exists only in groups whose momentum is not zero.

    >>> import torch, static_optim
    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer = static_optim.RMSprop([weight], lr=0.01)
    >>> weight.sum().backward(); optimizer.step()
    >>> weight.data
    tensor([0.9000])
    """

    ranges = dict.fromkeys(("lr", "alpha", "eps", "weight_decay", "momentum"), NON_NEGATIVE)
    width_exponent = 1.0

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
        super().__init__(params, arguments(locals()), **options)

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        if group["centered"]:  # in 8 bits, their difference could fall below 0
            return {"square_avg": State(), "grad_avg": State(), **declare_momentum(group)}
        return {"square_avg": SECOND_MOMENT, **declare_momentum(group)}

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        alpha, momentum = hp["alpha"], hp["momentum"]
        grad = grad + l2_penalty(param, hp)
        variance = alpha * state["square_avg"] + (1 - alpha) * grad * grad
        new = {"square_avg": variance}
        if hp["centered"]:
            mean = new["grad_avg"] = moving_average(state["grad_avg"], grad, alpha)
            variance = variance - mean * mean

        update = grad / (variance.sqrt() + hp["eps"])
        if "momentum_buffer" in state:
            previous = state["momentum_buffer"]
            update = momentum * previous + update
            # As in torch, a momentum scheduled to 0 leaves the buffer alone.
            new["momentum_buffer"] = torch.where(momentum == 0, previous, update)
        return Direction(update, hp["lr"], new)
