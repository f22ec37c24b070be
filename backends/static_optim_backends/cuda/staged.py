"""Rules of the form: an elementwise part, a function of each whole matrix, and a step.

The two ends are rules like any other, so their kernels are generated, with all the base class's
precision and skipping. Only the middle is written by hand. It works on a stack of equal matrices.
"""

import math
from abc import ABC, abstractmethod
from array import array
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from static_optim.algorithms.muon import momentum_direction
from static_optim.engine.plain import total
from static_optim.engine.slots import Control, Gradients, Slot, share
from static_optim.rules.algorithm import Hyperparameters, Rule, Tensors, Update
from static_optim.rules.state import RESIDUAL, STEP
from static_optim_backends.cuda.fused import FusedRunner, Located
from static_optim_backends.cuda.launch import integers, on_device

# Equal matrices are taken this many elements at a time, which bounds the scratch memory.
CHUNK = 2**27


@dataclass
class _Chunk:
    indices: range
    slots: list[Slot]
    direction: FusedRunner
    descent: FusedRunner


class StagedRunner(ABC):
    """Slots whose matrices have one shape."""

    stack_dtype: ClassVar[torch.dtype]

    @staticmethod
    @abstractmethod
    def matrices_of(slot: Slot) -> tuple[int, int, int]:
        """`(count, rows, columns)` of the parameter as it lies in memory, or `Unsupported`."""

    @staticmethod
    @abstractmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        """A rule whose "new parameter" goes on the stack. It must not read `param`."""

    @abstractmethod
    def transform(self, directions: Tensor, slots: list[Slot]) -> Update:
        """The updates, which may overwrite `directions`, and new state, stacked by slot."""

    @staticmethod
    @abstractmethod
    def descend(param: Tensor, update: Tensor, hp: Hyperparameters) -> Tensor:
        """The new parameter."""

    def __init__(self, slots: list[Slot], rule: Rule | None) -> None:
        self.shape = self.matrices_of(slots[0])
        chunks = math.ceil(len(slots) / max(1, CHUNK // math.prod(self.shape)))
        size = math.ceil(len(slots) / chunks)
        self._chunks = []
        for start in range(0, len(slots), size):
            own = slots[start : start + size]
            direction = FusedRunner([self._writing_to_stack(slot) for slot in own], None)
            descent = FusedRunner([_keeping(slot, STEP, RESIDUAL) for slot in own], self._descent)
            self._chunks.append(_Chunk(range(start, start + len(own)), own, direction, descent))

    def _writing_to_stack(self, slot: Slot) -> Slot:
        target = torch.empty(slot.param.shape, dtype=self.stack_dtype, device="meta")
        names = [name for name in slot.elementwise if name != RESIDUAL]
        return replace(_keeping(slot, STEP, *names), param=target, rule=self.direction)

    @classmethod
    def _descent(cls, param: Tensor, update: Tensor, _: Tensors, hp: Hyperparameters) -> Update:
        # `advance` takes the update for a gradient, and has negated it a second time if maximizing.
        return cls.descend(param, -update if hp["maximize"] else update, hp), {}

    def sum_of_squares(self, gradients: Gradients, multiplier: Tensor | None) -> Tensor | None:
        sums = [
            chunk.descent.sum_of_squares(share(gradients, chunk.indices), multiplier)
            for chunk in self._chunks
        ]
        return total([term for term in sums if term is not None])

    def run(self, gradients: Gradients, control: Control) -> None:
        for chunk in self._chunks:
            with on_device(chunk.descent.device):
                self._run(chunk, chunk.descent.locate(share(gradients, chunk.indices)), control)

    def _run(self, chunk: _Chunk, grads: Located, control: Control) -> None:
        if not any(grads.addresses):
            return
        slots, (count, rows, columns) = chunk.slots, self.shape
        # An idle slot's share is left as it comes. Matrices do not mix, and it is never applied.
        directions = torch.empty(
            (len(slots) * count, rows, columns), dtype=self.stack_dtype, device=chunk.descent.device
        )
        chunk.direction.launch(grads, control, outputs=_addresses(directions, len(slots)))
        updates, state = self.transform(directions, slots)
        pairs = zip(_addresses(updates, len(slots)), grads.addresses, strict=True)
        addresses = integers(address if present else 0 for address, present in pairs)
        chunk.descent.launch(Located(addresses, updates.dtype), Control(None, control.skip))
        for name, stack in state.items():
            _unstack(stack, [slot.state[name] for slot in slots], grads, control.skip)


class MomentumRunner(StagedRunner):
    """The direction is a momentum, of which the matrix function needs only 16 bits."""

    stack_dtype = torch.bfloat16

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        buffer, direction = momentum_direction(
            state["momentum_buffer"], grad, hp["momentum"], hp["nesterov"]
        )
        return direction, {"momentum_buffer": buffer}

    @staticmethod
    def descend(param: Tensor, update: Tensor, hp: Hyperparameters) -> Tensor:
        return param * (1 - hp["lr"] * hp["weight_decay"]) - hp["lr"] * update


def _addresses(stack: Tensor, parts: int) -> "array[int]":
    return integers(range(stack.data_ptr(), stack.data_ptr() + stack.nbytes, stack.nbytes // parts))


def _keeping(slot: Slot, *names: str) -> Slot:
    return replace(slot, state={name: slot.state[name] for name in names if name in slot.state})


def _unstack(stack: Tensor, targets: list[Tensor], grads: Located, skip: Tensor | None) -> None:
    stack = stack.reshape(len(targets), *targets[0].shape)
    if skip is not None:
        stack = torch.where(skip.to(stack.device), torch.stack(targets), stack)
    values, active = stack.unbind(), [i for i, address in enumerate(grads.addresses) if address]
    torch._foreach_copy_([targets[i] for i in active], [values[i] for i in active])
