"""AdEMAMix (Pagliardini et al., arXiv 2409.03137)."""

import torch
from torch import Tensor

from static_optim.authoring import *


class AdEMAMix(Optimizer):
    """AdamW with a second, far slower momentum, for runs of many thousands of steps.

        slow = b3 slow + (1 - b3) g
        u = (m / (1 - b1^t) + alpha slow) / (sqrt(v / (1 - b2^t)) + eps)
        p = p (1 - lr weight_decay) - lr u

    Over the first `t_alpha_beta3` steps, `alpha` rises from 0 and `b3` from `b1`.

    >>> import torch, static_optim
    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer = static_optim.AdEMAMix([weight], lr=0.1, t_alpha_beta3=10_000)
    >>> weight.sum().backward(); optimizer.step()
    >>> weight.data
    tensor([0.9000])
    """

    ranges = {
        "lr": NON_NEGATIVE,
        "betas": (DECAY_RATE,) * 3,
        "alpha": NON_NEGATIVE,
        "t_alpha_beta3": Range(0, exclude_low=True, optional=True),
        "eps": NON_NEGATIVE,
        "weight_decay": NON_NEGATIVE,
    }
    width_exponent = 1.0

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha_beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, arguments(locals()), **options)

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        # The slow average would keep the rounding errors of 8 bits for thousands of steps.
        return {"exp_avg": MOMENT, "exp_avg_sq": SECOND_MOMENT, "exp_avg_slow": State()}

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        (beta1, beta2, beta3), alpha, t = hp["betas"], hp["alpha"], hp["t"]
        if hp["t_alpha_beta3"] is not None:
            done = (t / hp["t_alpha_beta3"]).clamp(max=1)
            memory = (1 - done) / beta1.log() + done / beta3.log()
            alpha, beta3 = done * alpha, torch.minimum((1 / memory).exp(), beta3)
        mean = moving_average(state["exp_avg"], grad, beta1)
        square = moving_average(state["exp_avg_sq"], grad * grad, beta2)
        slow = moving_average(state["exp_avg_slow"], grad, beta3)

        correction = (1 - beta2**t).sqrt()
        mixed = 1 / (1 - beta1**t) * mean + alpha * slow
        update = mixed / (square.sqrt() + hp["eps"] * correction)
        new = {"exp_avg": mean, "exp_avg_sq": square, "exp_avg_slow": slow}
        return Direction(update, hp["lr"] * correction, new, decoupled_decay(hp))
