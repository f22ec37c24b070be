"""Derive a Cerebras optimizer from one of ours."""

import functools
import inspect
from typing import Any, TypeVar

import cerebras.pytorch as cstorch
import torch

from static_optim import Optimizer
from static_optim_backends.cerebras.adapter import Adapter
from static_optim_backends.cerebras.signatures import DTYPES, yaml_signature

Algorithm = TypeVar("Algorithm", bound=type[Optimizer])


@functools.cache
def for_cerebras(algorithm: Algorithm) -> Algorithm:
    """The subclass of `algorithm` that Cerebras accepts, named `Static` plus its name.

    It has the same arguments, arithmetic and checkpoints. ModelZoo finds it once it exists.
    With `place_products=False`, its matrix products are not sent to the wafer.
    """
    if not (isinstance(algorithm, type) and issubclass(algorithm, Optimizer)):
        raise TypeError(f"expected a subclass of static_optim.Optimizer, got {algorithm!r}")
    if issubclass(algorithm, Adapter):
        return algorithm

    def initialize(self: Any, *args: Any, place_products: bool = True, **kwargs: Any) -> None:
        # ModelZoo passes `params` by name, whatever the algorithm calls it, and dtypes as text.
        if "params" in kwargs and not args:
            args = (kwargs.pop("params"),)
        self.place_products = place_products
        with torch.device("cpu"):  # the caller may be inside `with backend.device`
            algorithm.__init__(self, *args, **_with_dtypes(kwargs))

    initialize.__signature__ = yaml_signature(algorithm)  # type: ignore[attr-defined]
    namespace = {
        "__init__": initialize,
        "__signature__": inspect.signature(algorithm),
        "__doc__": algorithm.__doc__,
        "__module__": __package__,
    }
    bases = (algorithm, Adapter, cstorch.optim.Optimizer)
    return type(cstorch.optim.Optimizer)(f"Static{algorithm.__name__}", bases, namespace)


def _with_dtypes(arguments: dict[Any, Any]) -> dict[Any, Any]:
    """A copy with each `state_dtype` that is text as a dtype, under Hybrid's roles too."""
    nested = {k: _with_dtypes(v) if type(v) is dict else v for k, v in arguments.items()}
    if isinstance(dtype := nested.get("state_dtype"), str):
        nested["state_dtype"] = DTYPES.get(dtype, dtype)
    return nested
