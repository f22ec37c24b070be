"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from torch import Tensor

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


class Adagrad(Optimizer):
    """`torch.optim.Adagrad`, for dense gradients: steps scaled by all the gradients so far.

    g = g + weight_decay p        s = s + g^2
    p = p - lr / (1 + (t - 1) lr_decay) * g / (sqrt(s) + eps)
    """

    ranges = dict.fromkeys(
        ("lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps"), NON_NEGATIVE
    )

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
        defaults = dict(
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return {"sum": State(group["initial_accumulator_value"])}

    @staticmethod
    def rule(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        grad = grad + l2_penalty(param, hp)
        total = state["sum"] + grad * grad
        step_size = hp["lr"] / (1 + (hp["t"] - 1) * hp["lr_decay"])
        return param - step_size * grad / (total.sqrt() + hp["eps"]), {"sum": total}
