"""Every optimizer of static_optim as a `cerebras.pytorch.optim.Optimizer`: `StaticLamb` and so on.

The prefix matters. ModelZoo finds optimizers by class name, so a `Lamb` would replace its own.
"""

from typing import TYPE_CHECKING, Any

import static_optim
from static_optim_backends.cerebras.deriving import for_cerebras

_EXPORTS = [getattr(static_optim, name) for name in static_optim.__all__ if name != "Optimizer"]
_CLASSES = {
    derived.__name__: derived
    for export in _EXPORTS
    if isinstance(export, type) and issubclass(export, static_optim.Optimizer)
    for derived in [for_cerebras(export)]
}
globals().update(_CLASSES)

__all__ = ["for_cerebras", *_CLASSES]

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
