"""What the callbacks of all trainers share."""

import warnings
from typing import Any

from torch import nn

from static_optim import Optimizer, Statistics
from static_optim.rules.ranges import check_count

PATIENCE = 20


def ours(wrapped: Any) -> Optimizer:
    """The optimizer inside a trainer's wrappers."""
    optimizer = wrapped
    while not isinstance(optimizer, Optimizer):
        if (optimizer := getattr(optimizer, "optimizer", None)) is None:
            raise TypeError(
                f"this needs an optimizer of static_optim, got {type(wrapped).__name__}"
            )
    return optimizer


def statistics_of(optimizer: Optimizer, model: nn.Module) -> Statistics | None:
    return optimizer.statistics(model) if optimizer.options.statistics else None


def scalars(skipped: Any, statistics: Statistics | None) -> dict[str, float]:
    return {"skipped_steps": int(skipped), **(statistics.scalars() if statistics else {})}


class Stalls:
    """Warns when the trainer has counted `patience` steps and the optimizer none.

    That also shows the steps that a loss scaler skips without telling the optimizer.
    """

    def __init__(self, patience: int) -> None:
        check_count("patience", patience)
        self._patience = patience
        self._taken: int | None = None
        self._read_at = self._moved_at = 0

    def is_due(self, step: int) -> bool:
        """Whether to call `note`, which waits for the device. An earlier step means a new run."""
        return self._taken is None or not 0 <= step - self._read_at < self._patience

    def note(self, step: int, taken: Any, statistics: Statistics | None) -> None:
        if int(taken) != self._taken or step < self._read_at:
            self._taken, self._moved_at = int(taken), step
        self._read_at = step
        if (count := step - self._moved_at) >= self._patience:
            warnings.warn(
                f"The last {count} steps were skipped. {_cause(statistics)}", stacklevel=2
            )


def _cause(statistics: Statistics | None) -> str:
    if statistics is None:
        return "Build the optimizer with statistics=True to see which gradients are at fault."
    if names := statistics.nonfinite():
        others = f" and {len(names) - 3} more" if len(names) > 3 else ""
        return f"The gradients of {', '.join(names[:3])}{others} are not finite."
    return f"The largest gradient is that of {statistics.largest()}."
