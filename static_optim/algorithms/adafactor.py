"""Adafactor (Shazeer and Stern, arXiv 1804.04235)."""

from typing import Literal

import torch
from torch import Tensor

from static_optim.authoring import *


class Adafactor(Optimizer):
    """`torch.optim.Adafactor`: a matrix's second moment is kept as its row and column means.

        v = v + t^beta2_decay (g^2 - v)        # for a matrix, v = rows columns / mean(rows)
        u = g / max(sqrt(v), eps[0])           u = u / max(1, rms(u) / d)
        a = min(lr, 1 / sqrt(t)) max(eps[1], rms(p))
        p = p (1 - lr weight_decay) - a u

    Args:
        scale_parameter: False leaves out the factor `max(eps[1], rms(p))`.
        variant: `"cerebras"` adds `eps[0]` to `g^2` in place of the lower bound, does not cap
            `lr` at `1 / sqrt(t)`, and decays by `a weight_decay`. Give it `eps=(1e-30, 1e-3)`.

    >>> import torch, static_optim
    >>> weight = torch.ones(4, 8, requires_grad=True)
    >>> optimizer = static_optim.Adafactor([weight])
    >>> weight.sum().backward(); optimizer.step()
    >>> optimizer.state[weight]["row_var"].shape
    torch.Size([4, 1])
    """

    ranges = {
        "lr": NON_NEGATIVE,
        "beta2_decay": Range(high=0),
        "eps": (Range(0, optional=True), NON_NEGATIVE),
        "d": Range(1),
        "weight_decay": NON_NEGATIVE,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        scale_parameter: bool = True,
        variant: Literal["torch", "cerebras"] = "torch",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, arguments(locals()), **options)

    @staticmethod
    def width_exponent(group: Group) -> float | None:
        return 0.5 if group["scale_parameter"] else 1.0

    @staticmethod
    def check_group(group: Group) -> None:
        if group["variant"] not in ("torch", "cerebras"):
            raise ValueError(f"variant must be 'torch' or 'cerebras', got {group['variant']!r}")

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        if param.ndim < 2:
            return {"variance": SECOND_MOMENT}
        *stack, rows, columns = param.shape
        return {
            "row_var": State(shape=(*stack, rows, 1)),
            "col_var": State(shape=(*stack, 1, columns)),
        }

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        cerebras, lr, (tiny, least_size) = hp["variant"] == "cerebras", hp["lr"], hp["eps"]
        tiny = torch.finfo(grad.dtype).eps if tiny is None else tiny
        square, floor = (grad * grad + tiny, 0.0) if cerebras else (grad * grad, tiny)
        beta2 = 1 - hp["t"] ** hp["beta2_decay"]
        if "variance" in state:
            new = {"variance": moving_average(state["variance"], square, beta2)}
            root = new["variance"].sqrt()
        else:
            rows = moving_average(state["row_var"], square.mean(-1, True), beta2)
            columns = moving_average(state["col_var"], square.mean(-2, True), beta2)
            new = {"row_var": rows, "col_var": columns}
            # A product of roots, since that of the squares would underflow
            root = (rows / rows.mean(-2, True).clamp(min=floor)).sqrt() * columns.sqrt()
        update = grad / root.clamp(min=floor)

        step_size = lr if cerebras else torch.minimum(lr, hp["t"].rsqrt())
        if hp["scale_parameter"]:
            step_size = step_size * _rms(param).clamp(min=least_size)
        decay = (step_size if cerebras else lr) * hp["weight_decay"]
        return Direction(update, step_size / (_rms(update) / hp["d"]).clamp(min=1), new, decay)


def _rms(tensor: Tensor) -> Tensor:
    return (tensor * tensor).mean().sqrt()
