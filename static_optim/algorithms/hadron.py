"""Hadron: K-FAC, then Muon. The method is that of the dmf-archive/ARS project."""

import torch
from torch import Tensor, nn

from static_optim.algorithms.kronecker import Kronecker, kl_clipped, layer_of, natural_gradient
from static_optim.algorithms.matrix_views import (
    LR_ADJUSTMENTS,
    adjustment_growth,
    check_adjustment,
    lr_adjustment,
)
from static_optim.authoring import *
from static_optim.curvature.layers import LayerView
from static_optim.rules.matrices import USUAL_ROUNDS, precise_newton_schulz, unit_newton_schulz
from static_optim.rules.ranges import check_flag

BUFFER = "muon_momentum_buffer"


class Hadron(Kronecker):
    """Muon on K-FAC's natural gradient V. See `KFAC` for V and for the shared arguments.

        M = muon_momentum M + (1 - muon_momentum) V,   U = its Nesterov direction
        O = NewtonSchulz(U) sqrt(max(1, rows / columns)) for a weight, and U for a bias
        M = M (1 - tanh(srm_gamma rho)),   rho = how far orthogonalising turned U
        nu = min(1, sqrt(kl_clip / sum of lr^2 <O, gradient>))
        p = p (1 - lr weight_decay) - lr nu O

    Parameters outside Linear and Conv2d layers take their plain gradient in place of nu O. For a
    language model, use `Hybrid(model, matrices="hadron")`.
    `adjust_lr_fn` and `ns_float32` are Muon's.

    >>> import torch, static_optim
    >>> optimizer = static_optim.Hadron(model := torch.nn.Linear(4, 2))
    >>> model(torch.randn(8, 4)).square().mean().backward(); optimizer.step()
    >>> optimizer.layers()[0].reason
    'input factor of size 5; output factor of size 2'
    """

    ranges = Kronecker.ranges | {"muon_momentum": FRACTION, "srm_gamma": NON_NEGATIVE}
    preconditions = True
    optional = ("adjust_lr_fn", "ns_float32")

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
        adjust_lr_fn: str | None = None,
        ns_float32: bool | None = None,
        solver: str = "tracking",
        sweeps: int = 3,
        max_factor_size: int = 8192,
        grad_scaler: torch.amp.GradScaler | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(model, arguments(locals()), **options)

    @property
    def diagnostics(self) -> dict[str, dict[str, Tensor]]:
        """By layer name, `"rho"`: the last spectral residual, which each step overwrites."""
        layers, state = self._curvature.statistics.recorders, self._engine.store.state
        return {layer.name: {"rho": state[layer.weight]["rho"]} for layer in layers}

    @staticmethod
    def width_exponent(group: Group) -> float | None:
        is_clipped = group["kl_clip"] is not None  # the clip, and not the rate, then sizes a step
        return None if is_clipped else adjustment_growth(group.get("adjust_lr_fn"))

    @staticmethod
    def check_group(group: Group) -> None:
        Kronecker.check_group(group)
        check_adjustment(group.get("adjust_lr_fn"), LR_ADJUSTMENTS[:-1])
        check_flag("ns_float32", group.get("ns_float32"))

    @staticmethod
    def declare_layer(layer: LayerView, group: Group) -> dict[str, State]:
        residual = {} if layer.is_bias else {"rho": State(shape=())}
        return Kronecker.declare_layer(layer, group) | {BUFFER: MOMENT} | residual

    @staticmethod
    def preconditioned(grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        if (layer := layer_of(hp)) is None:
            return grad, {}
        natural = natural_gradient(grad, state, hp)
        # The buffer averages the gradient as it was given, before `maximize` negated it.
        signed = torch.neg if hp["maximize"] else torch.clone
        buffer, update = momentum(signed(state[BUFFER]), natural, hp["muon_momentum"])
        if layer.is_bias:
            return kl_clipped(update, grad, hp), {BUFFER: signed(buffer)}

        matrix = grad.shape[0], grad.numel() // grad.shape[0]
        iterate = precise_newton_schulz if hp.get("ns_float32") else unit_newton_schulz
        size = update.norm()
        orthogonal = iterate(update / size.clamp(min=1e-7), USUAL_ROUNDS, 1.0, matrix)
        rho = (update / (size + 1e-6) - orthogonal / (orthogonal.norm() + 1e-6)).norm()
        buffer = buffer * (1 - torch.tanh(hp["srm_gamma"] * rho))
        gain = lr_adjustment(layer.groups * layer.outputs, layer.inputs, hp.get("adjust_lr_fn"))
        update = orthogonal * grad.new_full((), gain)
        return kl_clipped(update, grad, hp), {BUFFER: signed(buffer), "rho": rho}

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        update, new = Hadron.preconditioned(grad, state, hp)
        return Direction(update, hp["lr"], new, decoupled_decay(hp))
