"""What the runtime must know of the place where tensors live."""

import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from static_optim.backends.dtensor.layout import is_dtensor, is_flat_parameter
from static_optim.options import Configuration
from static_optim.program.slots import Control, Slot
from static_optim.rules.state import State


class Platform:
    """A CPU or a GPU. XLA and Cerebras each have a subclass that says how they differ."""

    def check(self, options: Configuration) -> None:
        """Raise `ValueError` for options that cannot work here."""

    def may_shard_later(self, params: Sequence[Tensor]) -> bool:
        """Whether these may yet be spread over devices, so that their state should wait."""
        is_sharded = any(is_dtensor(param) or is_flat_parameter(param) for param in params)
        return not is_sharded and (is_distributed() or "torch_xla" in sys.modules)

    def may_replace(self, param: Tensor) -> bool:
        """Whether the model is likely to put a converted copy in the parameter's place."""
        return param.is_meta or is_distributed() or "torch_xla" in sys.modules

    def has_scheduler(self, groups: Sequence[Any]) -> bool:
        """Whether a scheduler may have kept something for each of the groups."""
        return any("initial_lr" in group for group in groups)

    def narrowing_variable(self) -> str | None:
        """The environment variable, if any, under which the device has no float32."""
        return None

    def allocating(self) -> AbstractContextManager[Any]:
        """The context in which state is made and loaded."""
        return torch.inference_mode(False)  # state outlives an evaluation that asks for it

    def kept(self, tensor: Tensor, spec: State | None) -> Tensor:
        """The tensor in a form that lasts from step to step. A counter has no `spec`."""
        return tensor

    def place(self, param: Tensor | None, tensors: list[Tensor]) -> None:
        """Spread these over the devices like `param`, or else replicate them."""

    def follow_shardings(self, slots: list[Slot], known: Any) -> Any:
        """Place state anew if its parameters have been sharded since this call gave `known`."""

    def stepping(self) -> AbstractContextManager[Any]:
        """The context of a step's arithmetic."""
        return torch.set_grad_enabled(False)  # half the cost of `no_grad`

    def amended(self, control: Control) -> Control:
        """The step's control, with what the platform's own loss scaler has decided."""
        return control

    def exempt_from_rollback(self, slots: list[Slot], names: tuple[str, ...]) -> None:
        """Have this state keep its present values if the platform's loss scaler undoes the step."""

    def advice_on_foreign_checkpoint(self) -> str:
        """What to add to the refusal of another algorithm's checkpoint."""
        return ""


def is_distributed() -> bool:
    return (dist.is_available() and dist.is_initialized()) or "LOCAL_RANK" in os.environ
