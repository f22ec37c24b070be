"""What K-FAC and Hadron share: a layer's two factors, their upkeep and their inverse.

A factor is stored as (groups, n, n), or as (groups, 1, n) if only its diagonal is kept.
"""

import torch
from torch import Tensor

from static_optim.authoring import *
from static_optim.curvature.attachment import LayerOptimizer
from static_optim.curvature.layers import SIDES, LayerView
from static_optim.rules.eigenbasis import flush
from static_optim.rules.primitives import across_layer

SOLVERS = ("tracking", "eigh")


class Kronecker(LayerOptimizer):
    """The base of the algorithms that precondition each layer by two factors."""

    ranges = {
        "lr": NON_NEGATIVE,
        "stat_decay": FRACTION,
        "damping": POSITIVE,
        "kl_clip": Range(0, exclude_low=True, optional=True),
        "weight_decay": NON_NEGATIVE,
    }

    @staticmethod
    def check_group(group: Group) -> None:
        for name in ("TCov", "TInv", "sweeps", "max_factor_size"):
            check_count(name, group[name])
        if group["solver"] not in SOLVERS:
            raise ValueError(f"solver must be one of {SOLVERS}, got {group['solver']!r}")

    @staticmethod
    def declare_layer(layer: LayerView, group: Group) -> dict[str, State]:
        declared: dict[str, State] = {}
        sizes = () if layer.is_bias else (layer.inputs + layer.with_bias, layer.outputs)
        for side, size in zip(SIDES, sizes, strict=False):
            diagonal = State(1.0, (layer.groups, 1, size))
            declared |= {f"{side}_factor": diagonal, f"{side}_eigenvalues": diagonal}
            if 1 < size <= group["max_factor_size"]:
                identity = torch.eye(size, dtype=torch.bool, device="cpu")
                whole = State(identity, (layer.groups, size, size), holds="precise")
                declared |= {f"{side}_factor": whole, f"{side}_eigenvectors": whole}
        return declared

    @staticmethod
    def _statistics_period(settings: Group) -> int:
        return settings["TCov"]

    @staticmethod
    def take_statistics(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        """A rule that runs before each step, for layers that have no gradient too."""
        if "input_factor" not in state:
            return param, {}
        step, names = hp["global_step"], [f"{side}_factor" for side in SIDES]
        blended = every(hp["TCov"], step, lambda: _blended(state, hp), [state[n] for n in names])
        new = dict(zip(names, blended, strict=True))

        names = [name for name in state if "_eigen" in name]
        period = hp["TInv"] if hp["solver"] == "eigh" else hp["TCov"]
        solved = every(period, step, lambda: _solved(state | new, hp), [state[n] for n in names])
        return param, new | dict(zip(names, solved, strict=True))


def _blended(state: Tensors, hp: Hyperparameters) -> list[Tensor]:
    """The moving averages A and G after a batch, or as they are if it had no finite statistics."""
    samples = state["samples"].sum().clamp(min=1)
    # A mean loss has divided each output gradient by the number of samples on its own rank.
    weight = samples / hp["replicas"] ** 2 if hp["batch_averaged"] else 1 / samples
    fresh = {
        "input_factor": state["input_sum"] / samples,
        "output_factor": state["output_sum"] * weight,
    }
    checksum = fresh["input_factor"].sum() + fresh["output_factor"].sum()
    usable = (state["samples"].sum() > 0) & checksum.isfinite()
    return [
        torch.where(usable, moving_average(state[name], sample, hp["stat_decay"]), state[name])
        for name, sample in fresh.items()
    ]


def _solved(state: Tensors, hp: Hyperparameters) -> list[Tensor]:
    solved: list[Tensor] = []
    for side in SIDES:
        factor, basis = state[f"{side}_factor"], state.get(f"{side}_eigenvectors")
        if basis is None:
            solved.append(flush(factor))
        elif hp["solver"] == "eigh":
            solved += exact_eigenbasis(factor)
        else:
            solved += track_eigenbasis(factor, basis, hp["sweeps"])
    return solved


def layer_of(hp: Hyperparameters) -> LayerView | None:
    if "layer" not in hp:
        raise TypeError(
            "this rule needs the statistics of layers: subclass KFAC or Hadron, or wrap() one"
        )
    return hp["layer"]


def natural_gradient(grad: Tensor, state: Tensors, hp: Hyperparameters) -> Tensor:
    """This parameter's part of V. The bias is a last column of the weight, whose rule does both."""
    layer = hp["layer"]
    if layer.is_bias:
        across_layer(grad)
        return across_layer(grad)
    matrix = layer.to_matrix(grad)
    if not layer.with_bias:
        return layer.from_matrix(precondition(matrix, state, hp["damping"]), grad)
    column = across_layer(grad.new_zeros(layer.groups * layer.outputs))
    matrix = torch.cat([matrix, column.reshape(layer.groups, layer.outputs, 1)], dim=2)
    natural = precondition(matrix, state, hp["damping"])
    across_layer(natural[:, :, -1].reshape(-1))
    return layer.from_matrix(natural[:, :, :-1], grad)


def precondition(matrix: Tensor, state: Tensors, damping: Tensor | float) -> Tensor:
    """The inverse of (G kron A + damping) applied to a (groups, outputs, inputs) gradient."""
    left, right = state.get("output_eigenvectors"), state.get("input_eigenvectors")
    curvature = state["output_eigenvalues"].mT * state["input_eigenvalues"] + damping
    return rotate(rotate(matrix, left, right) / curvature, left, right, back=True)


def kl_clipped(update: Tensor, grad: Tensor, hp: Hyperparameters) -> Tensor:
    divergence = total(hp["lr"] ** 2 * (update * grad).sum())
    if hp["kl_clip"] is None:
        return update
    return update * (hp["kl_clip"] / divergence.clamp(min=1e-8)).sqrt().clamp(max=1)
