"""What an optimizer does differently under Cerebras's backends. No arithmetic lives here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import cerebras.pytorch as cstorch
import torch
from torch import Tensor

from static_optim import Optimizer, checkpoint
from static_optim.engine.binding import Member
from static_optim_backends.cerebras.groups import CerebrasGroup


class Adapter(Optimizer):
    """Comes before the algorithm among the bases, and `cstorch.optim.Optimizer` after it.

    It is not one of Cerebras's optimizers itself, or ModelZoo would offer it as one.
    """

    # Their zero_grad ends in torch's, which expects this of a method that our base class replaces.
    _zero_grad_profile_name = "Optimizer.zero_grad"

    def preinitialize(self) -> None:
        self._groups[:] = [
            group if isinstance(group, CerebrasGroup) else CerebrasGroup(group)
            for group in self._groups
        ]
        super().preinitialize()

    def _follow_parameters(self) -> tuple[list[Member], list[Tensor]]:
        with _keeping_data():
            members, frozen = super()._follow_parameters()
            for name in checkpoint.COUNTERS:
                setattr(self, name, _carried(getattr(self, name)))
            for member in members:
                state = self.state[member.param]
                for name, spec in member.specs.items():
                    state[name] = _carried(state[name])
                    # Sparsity masks whatever has the parameter's shape, unless it is so marked.
                    state[name].requires_dense = spec.shape is not None
        return members, frozen

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        # Their loss scaler restores `state[p]` after an overflow, but knows nothing of counters.
        finite = cstorch.amp.isfinite(self)
        if isinstance(finite, Tensor):
            self.found_inf = ~finite
        try:
            return super()._step(closure)
        finally:
            if isinstance(finite, Tensor):
                del self.found_inf

    def _update(self, *args: Any) -> None:
        # Mixed precision would cast the operands of `@`.
        with cstorch.amp.disable_casts() if cstorch.use_cs() else nullcontext():
            super()._update(*args)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            self._wait()
        cstorch.optim.Optimizer.zero_grad(self, set_to_none)  # theirs runs hooks


@contextmanager
def _keeping_data() -> Iterator[None]:
    """Outside this, a tensor that is moved to the CSX device loses its values."""
    if cstorch.use_cs() and not cstorch.backend().is_tracing:
        with cstorch.backend().device, torch.device("cpu"):
            yield
    else:
        yield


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
