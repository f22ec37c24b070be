"""Prodigy (Mishchenko and Defazio, arXiv 2306.06101)."""

import math
from numbers import Real

import torch
from torch import Tensor

from static_optim.authoring import *


class Prodigy(Optimizer):
    """`prodigyopt.Prodigy`: Adam that estimates its own step size `d`. Leave `lr` at 1.

        m = b1 m + (1 - b1) d g          v = b2 v + (1 - b2) d^2 g^2
        s = b3 s + lr d^2 g              r = b3 r + lr d^2 sum(g (p0 - p))
        d' = max(d, d_coef r / sum(|s|))
        p = p - lr d (m / (sqrt(v) + d' eps) + weight_decay p)

    `p0` is where `p` started, and the sums run over all parameters. `state[p]["d"]` is the same
    for each of them.

    Args:
        beta3: By default the root of `b2`.
        decouple: False adds the weight decay to the gradient.
        safeguard_warmup: Leave `lr` out of `s`, so that a warm-up does not inflate `d`.
        growth_rate: The most by which a step may multiply `d`.
        fsdp_in_use: Not needed, since the sums cover the shards of DTensors anyway.
        slice_p: Estimate `d` from only every so many weights, which saves memory.
    """

    ranges = {
        "lr": NON_NEGATIVE,
        "betas": (DECAY_RATE, DECAY_RATE),
        "beta3": Range(0, 1, optional=True),
        "eps": POSITIVE,
        "weight_decay": NON_NEGATIVE,
        "d0": POSITIVE,
        "d_coef": NON_NEGATIVE,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, arguments(locals()), **options)

    @staticmethod
    def check_group(group: Group) -> None:
        check_count("slice_p", group["slice_p"])
        if not (isinstance(rate := group["growth_rate"], Real | Tensor) and float(rate) >= 1):
            raise ValueError(f"growth_rate must be at least 1, got {rate!r}")

    @staticmethod
    def check_param(param: Tensor, group: Group) -> None:
        if group["fsdp_in_use"] and not hasattr(param, "device_mesh"):
            raise ValueError("fsdp_in_use is set, but only a DTensor tells how it is sharded")

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        shape = None if group["slice_p"] == 1 else (math.ceil(param.numel() / group["slice_p"]),)
        starts = {"d": group["d0"], "d_max": group["d0"], "d_numerator": 0.0, "k": 0.0}
        return {
            "exp_avg": MOMENT,
            "exp_avg_sq": SECOND_MOMENT,
            "s": State(shape=shape),  # in 8 bits, its rounding errors would add to sum(|s|)
            "p0": State(shape=shape, holds="precise"),
            **{name: State(start, shape=(), shared=True) for name, start in starts.items()},
        }

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        (beta1, beta2), lr, d = hp["betas"], hp["lr"], state["d"]
        beta3 = beta2.sqrt() if hp["beta3"] is None else hp["beta3"]
        grad = grad if hp["decouple"] else grad + l2_penalty(param, hp)
        k, rate = state["k"] + 1, d * lr
        if hp["use_bias_correction"]:
            rate = rate * (1 - beta2**k).sqrt() / (1 - beta1**k)

        # While its rate is 0, a parameter's averages stand still.
        keep1, keep2, keep3 = [torch.where(lr > 0, beta, 1.0) for beta in (beta1, beta2, beta3)]
        mean = keep1 * state["exp_avg"] + (1 - keep1) * d * grad
        square = keep2 * state["exp_avg_sq"] + (1 - keep2) * d * d * grad * grad

        # Both sums are kept in units of d0, where they are far from underflowing.
        stride, grown = hp["slice_p"], d / hp["d0"]
        weights, slopes = [x if stride == 1 else x.reshape(-1)[::stride] for x in (param, grad)]
        start = torch.where(state["step"] == 1, weights, state["p0"])
        scale = torch.where(lr > 0, d, 0.0) if hp["safeguard_warmup"] else rate
        s = keep3 * state["s"] + grown * scale * slopes
        progress = total(grown * rate * (slopes * (start - weights)).sum())
        denominator = total(torch.where(lr > 0, s.abs().sum(), 0.0))

        moves = denominator != 0
        numerator = beta3 * state["d_numerator"] + progress
        estimate = hp["d_coef"] * numerator / torch.where(moves, denominator, 1.0)
        new_d = d_max = torch.maximum(state["d_max"], estimate)
        if hp["growth_rate"] != math.inf:  # which does not limit the first rise
            limited = torch.minimum(d_max, d * hp["growth_rate"])
            new_d = torch.where(d == hp["d0"].to(d.dtype), d_max, limited)
        scalars = {"d": new_d, "d_max": d_max, "d_numerator": numerator, "k": k}
        new = {name: torch.where(moves, value, state[name]) for name, value in scalars.items()}
        new |= {"exp_avg": mean, "exp_avg_sq": square, "s": s, "p0": start}

        rate = torch.where(moves, rate, 0.0)
        decay = rate * hp["weight_decay"] if hp["decouple"] else None
        rate = torch.where(beta1 > 0, rate, rate * new["d"] / d)  # with no momentum, d' acts now
        return Direction(mean / (square.sqrt() + new["d"] * hp["eps"]), rate, new, decay)
