"""All that rests on private names of Cerebras and torch. The tests exercise each of them."""

from typing import Any

import cerebras.pytorch as cstorch
from torch import Tensor


def loss_scale(optimizer: Any) -> Tensor | float | None:
    """The scale that Cerebras's GradScaler has taken out of this step's gradients, if any."""
    stash = getattr(optimizer, "_amp_stash", None)
    if stash is None or not stash.state.is_unscaled():
        return None
    return optimizer.backend.grad_scaler_registry[-1].get_scale()


def zero_grad_with_hooks(optimizer: Any, set_to_none: bool) -> None:
    # Theirs ends in torch's, which expects this name from a method that our base class replaces.
    optimizer._zero_grad_profile_name = "Optimizer.zero_grad"
    cstorch.optim.Optimizer.zero_grad(optimizer, set_to_none)
