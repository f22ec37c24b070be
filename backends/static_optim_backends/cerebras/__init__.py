"""Every optimizer of static_optim as a `cerebras.pytorch.optim.Optimizer`: `StaticLamb` and so on.

The prefix matters. ModelZoo finds optimizers by class name, so a `Lamb` would replace its own.
"""

from typing import TYPE_CHECKING, Any

from static_optim.algorithms import exported
from static_optim_backends.cerebras.averages import averaged_weights
from static_optim_backends.cerebras.deriving import for_cerebras

_CLASSES = {derived.__name__: derived for derived in map(for_cerebras, exported().values())}  # type: ignore[arg-type]
globals().update(_CLASSES)

__all__ = ["averaged_weights", "for_cerebras", *_CLASSES]

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
