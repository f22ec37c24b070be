"""How XLA differs for the runtime: state follows SPMD's marks, and float32 may not exist."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from static_optim.backends.platform import Platform, is_distributed
from static_optim.program.slots import Slot
from static_optim_backends.xla import narrowing, sharding


class Xla(Platform):
    def may_shard_later(self, params: Sequence[Tensor]) -> bool:
        if any(param.device.type != "xla" for param in params):
            return super().may_shard_later(params)
        return sharding.is_spmd() and not any(map(sharding.is_marked, params))

    def may_replace(self, param: Tensor) -> bool:
        return is_distributed()

    def narrowing_variable(self) -> str | None:
        return narrowing.variable()

    def place(self, param: Tensor | None, tensors: list[Tensor]) -> None:
        if sharding.is_spmd():
            sharding.replicate(tensors) if param is None else sharding.shard_like(param, tensors)

    def follow_shardings(self, slots: list[Slot], known: Any) -> Any:
        params = [slot.param for slot in slots] if sharding.is_spmd() else []
        if not params or sharding.shardings(params) == known:
            return known
        for slot in slots:
            self.place(slot.param, [each for each in slot.state.values() if not each.is_meta])
        return sharding.shardings(params)
