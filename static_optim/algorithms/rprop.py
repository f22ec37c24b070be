"""Rprop (Riedmiller and Braun, 1993)."""

import torch
from torch import Tensor

from static_optim.authoring import *


class Rprop(Optimizer):
    """`torch.optim.Rprop`: a step size per weight, which grows while its gradient keeps its sign.

        s = clamp(s * (etas[1] if g g' > 0 else etas[0] if g g' < 0 else 1), *step_sizes)
        g' = 0 if g g' < 0 else g
        p = p - s sign(g')

    `lr` is only the first value of `s`. The method is meant for full-batch gradients.

    >>> import torch, static_optim
    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer = static_optim.Rprop([weight], lr=0.1)
    >>> weight.sum().backward(); optimizer.step()
    >>> weight.data
    tensor([0.9000])
    """

    ranges = {
        "lr": NON_NEGATIVE,
        "etas": (Range(0, 1, exclude_low=True, exclude_high=True), Range(1, exclude_low=True)),
        "step_sizes": (NON_NEGATIVE, NON_NEGATIVE),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50.0),
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, arguments(locals()), **options)

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return {"prev": State(), "step_size": State(group["lr"], holds="precise")}

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        (shrink, grow), (smallest, largest) = hp["etas"], hp["step_sizes"]
        # torch makes its state on the first step, and so starts from the rate scheduled by then.
        size = torch.where(state["step"] == 1, hp["lr"], state["step_size"])
        agreement = grad * state["prev"]
        size = torch.where(agreement > 0, grow * size, size)
        size = torch.where(agreement < 0, shrink * size, size).clamp(smallest, largest)
        grad = torch.where(agreement < 0, 0.0, grad)
        return Direction(size * grad.sign(), 1.0, {"prev": grad, "step_size": size})
