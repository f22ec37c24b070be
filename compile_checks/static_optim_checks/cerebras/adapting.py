"""Build the subject's model and optimizer as ones that Cerebras's backend accepts."""

from typing import Any
from unittest import mock

import cerebras.pytorch as cstorch
import torch
from torch import Tensor, nn

import static_optim
from static_optim_backends.cerebras import for_cerebras

from ..holdings import named_values
from ..subject import Device, Training, needs_closure


class _Holder(nn.Module):
    """Calling this tells Cerebras which model a step trains. The step then gets the model itself,
    whose attributes `cstorch.compile` would hide."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self) -> None:
        pass


class CerebrasTraining(Training):
    """Training on whichever of Cerebras's backends this process has."""

    def build(self, device: Device) -> tuple[nn.Module, Any]:
        """One of static_optim's becomes its Static* class, and any other is wrapped if need be."""

        def as_static(cls: type[static_optim.Optimizer], *args: Any, **kwargs: Any) -> Any:
            return object.__new__(for_cerebras(cls))  # type: ignore[arg-type]

        model = self.subject.new_model()
        self.announce_model = cstorch.compile(_Holder(model), cstorch.backend())
        # Through __new__, since the factory may be a function that names the class itself.
        with (
            mock.patch.object(static_optim.Optimizer, "__new__", as_static),
            cstorch.backend().device,
            torch.device("cpu"),
        ):
            self._given = self.subject.new_optimizer(model)
        is_cerebras = isinstance(self._given, cstorch.optim.Optimizer)
        return model, self._given if is_cerebras else _wrap(self._given)

    def values(self) -> dict[str, Any]:
        return named_values(self.model, self._given)

    def _plain_step(self, batch: Any) -> Tensor:
        loss = self.loss(self.model, batch)
        loss.backward()
        # Cerebras has no second backward pass to give to a closure.
        self.step(*[lambda: loss] if needs_closure(self._given) else [])
        self.optimizer.zero_grad()
        return loss


def _wrap(foreign: torch.optim.Optimizer) -> Any:
    # Defined late, because ModelZoo offers every subclass that exists as an optimizer.
    class Foreign(cstorch.optim.Optimizer):
        def preinitialize(self) -> None:
            self.param_groups, self.state = foreign.param_groups, foreign.state

        def step(self, *closure: Any) -> Any:
            return foreign.step(*closure)

        def state_dict(self) -> dict[str, Any]:
            return foreign.state_dict()

    return Foreign([dict(group) for group in foreign.param_groups], {})
