"""The Sinkhorn update for embeddings and prediction heads (DeepSeek V4.1, arXiv 2609.19969)."""

import math

from torch import Tensor

from static_optim.authoring import *


class Sinkhorn(Optimizer):
    """Momentum whose rows and columns are normalised in turn. Rows are the vocabulary.

    U = Nesterov momentum, less the rows whose norm is at most tau times the mean
    `steps` times, rows first and last: divide each row (column) of U by its norm + eps
    p = p - lr correction sqrt(columns) U

    >>> import torch, static_optim
    >>> weight = torch.ones(1, 2, requires_grad=True)
    >>> optimizer = static_optim.Sinkhorn([weight], lr=0.1)
    >>> weight.sum().backward(); optimizer.step()
    >>> weight.data
    tensor([[0.9820, 0.9820]])
    """

    ranges = {
        "lr": NON_NEGATIVE,
        "momentum": DECAY_RATE,
        "eps": POSITIVE,
        "tau": NON_NEGATIVE,
        "correction": NON_NEGATIVE,
        "weight_decay": Range(0, 0),  # a group that asks for decay must not be ignored
    }
    width_exponent = 1.0

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.95,
        nesterov: bool = True,
        steps: int = 11,
        eps: float = 1e-20,
        tau: float = 1e-3,
        correction: float = 0.18,
        **options: Unpack[Options],
    ) -> None:
        weight_decay = options.pop("weight_decay", 0.0)  # type: ignore[typeddict-item]
        super().__init__(params, arguments(locals()), **options)

    @staticmethod
    def check_group(group: Group) -> None:
        check_count("steps", group["steps"])
        if group["steps"] % 2 == 0:
            raise ValueError(f"steps must be odd, so that rows come last, got {group['steps']}")

    @staticmethod
    def check_param(param: Tensor, group: Group) -> None:
        if param.ndim != 2 or param.numel() == 0:
            raise ValueError(
                f"its shape is {tuple(param.shape)}, not a non-empty matrix. "
                "Give it to AdamW, or use Hybrid for a whole model"
            )

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return {"momentum_buffer": MOMENT}

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        buffer, update = momentum(state["momentum_buffer"], grad, hp["momentum"], hp["nesterov"])
        update = balance(update, hp["steps"], hp["eps"], hp["tau"])
        step_size = hp["lr"] * hp["correction"] * math.sqrt(param.shape[1])
        return Direction(update, step_size, {"momentum_buffer": buffer})
