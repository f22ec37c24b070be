"""The backends that can be checked, and whether each is installed."""

import importlib
import importlib.util
import os
import shutil
from collections.abc import Callable

from .observation import Observation
from .subject import Subject

Probe = Callable[[Subject], Observation]

# For each backend: the module and name of its probe, and the packages that it needs.
BACKENDS = {
    "compile": (".dynamo", "probe", "torch"),
    "inductor": (".dynamo", "probe_inductor", "torch"),
    "xla": (".xla", "probe", "torch_xla"),
    "torchax": (".torchax", "probe", "torchax", "optax"),  # torch_xla brings the first alone
    "cerebras": (".cerebras", "probe", "cerebras.pytorch"),
}


class MissingBackendError(ImportError):
    """A backend was asked for, and what it needs is not installed.

    >>> issubclass(MissingBackendError, ImportError)
    True
    """


def installed_backends() -> list[str]:
    """The names of the backends that can be checked in this environment.

    >>> "compile" in installed_backends()
    True
    """
    return [backend for backend in BACKENDS if _what_is_missing(backend) is None]


def load_probe(backend: str) -> Probe:
    if backend not in BACKENDS:
        raise ValueError(f"Unknown backend {backend!r}. Choose from {', '.join(BACKENDS)}.")
    if missing := _what_is_missing(backend):
        raise MissingBackendError(f"The {backend} backend needs {missing}")
    module, name, *_ = BACKENDS[backend]
    return getattr(importlib.import_module(module, __package__), name)


def _what_is_missing(backend: str) -> str | None:
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    if backend == "inductor" and not any(map(shutil.which, compilers)):
        return f"a C++ compiler, and there is no {compilers[0]}. Install one, or set CXX."
    for package in (each for each in BACKENDS[backend][2:] if not _is_installed(each)):
        return (
            f"{package}, which is not installed. It pins its own torch, so in a new environment "
            f"and a checkout of static_optim, run: pip install '.[{backend}]'"
        )
    return None


def _is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except ModuleNotFoundError:  # Its parent package is missing.
        return False
