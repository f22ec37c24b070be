"""Muon (Jordan et al., 2024)."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

from static_optim.algorithms import matrix_views as views
from static_optim.authoring import *
from static_optim.rules.matrices import NEWTON_SCHULZ, rounds_of
from static_optim.rules.ranges import check_flag, checked

Triple = tuple[float, float, float]
Coefficients = Triple | list[Triple] | Literal["polar_express"]


class Muon(Optimizer):
    """`torch.optim.Muon`: momentum, orthogonalised. Also for tensors that are not matrices.

        p = p (1 - lr weight_decay) - lr adjustment NewtonSchulz(Nesterov momentum)

    Args:
        ns_coefficients: One triple for all `ns_steps` rounds, a list with one for each round, or
            `"polar_express"` (arXiv 2505.16932).
        ns_float32: Iterate in float32 on an accelerator too, and not in 16 bits.
        adjust_lr_fn: Besides torch's, `"cerebras"`, which is `"match_rms_adamw"` with the decay
            at the adjusted rate too.
        stacked: False flattens a convolution to `(out, rest)`. True takes the last two dimensions
            as the matrices, as in a stack of experts. A 3-D tensor could be either, so its group
            must say. `"interleaved"` is for ModelZoo's experts, of shape `(out, experts, in)`.
        heads: Split each matrix's rows into so many matrices.
        row_blocks: Split them into matrices of these heights instead, as a fused QKV weight needs.

    >>> import torch, static_optim
    >>> weight = torch.ones(1, 2, requires_grad=True)
    >>> optimizer = static_optim.Muon([weight], lr=0.1, ns_coefficients="polar_express")
    >>> weight.sum().backward(); optimizer.step()
    >>> weight.data
    tensor([[0.9261, 0.9261]])
    """

    ranges = {
        "lr": NON_NEGATIVE,
        "weight_decay": NON_NEGATIVE,
        "momentum": FRACTION,
        "eps": NON_NEGATIVE,
    }
    optional = ("row_blocks", "ns_float32")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = NEWTON_SCHULZ,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        stacked: views.Stacked = None,
        heads: int = 1,
        row_blocks: tuple[int, ...] | None = None,
        ns_float32: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, arguments(locals()), **options)

    @staticmethod
    def width_exponent(group: Group) -> float | None:
        return views.adjustment_growth(group["adjust_lr_fn"])

    @staticmethod
    def check_group(group: Group) -> None:
        check_count("ns_steps", group["ns_steps"], minimum=0)
        for triple in rounds_of(group["ns_coefficients"], max(1, int(group["ns_steps"]))):
            checked("ns_coefficients", triple, (FINITE,) * 3)
        check_count("heads", group["heads"])
        check_flag("ns_float32", group.get("ns_float32"))
        views.check_stacked(group["stacked"])
        views.check_adjustment(group["adjust_lr_fn"])
        if (blocks := group.get("row_blocks")) is not None:
            if not isinstance(blocks, Sequence) or group["heads"] != 1:
                raise ValueError(f"row_blocks must be a list, and heads then 1, got {blocks!r}")
            for height in blocks:
                check_count("each of row_blocks", height)

    @staticmethod
    def check_param(param: Tensor, group: Group) -> None:
        shape = tuple(param.shape)
        if param.ndim < 2 or param.numel() == 0:
            raise ValueError(
                f"its shape is {shape}, not a non-empty matrix. "
                "Give it to AdamW, or use Hybrid for a whole model"
            )
        views.check_stacked(group["stacked"], shape)
        rows = views.matrix_shape(shape, group["stacked"])[0]
        if rows % group["heads"] != 0:
            raise ValueError(f"its {rows} rows do not split into heads={group['heads']}")
        if (blocks := group.get("row_blocks")) is not None and sum(blocks) != rows:
            raise ValueError(f"its {rows} rows are not the sum of row_blocks={blocks}")

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return {"momentum_buffer": MOMENT}

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        return adjusted(*orthogonal_momentum(grad, state, hp), hp)


def orthogonal_momentum(grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
    buffer, update = momentum(state["momentum_buffer"], grad, hp["momentum"], hp["nesterov"])
    rows, columns = views.matrix_shape(grad.shape, hp["stacked"])
    settings = hp["ns_coefficients"], hp["ns_steps"], hp["eps"], (rows // hp["heads"], columns)
    options = hp.get("row_blocks"), hp.get("ns_float32", False)
    update = orthogonalize(views.in_order(update, hp["stacked"]), *settings, *options)
    return views.in_order(update, hp["stacked"]), {"momentum_buffer": buffer}


def adjusted(update: Tensor, new: Tensors, hp: Hyperparameters) -> Direction:
    """With the rate that suits the shape of each matrix, or of each block."""
    rows, columns = views.matrix_shape(update.shape, hp["stacked"])
    sides = [(height, columns) for height in hp.get("row_blocks") or [rows // hp["heads"]]]
    sides = [(columns, rows)] if hp.get("transposed") else sides
    rates = [hp["lr"] * views.lr_adjustment(*each, hp["adjust_lr_fn"]) for each in sides]
    rate = by_block(rates, update, hp)
    decay = rate * hp["weight_decay"] if hp["adjust_lr_fn"] == "cerebras" else decoupled_decay(hp)
    return Direction(update, rate, new, decay)


def row_dimension(like: Tensor, hp: Group) -> int:
    return like.ndim - 2 if hp["stacked"] and hp["stacked"] != views.INTERLEAVED else 0


def by_block(values: list[Tensor], like: Tensor, hp: Hyperparameters) -> Tensor:
    """For each row of `like`, the value of its block."""
    if len(values) == 1:
        return values[0]
    dim, chosen = row_dimension(like, hp), values[0].to(like.dtype)
    rows = torch.arange(like.shape[dim], dtype=torch.int32, device=like.device)
    rows = rows.reshape(-1, *[1] * (like.ndim - dim - 1))
    for first, value in zip(accumulate(hp["row_blocks"]), values[1:], strict=False):
        chosen = torch.where(rows >= first, value.to(like.dtype), chosen)
    return chosen
