"""LAMB (You et al., arXiv 1904.00962)."""

import torch
from torch import Tensor

from static_optim.algorithms.adam import moments
from static_optim.authoring import *
from static_optim.rules.direction import MASKED


class Lamb(Optimizer):
    """Adam with each tensor's step scaled to its norm, in the form of DeepSpeed's FusedLamb.

        u = m / (sqrt(v) + eps) + weight_decay p
        r = clamp(|p| / |u|, min_coeff, max_coeff), or 1 if either norm is 0
        p = p - lr r u sqrt(1 - b2^t) / (1 - b1^t)

    `state[p]["trust_ratio"]` holds the last `r`. `max_weight_norm` caps `|p|`. Cerebras's form is
    `eps=1e-6, bias_correction=False, min_coeff=0, max_coeff=None, max_weight_norm=10`.

    >>> import torch, static_optim
    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer = static_optim.Lamb([weight], lr=0.1)
    >>> weight.sum().backward(); optimizer.step()
    >>> optimizer.state[weight]["trust_ratio"]
    tensor([0.3162])
    """

    ranges = {
        "lr": NON_NEGATIVE,
        "betas": (DECAY_RATE, DECAY_RATE),
        "eps": NON_NEGATIVE,
        "weight_decay": NON_NEGATIVE,
        "max_coeff": Range(0, optional=True),
        "min_coeff": NON_NEGATIVE,
        "max_weight_norm": Range(0, exclude_low=True, optional=True),
    }
    width_exponent = 0.5  # the weights' own size brings the other half

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        bias_correction: bool = True,
        eps_inside_sqrt: bool = False,
        max_coeff: float | None = 10.0,
        min_coeff: float = 0.01,
        *,
        max_weight_norm: float | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, arguments(locals()), **options)

    @staticmethod
    def check_group(group: Group) -> None:
        if group["max_coeff"] is not None and group["min_coeff"] > group["max_coeff"]:
            raise ValueError("min_coeff must not exceed max_coeff")

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return {"exp_avg": MOMENT, "exp_avg_sq": SECOND_MOMENT, "trust_ratio": State(1.0, shape=())}

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        mean, square = moments(grad, state, hp)
        scale = (square + hp["eps"]).sqrt() if hp["eps_inside_sqrt"] else square.sqrt() + hp["eps"]
        adam = mean / scale
        update = adam + l2_penalty(param, hp)

        param_norm, update_norm = (param * param).sum().sqrt(), (update * update).sum().sqrt()
        if hp["max_weight_norm"] is not None:
            param_norm = param_norm.clamp(max=hp["max_weight_norm"])
        degenerate = (param_norm == 0) | (update_norm == 0)
        ratio = param_norm / torch.where(degenerate, 1.0, update_norm)
        ratio = torch.where(degenerate, 1.0, ratio.clamp(hp["min_coeff"], hp["max_coeff"]))

        step_size = hp["lr"] * ratio
        if hp["bias_correction"]:
            (beta1, beta2), t = hp["betas"], hp["t"]
            step_size = step_size * (1 - beta2**t).sqrt() / (1 - beta1**t)
        new = {"exp_avg": mean, "exp_avg_sq": square, "trust_ratio": ratio}
        if MASKED in hp:  # they need the decay apart, where float32 would round a small one off
            return Direction(adam, step_size, new, step_size * hp["weight_decay"])
        return Direction(update, step_size, new)
