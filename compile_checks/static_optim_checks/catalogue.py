"""The optimizers of static_optim, for `static-optim check --all`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import Optimizer

from static_optim.algorithms import exported

# SophiaG requires `bs`, and without an interval its step would never touch the Hessian.
# Prodigy's first steps would be too small to tell from none.
_ARGUMENTS: dict[str, dict[str, Any]] = {
    "Prodigy": {"d0": 0.1},
    "SophiaG": {"bs": 16, "hessian_interval": 2},
}


def exported_optimizers() -> dict[str, Callable[..., Optimizer]]:
    """A factory for each optimizer that static_optim exports, by name.

    >>> exported_optimizers()["Lamb"].func.__name__
    'Lamb'
    """
    return {
        name: partial(algorithm, **_ARGUMENTS.get(name, {}))
        for name, algorithm in sorted(exported().items())
    }
