"""RAdam (Liu et al., arXiv 1908.03265)."""

import torch
from torch import Tensor

from static_optim.algorithms.adam import Adam, moments, with_decay
from static_optim.authoring import *


class RAdam(Optimizer):
    """`torch.optim.RAdam`: Adam that trusts its second moment only as samples accumulate.

        n = N - 2 t b2^t / (1 - b2^t)        N = 2 / (1 - b2) - 1
        r = sqrt((n - 4)(n - 2) N / ((N - 4)(N - 2) n))
        p = p - lr m / (1 - b1^t) * (r sqrt(1 - b2^t) / (sqrt(v) + eps) if n > 5 else 1)

    The moments `m` and `v` and the weight decay are Adam's.

    >>> import torch, static_optim
    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer = static_optim.RAdam([weight], lr=0.1)
    >>> weight.sum().backward(); optimizer.step()
    >>> weight.data
    tensor([0.9000])
    """

    ranges = Adam.ranges
    width_exponent = 1.0

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, arguments(locals()), **options)

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return {"exp_avg": MOMENT, "exp_avg_sq": SECOND_MOMENT}

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        (beta1, beta2), t = hp["betas"], hp["t"]
        grad, decay = with_decay(param, grad, hp)
        mean, square = moments(grad, state, hp)

        # n is a small difference of large numbers. expm1 keeps it accurate in float32, and the
        # bound n < t stops what rounding is left from ending the warm-up a step early.
        limit = 2 / (1 - beta2) - 1
        samples = torch.minimum(limit - 2 * t / (-t * beta2.log()).expm1(), t)
        trusted = samples > 5
        ratio = _precision(samples) / _precision(limit)
        rectifier = torch.where(trusted, (ratio * (1 - beta2**t)).sqrt(), 1.0)

        step_size = hp["lr"] * rectifier / (1 - beta1**t)
        scale = torch.where(trusted, square.sqrt() + hp["eps"], 1.0)
        return Direction(mean / scale, step_size, {"exp_avg": mean, "exp_avg_sq": square}, decay)


def _precision(samples: Tensor) -> Tensor:
    """Up to a factor, 1 over the variance of the adaptive rate after this many samples."""
    samples = samples.clamp(min=5)  # Smaller counts go unused, and must stay finite.
    return (samples - 4) * (samples - 2) / samples
