"""The Sinkhorn update for embeddings and prediction heads (DeepSeek V4.1, arXiv 2609.19969)."""

import math

import torch
from torch import Tensor

from static_optim.algorithms.muon import momentum_direction
from static_optim.authoring import (
    DECAY_RATE,
    NON_NEGATIVE,
    POSITIVE,
    Group,
    Hyperparameters,
    Optimizer,
    Options,
    ParamsT,
    Range,
    State,
    Tensors,
    Unpack,
    Update,
)
from static_optim.engine.slots import hand_tuned
from static_optim.rules.ranges import check_count


class Sinkhorn(Optimizer):
    """Momentum whose rows and columns are normalised in turn. Rows are the vocabulary.

    U = Nesterov momentum, less the rows whose norm is at most tau times the mean
    `steps` times, rows first and last: divide each row (column) of U by its norm + eps
    p = p - lr correction sqrt(columns) U
    """

    ranges = {
        "lr": NON_NEGATIVE,
        "momentum": DECAY_RATE,
        "eps": POSITIVE,
        "tau": NON_NEGATIVE,
        "correction": NON_NEGATIVE,
        "weight_decay": Range(0, 0),  # a group that asks for decay must not be ignored
    }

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
        defaults = dict(
            lr=lr,
            momentum=momentum,
            nesterov=nesterov,
            steps=steps,
            eps=eps,
            tau=tau,
            correction=correction,
            weight_decay=0.0,
        )
        super().__init__(params, defaults, **options)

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
        return {"momentum_buffer": State()}

    @staticmethod
    @hand_tuned("sinkhorn")
    def rule(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        buffer, update = momentum_direction(
            state["momentum_buffer"], grad, hp["momentum"], hp["nesterov"]
        )
        row_norms = _norms(update, dim=1)
        update = torch.where(row_norms <= hp["tau"] * row_norms.mean(), 0.0, update)
        for index in range(hp["steps"]):
            # Not a division: XLA would merge the divisors, and eps * eps is 0 in float32.
            update = update * (_norms(update, dim=1 - index % 2) + hp["eps"]).reciprocal()
        step_size = hp["lr"] * hp["correction"] * math.sqrt(param.shape[1])
        return param - step_size * update, {"momentum_buffer": buffer}


def _norms(matrix: Tensor, dim: int) -> Tensor:
    return (matrix * matrix).sum(dim=dim, keepdim=True).sqrt()
