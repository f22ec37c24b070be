"""Muon on shards: each matrix is gathered on one rank, and the ranks take different ones."""

import torch
from torch import Tensor

from static_optim.algorithms.muon import descend, momentum_direction, orthogonal_update
from static_optim.distributed.collectives import as_row, assemble, exchange, from_row
from static_optim.distributed.layout import Layout
from static_optim.distributed.runners import Sharding, ShardRunner
from static_optim.engine.slots import Control, Gradients, Slot
from static_optim.engine.update import advance, commit, stored
from static_optim.rules.algorithm import Hyperparameters, Tensors, Update
from static_optim.rules.precision import compute_dtype
from static_optim.rules.state import PARAM

_DIRECTION = "direction"  # passes between the halves of the rule as if it were state


def holds_whole_matrices(slot: Slot, layout: Layout) -> bool:
    """Whether a stack of matrices is cut only between them, as experts are."""
    return slot.mirror.constants["stacked"] is True and max(layout.dims) < len(layout.shape) - 2


class MuonRunner(ShardRunner):
    """For slots on the same mesh axes, sorted by size so that the ranks finish a round together."""

    def run(self, gradients: Gradients, control: Control) -> None:
        active = self.active(gradients)
        ranks = len(self.shardings[0].layouts[PARAM].boxes)
        for start in range(0, len(active), ranks):
            _run_round(active[start : start + ranks], control)


def _run_round(jobs: list[tuple[Slot, Sharding, Tensor]], control: Control) -> None:
    """Update up to one matrix for each rank. Rank `i` orthogonalises matrix `i`."""
    layouts = [sharding.layouts[PARAM] for _, sharding, _ in jobs]
    axes, rank, ranks = layouts[0].axes, layouts[0].rank, len(layouts[0].boxes)
    width = max([layout.largest_part for layout in layouts])

    sent = [as_row(_accumulate(slot, grad, control), width) for slot, _, grad in jobs]
    rows = exchange(torch.stack(sent + [torch.zeros_like(sent[0])] * (ranks - len(jobs))), axes)
    if rank < len(jobs):
        update = orthogonal_update(assemble(rows, layouts[rank]), jobs[rank][0].mirror.read())
        rows = torch.stack([as_row(update[box], width) for box in layouts[rank].boxes])
    rows = exchange(rows, axes)

    for index, (slot, _, grad) in enumerate(jobs):
        tensors = {**stored(slot), _DIRECTION: from_row(rows[index], tuple(grad.shape))}
        hp = {**slot.mirror.read(), "shape": layouts[index].shape}
        commit(slot, advance(_second_half, tensors, grad, hp, None, counts=False), control)


def _accumulate(slot: Slot, grad: Tensor, control: Control) -> Tensor:
    """Count the step and update the momentum. Returns this rank's part of the direction."""
    tensors = {**stored(slot), _DIRECTION: grad.new_empty(0, dtype=compute_dtype(slot.param.dtype))}
    new = advance(_first_half, tensors, grad, slot.mirror.read(), control.multiplier)
    direction = new.pop(_DIRECTION)
    commit(slot, new, control)
    return direction


def _first_half(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
    buffer, direction = momentum_direction(
        state["momentum_buffer"], grad, hp["momentum"], hp["nesterov"]
    )
    return param, {"momentum_buffer": buffer, _DIRECTION: direction}


def _second_half(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
    return descend(param, state[_DIRECTION], hp["shape"], hp), {}
