"""Lion (Chen et al., arXiv 2302.06675)."""

from torch import Tensor

from static_optim.authoring import *


class Lion(Optimizer):
    """Steps of one size, in the direction of the momentum's sign.

    p = p (1 - lr weight_decay) - lr sign(b1 m + (1 - b1) g)
    m = b2 m + (1 - b2) g

    >>> import torch, static_optim
    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer = static_optim.Lion([weight], lr=0.1)
    >>> weight.sum().backward(); optimizer.step()
    >>> weight.data
    tensor([0.9000])
    """

    ranges = {"lr": NON_NEGATIVE, "betas": (DECAY_RATE, DECAY_RATE), "weight_decay": NON_NEGATIVE}
    width_exponent = 1.0

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, arguments(locals()), **options)

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return {"exp_avg": MOMENT}

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        (beta1, beta2), mean = hp["betas"], state["exp_avg"]
        sign, new = moving_average(mean, grad, beta1).sign(), moving_average(mean, grad, beta2)
        return Direction(sign, hp["lr"], {"exp_avg": new}, decoupled_decay(hp))
