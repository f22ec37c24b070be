"""Adafactor (Shazeer and Stern, arXiv 1804.04235)."""

from typing import Any, Literal

import torch
from torch import Tensor

from static_optim.authoring import (
    NON_NEGATIVE,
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


def second_moments(grad: Tensor, state: Tensors, hp: Hyperparameters) -> Tensors:
    if "variance" in state:
        samples = {"variance": grad * grad}
    else:
        samples = {"row_var": _mean_square(grad, -1), "col_var": _mean_square(grad, -2)}
    if hp["variant"] == "cerebras":
        samples = {name: sample + _tiny(hp, grad.dtype) for name, sample in samples.items()}
    weight = hp["t"] ** hp["beta2_decay"]
    return {name: (1 - weight) * state[name] + weight * samples[name] for name in samples}


def factored_roots(state: Tensors, hp: Hyperparameters) -> tuple[Tensor, Tensor]:
    """A column and a row whose product is `sqrt(v)`. That of their squares would underflow."""
    rows = state["row_var"]
    mean = rows.mean(-2, True).clamp(min=floor(hp, rows.dtype))
    return (rows / mean).sqrt(), state["col_var"].sqrt()


def floor(hp: Hyperparameters, dtype: torch.dtype) -> Tensor | float:
    """The least that a divisor may be."""
    return 0.0 if hp["variant"] == "cerebras" else _tiny(hp, dtype)


def descend(param: Tensor, update: Tensor, hp: Hyperparameters) -> Tensor:
    lr, cerebras = hp["lr"], hp["variant"] == "cerebras"
    step_size = lr if cerebras else torch.minimum(lr, hp["t"].rsqrt())
    if hp["scale_parameter"]:
        step_size = step_size * _rms(param).clamp(min=hp["eps"][1])
    param = param * (1 - (step_size if cerebras else lr) * hp["weight_decay"])
    return param - step_size / (_rms(update) / hp["d"]).clamp(min=1) * update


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
        defaults = dict(
            lr=lr,
            beta2_decay=beta2_decay,
            eps=eps,
            d=d,
            weight_decay=weight_decay,
            scale_parameter=scale_parameter,
            variant=variant,
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def check_group(group: Group) -> None:
        if group["variant"] not in ("torch", "cerebras"):
            raise ValueError(f"variant must be 'torch' or 'cerebras', got {group['variant']!r}")

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        if param.ndim < 2:
            return {"variance": State()}
        *stack, rows, columns = param.shape
        return {
            "row_var": State(shape=(*stack, rows, 1)),
            "col_var": State(shape=(*stack, 1, columns)),
        }

    @staticmethod
    @hand_tuned("adafactor")
    def rule(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        new = second_moments(grad, state, hp)
        if "variance" in new:
            root = new["variance"].sqrt()
        else:
            rows, columns = factored_roots(new, hp)
            root = rows * columns
        return descend(param, grad / root.clamp(min=floor(hp, param.dtype)), hp), new

    @classmethod
    def adopt(cls, group: dict[str, Any], states: list[dict[str, Any]]) -> None:
        if "decay_rate" not in group:
            group.update(scale_parameter=True, variant="torch")
            return
        if group.pop("beta1", None) is not None or group.pop("relative_step", False):
            raise ValueError("it uses beta1 or relative_step, which Adafactor here does not have")
        group.update(variant="cerebras", beta2_decay=group.pop("decay_rate"))
        group.update(d=group.pop("clip_threshold", 1.0))
        for state in states:
            if "exp_avg_sq" in state:
                state["variance"] = state.pop("exp_avg_sq")
            elif {"exp_avg_sq_row", "exp_avg_sq_col"} <= state.keys():
                # A view of a deferred tensor is unreliable, so copy first.
                state["row_var"] = state.pop("exp_avg_sq_row").clone().unsqueeze(-1)
                state["col_var"] = state.pop("exp_avg_sq_col").clone().unsqueeze(-2)


def _tiny(hp: Hyperparameters, dtype: torch.dtype) -> Tensor | float:
    return torch.finfo(dtype).eps if hp["eps"][0] is None else hp["eps"][0]


def _mean_square(grad: Tensor, dim: int) -> Tensor:
    norm = torch.linalg.vector_norm(grad, dim=dim, keepdim=True)  # with no copy of the matrix
    return norm * norm / grad.shape[dim]


def _rms(tensor: Tensor) -> Tensor:
    return (tensor * tensor).mean().sqrt()
