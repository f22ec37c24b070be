"""Stochastic gradient descent."""

import torch
from torch import Tensor

from static_optim.authoring import *


def declare_momentum(group: Group, restarts_count: bool = False) -> dict[str, State]:
    """A momentum buffer, unless the group's momentum is zero."""
    momentum = group["momentum"]
    unused = not isinstance(momentum, Tensor) and momentum == 0
    return (
        {} if unused else {"momentum_buffer": State(restarts_count=restarts_count, holds="moment")}
    )


class SGD(Optimizer):
    """`torch.optim.SGD`.

        g = g + weight_decay p
        b = g on the first step, then momentum b + (1 - dampening) g
        p = p - lr (g + momentum b if nesterov else b)

    The buffer `b` exists only in groups whose momentum is not zero, and steps are counted from the
    first that uses it. With `dampen_first_step` that one is like the others, as on Cerebras.

    >>> import torch, static_optim
    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer = static_optim.SGD([weight], lr=0.1, momentum=0.9)
    >>> weight.sum().backward(); optimizer.step()
    >>> weight.data
    tensor([0.9000])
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
        super().__init__(params, arguments(locals()), **options)

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return declare_momentum(group, restarts_count=True)

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        grad = grad + l2_penalty(param, hp)
        if "momentum_buffer" not in state:
            return Direction(grad, hp["lr"], {})

        # As in torch, a momentum scheduled to 0 neither uses the buffer nor changes it.
        momentum, previous = hp["momentum"], state["momentum_buffer"]
        unused, first = momentum == 0, state["step"] == 1
        undampened = unused if hp["dampen_first_step"] else unused | first
        buffer = momentum * previous + torch.where(undampened, 1.0, 1 - hp["dampening"]) * grad
        new = {
            "momentum_buffer": torch.where(unused, previous, buffer),
            "step": torch.where(unused & first, state["step"] - 1, state["step"]),
        }
        return Direction(grad + momentum * buffer if hp["nesterov"] else buffer, hp["lr"], new)
