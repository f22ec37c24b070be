"""Running a rule's generated kernels over many tensors."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from static_optim import torch_private
from static_optim.engine.program import trace
from static_optim.engine.slots import Control, Gradients, Slot
from static_optim.engine.snapshot import AttachedGradients
from static_optim.rules.algorithm import Rule
from static_optim.rules.state import PARAM
from static_optim_backends.cuda import sums
from static_optim_backends.cuda.codegen import generate
from static_optim_backends.cuda.launch import (
    Addresses,
    integers,
    is_capturing,
    keep_for_replay,
    on_device,
)
from static_optim_backends.cuda.table import WARPS, TensorTable, conformed


class Shards(Protocol):
    """The rest of each tensor, on other ranks."""

    numels: list[int]

    def all_reduce(self, tensor: Tensor) -> None: ...


class Located(NamedTuple):
    """Gradients as a kernel takes them."""

    addresses: "array[int]"  # 0 where there is none
    dtype: torch.dtype
    tensors: Sequence[Tensor | None] = ()  # keeps converted copies alive until the launch


class FusedRunner:
    """Slots that share a program. The number of launches does not depend on how many there are."""

    def __init__(self, slots: list[Slot], rule: Rule | None, shards: Shards | None = None) -> None:
        self.slots, self.shards = slots, shards
        self.program = trace(slots[0], rule or slots[0].rule, counts=rule is None)
        self.device = slots[0].mirror.vector.device
        self._params = [slot.param for slot in slots]
        self._param_addresses = integers(map(Tensor.data_ptr, self._params))
        self._any_empty = any(param.numel() == 0 for param in self._params)
        self._mirrors = list(dict.fromkeys(slot.mirror for slot in slots))
        self._sent_params, self._sent_grads = Addresses(self.device), Addresses(self.device)
        self._table: TensorTable | None = None

    def locate(self, gradients: Gradients) -> Located:
        tensors, dtype = gradients.tensors, self._params[0].dtype
        if not gradients.regular:
            tensors, dtype = conformed(self.slots, gradients)
        if isinstance(tensors, AttachedGradients):
            addresses = tensors.addresses()
        else:
            addresses = integers([0 if grad is None else grad.data_ptr() for grad in tensors])
        if self._any_empty:  # an empty gradient has no address either, but counts as a step
            pairs = zip(addresses, tensors, strict=True)
            addresses = integers(address or (0 if grad is None else 16) for address, grad in pairs)
        return Located(addresses, dtype, tensors)

    def sum_of_squares(self, gradients: Gradients, multiplier: Tensor | None) -> Tensor | None:
        located = self.locate(gradients)
        if not any(located.addresses):
            return None
        with on_device(self.device):
            capturing = is_capturing(self.device)
            table = self._tensor_table(capturing)
            grads = self._sent_grads.of(located.addresses, capturing)
            return sums.sum_of_squares(table, grads, located.dtype, _or(multiplier, table.one))

    def run(self, gradients: Gradients, control: Control) -> None:
        self.launch(self.locate(gradients), control)

    def launch(self, grads: Located, control: Control, outputs: "array[int] | None" = None) -> None:
        """Update the slots. With `outputs`, the new parameters are written there instead."""
        if not any(grads.addresses):
            return
        for mirror in self._mirrors:
            mirror.collect_tensors()
        with on_device(self.device):
            capturing = is_capturing(self.device)
            table = self._tensor_table(capturing)
            arguments = (
                table.rows,
                self._sent_params.of(outputs or self._param_addresses, capturing),
                self._sent_grads.of(grads.addresses, capturing),
                table.owners,
                table.scalars,
                table.partials,
                table.totals,
                _or(control.multiplier, table.one),
                _or(control.skip, table.false),
            )
            for stage in generate(self.program, grads.dtype).stages:
                stage.scalar_kernel(len(self.slots), *arguments, warps=1)
                if stage.element_kernel is not None:
                    stage.element_kernel(table.blocks, *arguments, warps=WARPS)
                sums.add_blocks(table, stage.sums)
                if stage.sums and self.shards is not None:
                    self.shards.all_reduce(table.totals[stage.sums.start : stage.sums.stop])
        if outputs is None and PARAM in self.program.outputs:
            self._mark_written(grads.addresses)

    def _tensor_table(self, capturing: bool) -> TensorTable:
        table = self._table
        if table is None:
            kernels = generate(self.program, self._params[0].dtype)
            numels = self.shards.numels if self.shards else [p.numel() for p in self._params]
            table = TensorTable(self.slots, numels, kernels.scalars, kernels.sums)
        if capturing:
            keep_for_replay(table)
        else:  # a table made during a capture is filled only by a replay
            self._table = table
        return table

    def _mark_written(self, grad_addresses: "array[int]") -> None:
        """So that autograd still notices a weight that changes between forward and backward."""
        written = self._params
        if 0 in grad_addresses:
            written = [p for p, address in zip(written, grad_addresses, strict=True) if address]
        torch_private.increment_versions(written)


def _or(given: Tensor | None, default: Tensor) -> Tensor:
    return default if given is None else given.to(default.device, default.dtype)
