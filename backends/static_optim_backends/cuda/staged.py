"""Rules of the form: momentum, then a function of each whole matrix, then a step.

The two ends are elementwise, so their kernels are generated, with all the base class's precision
and skipping. Only the middle is written by hand. It works on a 16-bit copy of the direction.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from static_optim.algorithms.muon import momentum_direction
from static_optim.engine.plain import total
from static_optim.engine.slots import Control, Gradients, Rule, Slot, Tensors, Update
from static_optim.hyperparameters import Hyperparameters
from static_optim.state import RESIDUAL, STEP
from static_optim_backends.cuda.fused import FusedRunner, Located
from static_optim_backends.cuda.launch import on_device

# Equal matrices are taken this many elements at a time, which bounds the scratch memory.
CHUNK = 2**27


def _direction(_: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
    buffer, direction = momentum_direction(
        state["momentum_buffer"], grad, hp["momentum"], hp["nesterov"]
    )
    return direction, {"momentum_buffer": buffer}


def _descend(param: Tensor, update: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
    # `advance` takes the update for a gradient, and has negated it a second time if maximizing.
    step_size = hp["lr"] * (-1.0 if hp["maximize"] else 1.0)
    return param * (1 - hp["lr"] * hp["weight_decay"]) - step_size * update, {}


@dataclass
class _Chunk:
    span: slice
    direction: FusedRunner
    descent: FusedRunner


class StagedRunner(ABC):
    """Slots whose matrices have one shape."""

    def __init__(self, slots: list[Slot], rule: Rule | None) -> None:
        self.shape = self.matrices_of(slots[0])
        chunks = math.ceil(len(slots) / max(1, CHUNK // math.prod(self.shape)))
        size = math.ceil(len(slots) / chunks)
        spans = [slice(start, start + size) for start in range(0, len(slots), size)]
        self._chunks = [
            _Chunk(
                span,
                FusedRunner([_writing_to_scratch(slot) for slot in slots[span]], None),
                FusedRunner([_keeping(slot, STEP, RESIDUAL) for slot in slots[span]], _descend),
            )
            for span in spans
        ]

    @staticmethod
    @abstractmethod
    def matrices_of(slot: Slot) -> tuple[int, int, int]:
        """`(count, rows, columns)` of the parameter as it lies in memory, or `Unsupported`."""

    @abstractmethod
    def transform(self, directions: Tensor, slots: list[Slot]) -> Tensor:
        """The updates, to be multiplied by `lr`. May overwrite the bfloat16 `directions`."""

    def sum_of_squares(self, gradients: Gradients, multiplier: Tensor | None) -> Tensor | None:
        sums = [c.descent.sum_of_squares(_share(gradients, c), multiplier) for c in self._chunks]
        return total([term for term in sums if term is not None])

    def run(self, gradients: Gradients, control: Control) -> None:
        for chunk in self._chunks:
            with on_device(chunk.descent.device):
                self._run(chunk, chunk.descent.locate(_share(gradients, chunk)), control)

    def _run(self, chunk: _Chunk, grads: Located, control: Control) -> None:
        if not any(grads.addresses):
            return
        slots, (count, rows, columns) = chunk.descent.slots, self.shape
        # An idle slot's share is left as it comes. Matrices do not mix, and it is never applied.
        directions = torch.empty(
            (len(slots) * count, rows, columns), dtype=torch.bfloat16, device=chunk.descent.device
        )
        chunk.direction.launch(grads, control, outputs=_addresses(directions, len(slots)))
        updates = self.transform(directions, slots)
        pairs = zip(_addresses(updates, len(slots)), grads.addresses, strict=True)
        addresses = [address if present else 0 for address, present in pairs]
        chunk.descent.launch(Located(addresses, updates.dtype, []), Control(None, control.skip))


def _share(gradients: Gradients, chunk: _Chunk) -> Gradients:
    return Gradients(gradients.tensors[chunk.span], gradients.regular)


def _addresses(stack: Tensor, parts: int) -> list[int]:
    return list(range(stack.data_ptr(), stack.data_ptr() + stack.nbytes, stack.nbytes // parts))


def _keeping(slot: Slot, *names: str) -> Slot:
    return replace(slot, state={name: slot.state[name] for name in names if name in slot.state})


def _writing_to_scratch(slot: Slot) -> Slot:
    """A slot whose rule's "new parameter" is the direction."""
    scratch = torch.empty(slot.param.shape, dtype=torch.bfloat16, device="meta")
    return replace(_keeping(slot, STEP, "momentum_buffer"), param=scratch, rule=_direction)
