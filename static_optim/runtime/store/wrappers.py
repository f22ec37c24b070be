"""Noticing the wrappers that give an optimizer a part of the model, and leave no mark on it."""

import sys
from types import FrameType

XLA_ZERO = "torch_xla's ZeroRedundancyOptimizer"  # which hands over a slice of each tensor
TORCH_ZERO = "torch's ZeroRedundancyOptimizer"  # which hands over some of the tensors

# For each: its module, and the attribute that counts its ranks
_KNOWN = {
    XLA_ZERO: ("torch_xla.distributed.zero_redundancy_optimizer", "local_world_size"),
    TORCH_ZERO: ("torch.distributed.optim.zero_redundancy_optimizer", "world_size"),
}


def building_wrapper() -> str | None:
    """The one, if any, that is building an optimizer for several ranks. Only the stack shows it."""
    known = {module: name for name, (module, _) in _KNOWN.items() if module in sys.modules}
    frame: FrameType | None = sys._getframe(1) if known else None
    while frame is not None:
        if name := known.get(frame.f_globals.get("__name__", "")):
            return name if getattr(frame.f_locals.get("self"), _KNOWN[name][1], 2) > 1 else None
        frame = frame.f_back
    return None
