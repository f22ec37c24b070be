"""The optimizers of static_optim, for `static-optim check --all`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import Optimizer

import static_optim

# SophiaG requires `bs`, and without an interval its step would never touch the Hessian.
_ARGUMENTS: dict[str, dict[str, Any]] = {"SophiaG": {"bs": 16, "hessian_interval": 2}}


def exported_optimizers() -> dict[str, Callable[..., Optimizer]]:
    """A factory for each optimizer that static_optim exports, by name."""
    exports = {name: getattr(static_optim, name) for name in sorted(static_optim.__all__)}
    return {
        name: partial(export, **_ARGUMENTS.get(name, {}))
        for name, export in exports.items()
        if isinstance(export, type) and issubclass(export, Optimizer) and name != "Optimizer"
    }
