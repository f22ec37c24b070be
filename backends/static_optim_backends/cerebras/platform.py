"""How Cerebras's backends differ for the runtime."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import cerebras.pytorch as cstorch
import torch
from torch import Tensor

from static_optim.backends.platform import Platform
from static_optim.options import Configuration
from static_optim.program.slots import Control, Slot
from static_optim.rules.state import State
from static_optim_backends.cerebras import private
from static_optim_backends.cerebras.placement import products_on_the_wafer


class Cerebras(Platform):
    """The platform of one optimizer, on which Cerebras's loss scaler leaves its notes."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.ref(optimizer)

    def check(self, options: Configuration) -> None:
        if options.specialize and cstorch.use_cs():
            raise ValueError("specialize=True needs two graphs, and Cerebras repeats a single one")
        if options.state_dtype == torch.int8 and cstorch.use_cs():
            raise ValueError(
                "state_dtype=torch.int8 needs bit shifts and the bits of a float, and Cerebras "
                "lowers neither: use torch.bfloat16"
            )

    def may_shard_later(self, params: Sequence[Tensor]) -> bool:
        return False  # the tracer must find all state before a run

    def has_scheduler(self, groups: Sequence[Any]) -> bool:
        return True  # Cerebras's leave no mark

    @contextmanager
    def allocating(self) -> Iterator[None]:
        """Outside this, a tensor that is moved to the CSX device loses its values."""
        with super().allocating(), ExitStack() as contexts:
            if cstorch.use_cs() and not cstorch.backend().is_tracing:
                contexts.enter_context(cstorch.backend().device)
                contexts.enter_context(torch.device("cpu"))
            yield

    def kept(self, tensor: Tensor, spec: State | None) -> Tensor:
        tensor = _carried(tensor)
        if spec is not None:  # sparsity masks whatever has the parameter's shape and lacks this
            tensor.requires_dense = spec.shape is not None or not spec.aligned  # type: ignore[attr-defined]
        return tensor

    @contextmanager
    def stepping(self) -> Iterator[None]:
        with super().stepping(), ExitStack() as contexts:
            if cstorch.use_cs():
                contexts.enter_context(cstorch.amp.disable_casts())  # of the operands of `@`
                if self._optimizer().place_products:  # type: ignore[union-attr]
                    contexts.enter_context(products_on_the_wafer())
            yield

    def amended(self, control: Control) -> Control:
        """Follow Cerebras's GradScaler, which has unscaled the gradients by now."""
        optimizer, device = self._optimizer(), control.clock.count.device
        if (scale := private.loss_scale(optimizer)) is not None:  # what K-FAC's hooks saw
            unscale = 1 / torch.as_tensor(scale, dtype=torch.float32, device=device)
            control = control._replace(unscale=unscale)
        # It restores `state[p]` after an overflow, but knows nothing of the counters.
        if isinstance(finite := cstorch.amp.isfinite(optimizer), Tensor):
            skip = ~finite if control.skip is None else control.skip | ~finite
            control = control._replace(skip=skip)
        return control

    def exempt_from_rollback(self, slots: list[Slot], names: tuple[str, ...]) -> None:
        if isinstance(cstorch.amp.isfinite(optimizer := self._optimizer()), Tensor):
            for tensor in (slot.state[name] for slot in slots for name in names):
                cstorch.amp.update_if_finite(optimizer, tensor)  # notes the value to go back to

    def advice_on_foreign_checkpoint(self) -> str:
        return (
            ". To take only the weights in ModelZoo, give the Trainer the callback "
            "LoadCheckpointStates: {load_checkpoint_states: model}"
        )


class _Carried(cstorch.nn.Buffer):
    """State on the CSX device.

    A `Buffer` is its own `detach()`, so the tracer finds it in `state_dict()` and makes it an
    output. Between runs its `copy_` replaces the stored values, as loading a checkpoint needs.
    """

    def copy_(self, source: Tensor) -> Tensor:
        return super().copy_(source if source.shape == self.shape else source.expand(self.shape))


def _carried(tensor: Tensor) -> Tensor:
    if tensor.device.type != "lazy" or isinstance(tensor, _Carried):
        return tensor
    if cstorch.backend().is_tracing:
        raise RuntimeError(
            "This optimizer needs new state, which Cerebras cannot create during a run. Change "
            "its parameters before the DataExecutor's loop, and then call preinitialize()."
        )
    return _Carried(tensor)
