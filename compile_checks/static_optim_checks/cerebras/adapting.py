"""Build the subject's optimizer as one that Cerebras's backend accepts."""

import inspect
from typing import Any
from unittest import mock

import cerebras.pytorch as cstorch
import torch
from torch import Tensor, nn

import static_optim
from static_optim_backends.cerebras import for_cerebras

from ..subject import Subject


def new_optimizer(subject: Subject, model: nn.Module) -> Any:
    """One of static_optim's becomes its Static* class, and any other is wrapped if it must be."""

    def as_static(cls: type[static_optim.Optimizer], *args: Any, **kwargs: Any) -> Any:
        return object.__new__(for_cerebras(cls))  # type: ignore[arg-type]

    # Through __new__, since the factory may be a function that names the class itself.
    with (
        mock.patch.object(static_optim.Optimizer, "__new__", as_static),
        cstorch.backend().device,
        torch.device("cpu"),
    ):
        optimizer = subject.new_optimizer(model)
    if isinstance(optimizer, cstorch.optim.Optimizer):
        return optimizer
    return _wrap(optimizer)


def step(optimizer: Any, loss: Tensor) -> None:
    """Step after the backward pass. Cerebras has no second one to give to a closure."""
    closure = inspect.signature(unwrapped(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        optimizer.step(lambda: loss)
    else:
        optimizer.step()


def unwrapped(optimizer: Any) -> torch.optim.Optimizer:
    return getattr(optimizer, "_foreign", optimizer)


def _wrap(foreign: torch.optim.Optimizer) -> Any:
    # Defined late, because ModelZoo offers every subclass that exists as an optimizer.
    class Foreign(cstorch.optim.Optimizer):
        def preinitialize(self) -> None:
            self._foreign = foreign
            self.param_groups, self.state = foreign.param_groups, foreign.state

        def step(self, *closure: Any) -> Any:
            return foreign.step(*closure)

        def state_dict(self) -> dict[str, Any]:
            return foreign.state_dict()

    return Foreign([dict(group) for group in foreign.param_groups], {})
