"""Schedule-free AdamW (Defazio et al., arXiv 2405.15682)."""

import torch
from torch import Tensor

from static_optim.authoring import *


class ScheduleFreeAdamW(AveragingOptimizer):
    """`schedulefree.AdamWScheduleFree`: it averages its iterates in place of lowering the rate.

        v = b2 v + (1 - b2) g^2          u = g / (sqrt(v / (1 - b2^t)) + eps) + weight_decay p
        w = t^r (the largest lr so far)^weight_lr_power          c = w / (the sum of w so far)
        p = p + c (z - p) + lr (b1 (1 - c) - 1) u                z = z - lr u

    The weights lie between `z` and the average, and it is the average that predicts well. Call
    `eval()` to put it in their place before you evaluate or save the model, and `train()` before
    the next step. The rate rises linearly over the first `warmup_steps`.

    >>> import torch, static_optim
    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer = static_optim.ScheduleFreeAdamW([weight], lr=0.1)
    >>> weight.sum().backward(); optimizer.step()
    >>> optimizer.step(); optimizer.eval()
    >>> weight.data
    tensor([0.8500])
    """

    ranges = {
        "lr": NON_NEGATIVE,
        "betas": (Range(0, 1, exclude_low=True), DECAY_RATE),
        "eps": NON_NEGATIVE,
        "weight_decay": NON_NEGATIVE,
        "warmup_steps": NON_NEGATIVE,
        "r": FINITE,
        "weight_lr_power": NON_NEGATIVE,
    }
    width_exponent = 1.0

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        warmup_steps: float = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, arguments(locals()), **options)

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        wide = torch.float64 if param.is_cpu or param.is_cuda else None
        scalars = {"lr_max": State(shape=()), "weight_sum": State(shape=(), dtype=wide)}
        return {"z": State("param"), "exp_avg_sq": SECOND_MOMENT, **scalars}

    @staticmethod
    def rule(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        (beta1, beta2), t, z = hp["betas"], hp["t"], state["z"]
        lr = hp["lr"] * t / torch.maximum(t, hp["warmup_steps"])
        lr_max = torch.maximum(lr, state["lr_max"].to(lr.dtype))
        weight = t ** hp["r"] * lr_max ** hp["weight_lr_power"]
        weight_sum = state["weight_sum"] + weight
        share = weight / torch.where(weight_sum == 0, 1.0, weight_sum)

        square = moving_average(state["exp_avg_sq"], grad * grad, beta2)
        root = (1 - beta2**t).rsqrt() * square.sqrt()
        update = grad / (root + hp["eps"]) + l2_penalty(param, hp)
        param = param + (share * (z - param) + lr * (beta1 * (1 - share) - 1) * update)
        scalars = {"lr_max": lr_max, "weight_sum": _summed(state, weight)}
        return param, {"z": z - lr * update, "exp_avg_sq": square, **scalars}

    @staticmethod
    def average(state: Tensors, hp: Hyperparameters) -> tuple[Tensor, Tensor]:
        return state["z"], 1 - 1 / hp["betas"][0]


def _summed(state: Tensors, weight: Tensor) -> Tensor:
    """The sum with this step's weight. Where there is no float64, it grows in rarer, larger terms.

    A single term would be rounded away after 2^24 steps. These lag by at most 2^-12 of the sum.
    """
    held, step = state["weight_sum"], state["step"]
    if held.dtype == torch.float64:
        return held + weight
    stride = torch.ones_like(step)
    for bits in range(15, 31, 3):
        stride = torch.where(step > 2**bits, torch.full_like(step, 2 ** (bits - 12)), stride)
    return torch.where(step % stride == 0, held + stride.to(held.dtype) * weight, held)
