"""Our optimizers where torchax takes optax's."""

from static_optim_backends.torchax.adapter import Transformation, as_optax

__all__ = ["Transformation", "as_optax"]
