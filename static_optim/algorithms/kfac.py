"""K-FAC (Martens and Grosse, arXiv 1503.05671)."""

import torch
from torch import Tensor, nn

from static_optim.algorithms.kronecker import Kronecker, kl_clipped, layer_of, natural_gradient
from static_optim.authoring import *


class KFAC(Kronecker):
    """SGD with momentum on the natural gradient of each Linear and Conv2d layer.

    With A and G the moving averages of the second moments of a layer's inputs and of its output
    gradients, and W its gradient with the bias as a last column:

        V  = (G kron A + damping)^-1 W
        nu = min(1, sqrt(kl_clip / sum over layers of lr^2 <V, W>))

    SGD then runs on nu V, and on the plain gradient for all other parameters.

    Args:
        model: The model, or else parameters or groups, to be followed by `attach(model)`.
        kl_clip: None turns the clip off.
        TCov: The factors take in a batch on steps 1, TCov + 1, and so on.
        TInv: The same for the eigenvectors, with `solver="eigh"`.
        batch_averaged: The loss is a mean over samples, not a sum.
        solver: `"tracking"` refines the eigenvectors by `sweeps` rounds of matrix products
            whenever the factors change. `"eigh"` recomputes them.
        max_factor_size: Of a larger factor only the diagonal is kept.
        grad_scaler: The GradScaler, if it steps a wrapper that hides this optimizer.

    >>> import torch, static_optim
    >>> optimizer = static_optim.KFAC(model := torch.nn.Linear(4, 2))
    >>> model(torch.randn(8, 4)).square().mean().backward(); optimizer.step()
    >>> optimizer.layers()[0].reason
    'input factor of size 5; output factor of size 2'
    """

    ranges = Kronecker.ranges | {"momentum": NON_NEGATIVE}
    preconditions = True

    def __init__(
        self,
        model: nn.Module | ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.9,
        stat_decay: float = 0.95,
        damping: float = 1e-3,
        kl_clip: float | None = 1e-3,
        weight_decay: float = 0.0,
        TCov: int = 10,
        TInv: int = 100,
        batch_averaged: bool = True,
        solver: str = "tracking",
        *,
        sweeps: int = 3,
        max_factor_size: int = 8192,
        grad_scaler: torch.amp.GradScaler | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(model, arguments(locals()), **options)

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return {"momentum_buffer": MOMENT}

    @staticmethod
    def preconditioned(grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        if layer_of(hp) is None:
            return grad, {}
        return kl_clipped(natural_gradient(grad, state, hp), grad, hp), {}

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        update = KFAC.preconditioned(grad, state, hp)[0] + l2_penalty(param, hp)
        buffer = hp["momentum"] * state["momentum_buffer"] + update
        return Direction(buffer, hp["lr"], {"momentum_buffer": buffer})
