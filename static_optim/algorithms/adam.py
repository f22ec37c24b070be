"""Adam (Kingma and Ba, arXiv 1412.6980) and AdamW (Loshchilov and Hutter, arXiv 1711.05101)."""

import torch
from torch import Tensor

from static_optim.authoring import *


def moments(grad: Tensor, state: Tensors, hp: Hyperparameters) -> tuple[Tensor, Tensor]:
    """The new moving averages of the gradient and of its square."""
    beta1, beta2 = hp["betas"]
    return (
        moving_average(state["exp_avg"], grad, beta1),
        beta2 * state["exp_avg_sq"] + (1 - beta2) * grad * grad,
    )


def with_decay(param: Tensor, grad: Tensor, hp: Hyperparameters) -> tuple[Tensor, Tensor | None]:
    """The gradient and the decoupled decay. Weight decay goes into one of them."""
    if hp["decoupled_weight_decay"]:
        return grad, decoupled_decay(hp)
    return grad + l2_penalty(param, hp), None


class Adam(Optimizer):
    """`torch.optim.Adam`.

        m = b1 m + (1 - b1) g        v = b2 v + (1 - b2) g^2
        p = p - lr (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + eps)

    Weight decay is added to the gradient, or with `decoupled_weight_decay` shrinks `p` directly.

    Args:
        correct_bias: False leaves out both `1 - b^t`, as BERT's Adam does.
        eps_before_correction: Divide by `(sqrt(v) + eps) / sqrt(1 - b2^t)`, as Cerebras does.

    >>> import torch, static_optim
    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer = static_optim.Adam([weight], lr=0.1)
    >>> weight.sum().backward(); optimizer.step()
    >>> weight.data
    tensor([0.9000])
    """

    ranges = {
        "lr": NON_NEGATIVE,
        "betas": (DECAY_RATE, DECAY_RATE),
        "eps": NON_NEGATIVE,
        "weight_decay": NON_NEGATIVE,
    }
    width_exponent = 1.0

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        correct_bias: bool = True,
        eps_before_correction: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, arguments(locals()), **options)

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        peak = {"max_exp_avg_sq": SECOND_MOMENT} if group["amsgrad"] else {}
        return {"exp_avg": MOMENT, "exp_avg_sq": SECOND_MOMENT, **peak}

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        grad, decay = with_decay(param, grad, hp)
        mean, square = moments(grad, state, hp)
        new = {"exp_avg": mean, "exp_avg_sq": square}
        if hp["amsgrad"]:
            square = new["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], square)

        step_size, eps = hp["lr"], hp["eps"]
        if hp["correct_bias"]:
            # Both corrections are moved onto scalars, which saves a pass over the elements.
            (beta1, beta2), t = hp["betas"], hp["t"]
            correction = (1 - beta2**t).sqrt()
            step_size = step_size * correction / (1 - beta1**t)
            eps = eps if hp["eps_before_correction"] else eps * correction
        return Direction(mean / (square.sqrt() + eps), step_size, new, decay)


class AdamW(Adam):
    """`torch.optim.AdamW`: Adam with decoupled weight decay.

    >>> import torch, static_optim
    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer = static_optim.AdamW([weight], lr=0.1, weight_decay=0.5)
    >>> weight.sum().backward(); optimizer.step()
    >>> weight.data
    tensor([0.8500])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        correct_bias: bool = True,
        eps_before_correction: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if not options.pop("decoupled_weight_decay", True):  # type: ignore[typeddict-item]
            raise ValueError("AdamW's weight decay is always decoupled: use Adam")
        super().__init__(params, decoupled_weight_decay=True, **arguments(locals()), **options)
