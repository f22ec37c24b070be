"""Hadron: K-FAC, then Muon. The method is that of the dmf-archive/ARS project."""

import torch
from torch import Tensor, nn

from static_optim.algorithms.muon import momentum_direction
from static_optim.authoring import (
    FRACTION,
    NON_NEGATIVE,
    Group,
    Hyperparameters,
    Options,
    ParamsT,
    State,
    Tensors,
    Unpack,
    Update,
)
from static_optim.curvature.factors import batches, join
from static_optim.curvature.layers import Layer
from static_optim.curvature.optimizer import CurvatureOptimizer
from static_optim.engine.slots import Control
from static_optim.engine.update import commit, narrow
from static_optim.linalg.matrices import lr_adjustment
from static_optim.linalg.newton_schulz import orthogonalize

BUFFER = "muon_momentum_buffer"


class Hadron(CurvatureOptimizer):
    """Muon on K-FAC's natural gradient V. See `KFAC` for V and for the shared arguments.

        M = muon_momentum M + (1 - muon_momentum) V,   U = its Nesterov direction
        O = NewtonSchulz(U) sqrt(max(1, rows / columns)) for a weight, and U for a bias
        M = M (1 - tanh(srm_gamma rho)),   rho = how far orthogonalising turned U
        nu = min(1, sqrt(kl_clip / sum of lr^2 <O, gradient>))
        p = p (1 - lr weight_decay) - lr nu O

    Parameters outside Linear and Conv2d layers take their plain gradient in place of nu O.
    """

    ranges = CurvatureOptimizer.ranges | {"muon_momentum": FRACTION, "srm_gamma": NON_NEGATIVE}

    def __init__(
        self,
        model: nn.Module | ParamsT,
        lr: float | Tensor = 1e-3,
        *,
        stat_decay: float = 0.95,
        damping: float = 1e-3,
        kl_clip: float | None = 1e-3,
        weight_decay: float = 0.0,
        TCov: int = 10,
        TInv: int = 100,
        batch_averaged: bool = True,
        muon_momentum: float = 0.95,
        srm_gamma: float = 0.0,
        solver: str = "tracking",
        sweeps: int = 3,
        max_factor_size: int = 8192,
        grad_scaler: torch.amp.GradScaler | None = None,
        **options: Unpack[Options],
    ) -> None:
        defaults = {
            "lr": lr,
            "muon_momentum": muon_momentum,
            "srm_gamma": srm_gamma,
            "stat_decay": stat_decay,
            "damping": damping,
            "kl_clip": kl_clip,
            "weight_decay": weight_decay,
            "TCov": TCov,
            "TInv": TInv,
            "batch_averaged": batch_averaged,
            "solver": solver,
            "sweeps": sweeps,
            "max_factor_size": max_factor_size,
        }
        super().__init__(model, defaults, grad_scaler, **options)

    @property
    def diagnostics(self) -> dict[str, dict[str, Tensor]]:
        """By layer name, `"rho"`: the last spectral residual, which each step overwrites."""
        slots = self._plan.slots
        return {block.name: {"rho": slots[block.weight].state["rho"]} for block in self._blocks}

    def _declare_weight(self, layer: Layer, group: Group) -> dict[str, State]:
        return super()._declare_weight(layer, group) | {BUFFER: State(), "rho": State(shape=())}

    def _declare_bias(self) -> dict[str, State]:
        return {BUFFER: State()}

    def _refine(
        self, directions: dict[int, Tensor], settings: list[Hyperparameters], skip: Tensor | None
    ) -> dict[int, Tensor]:
        slots = self._plan.slots
        changed, refined = {}, {}
        for index, natural in directions.items():
            before, momentum = slots[index].state[BUFFER], settings[index]["muon_momentum"]
            buffer, refined[index] = momentum_direction(before.to(natural), natural, momentum, True)
            changed[index] = {BUFFER: buffer}

        geometries = {b.weight: b.geometry for b in self._blocks if b.weight in directions}
        matrices = {
            index: geometry.to_matrix(refined[index]).reshape(1, -1, geometry.inputs)
            for index, geometry in geometries.items()
        }
        for batch in batches(matrices):
            nesterov = join([matrices[index] for index in batch])
            orthogonal = orthogonalize(nesterov)
            residuals = spectral_residual(nesterov, orthogonal)
            update = orthogonal * lr_adjustment(nesterov.shape[1], nesterov.shape[2])
            for n, index in enumerate(batch):
                kept = 1 - torch.tanh(settings[index]["srm_gamma"] * residuals[n])
                changed[index] = {BUFFER: changed[index][BUFFER] * kept, "rho": residuals[n]}
                refined[index] = geometries[index].from_matrix(update[n : n + 1])

        for index, values in changed.items():
            state = slots[index].state
            commit(slots[index], narrow(values, state, state["step"]), Control(None, skip))
        return refined

    @staticmethod
    def rule(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        return param * (1 - hp["lr"] * hp["weight_decay"]) - hp["lr"] * grad, {}


def spectral_residual(directions: Tensor, orthogonal: Tensor) -> Tensor:
    """For each matrix, its distance from its orthogonalised form once both have the same norm."""
    length = torch.linalg.vector_norm(directions, dim=(1, 2), keepdim=True) + 1e-6
    target = torch.linalg.vector_norm(orthogonal, dim=(1, 2), keepdim=True) + 1e-6
    return torch.linalg.vector_norm(directions / length - orthogonal / target, dim=(1, 2))
