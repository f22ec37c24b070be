"""The backends that can be checked, and whether each is installed."""

import importlib
import importlib.util
from collections.abc import Callable

from .subject import Observation, Subject

Probe = Callable[[Subject], Observation]

# For each backend: the module of its probe, and the package that it needs.
BACKENDS = {
    "compile": (".dynamo", "torch"),
    "xla": (".xla", "torch_xla"),
    "cerebras": (".cerebras", "cerebras.pytorch"),
}


class MissingBackendError(ImportError):
    """A backend was asked for, and its package is not installed."""


def installed_backends() -> list[str]:
    """The names of the backends that can be checked in this environment."""
    return [name for name, (_, package) in BACKENDS.items() if _is_installed(package)]


def load_probe(backend: str) -> Probe:
    if backend not in BACKENDS:
        raise ValueError(f"Unknown backend {backend!r}. Choose from {', '.join(BACKENDS)}.")
    module, package = BACKENDS[backend]
    if not _is_installed(package):
        raise MissingBackendError(
            f"The {backend} backend needs {package}, which is not installed. It pins its own "
            f"torch, so in a new environment and a checkout of static_optim, run: "
            f"pip install '.[{backend}]'"
        )
    return importlib.import_module(module, __package__).probe


def _is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except ModuleNotFoundError:  # Its parent package is missing.
        return False
