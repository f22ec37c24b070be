"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from torch import Tensor

from static_optim.authoring import *


class Adagrad(Optimizer):
    """`torch.optim.Adagrad`, for dense gradients: steps scaled by all the gradients so far.

    g = g + weight_decay p        s = s + g^2
    p = p - lr / (1 + (t - 1) lr_decay) * g / (sqrt(s) + eps)

    >>> import torch, static_optim
    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer = static_optim.Adagrad([weight], lr=0.1)
    >>> weight.sum().backward(); optimizer.step()
    >>> weight.data
    tensor([0.9000])
    """

    ranges = dict.fromkeys(
        ("lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps"), NON_NEGATIVE
    )
    width_exponent = 1.0

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, arguments(locals()), **options)

    def share_memory(self) -> None:
        """Move the sums into shared memory, so that forked workers add to the same ones."""
        for group in self.param_groups:
            for held in (self.state.get(param, {}) for param in group["params"]):
                for name in held.keys() & {"sum", "sum_codes", "sum_scales"}:
                    held[name].share_memory_()

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return {"sum": State(group["initial_accumulator_value"], holds="second moment")}

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        grad = grad + l2_penalty(param, hp)
        squares = state["sum"] + grad * grad
        step_size = hp["lr"] / (1 + (hp["t"] - 1) * hp["lr_decay"])
        return Direction(grad / (squares.sqrt() + hp["eps"]), step_size, {"sum": squares})
