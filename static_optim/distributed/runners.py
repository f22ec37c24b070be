"""Ways of applying a rule that looks beyond one rank's shard. They are given local tensors."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from static_optim.distributed.collectives import gather, sum_over_ranks
from static_optim.distributed.layout import Layout
from static_optim.distributed.stages import Stage, first_values
from static_optim.engine.plain import PlainRunner
from static_optim.engine.slots import Control, Gradients, Slot
from static_optim.engine.update import commit, stored
from static_optim.rules.algorithm import Rule
from static_optim.rules.precision import compute_dtype
from static_optim.rules.state import PARAM


@dataclass(eq=False)
class Sharding:
    """What a runner must know of one slot besides its local tensors."""

    layouts: dict[str, Layout]  # of each stored tensor
    stages: list[Stage] = field(default_factory=list)


class ShardRunner(PlainRunner):
    """The base of the runners that communicate."""

    def __init__(self, slots: list[Slot], rule: Rule | None, shardings: list[Sharding]) -> None:
        super().__init__(slots, rule)
        self.shardings = shardings

    def active(self, gradients: Gradients) -> list[tuple[Slot, Sharding, Tensor]]:
        return [
            (self.slots[index], self.shardings[index], grad)
            for index, grad in enumerate(gradients.tensors)
            if grad is not None
        ]


class SummingRunner(ShardRunner):
    """Takes all slots through each stage together, so that their sums share an all-reduce."""

    def run(self, gradients: Gradients, control: Control) -> None:
        active = self.active(gradients)
        values: list[list[Tensor]] = [[] for _ in active]
        for index in range(max([0] + [len(sharding.stages) for _, sharding, _ in active])):
            places, axes = [], []
            for job, (slot, sharding, grad) in enumerate(active):
                if index >= len(sharding.stages):
                    continue
                stage = sharding.stages[index]
                alive = stage.function(*(values[job] if index else _start(slot, grad, control)))
                commit(slot, {name: alive[at] for name, at in stage.writes.items()}, control)
                values[job] = alive
                for at, along in stage.sums:
                    places.append((job, at))
                    axes.append(tuple([sharding.layouts[PARAM].axes[axis] for axis in along]))
            totals = sum_over_ranks([values[job][at] for job, at in places], axes)
            for position, (job, at) in enumerate(places):
                values[job][at] = totals[position]


def _start(slot: Slot, grad: Tensor, control: Control) -> list[Tensor]:
    grad = grad.to(compute_dtype(slot.param.dtype))
    if control.multiplier is not None:
        grad = grad * control.multiplier.to(grad.device)
    slot.mirror.collect_tensors()
    return first_values(stored(slot), grad, list(slot.mirror.vector.unbind()))


class GatheringRunner(ShardRunner):
    """Right for any rule: each rank runs it on whole tensors, and keeps its own part."""

    def run(self, gradients: Gradients, control: Control) -> None:
        for slot, sharding, grad in self.active(gradients):
            layouts = sharding.layouts
            whole = {name: gather(part, layouts[name]) for name, part in stored(slot).items()}
            grad = gather(grad, layouts[PARAM])
            new = self.advance(slot, whole, grad, slot.mirror.read(), control)
            for name in list(new):
                if layouts[name].axes:
                    new[name] = new[name].expand(layouts[name].shape)[layouts[name].box]
            commit(slot, new, control)


class KernelSums:
    """Completes the whole-tensor sums of a generated kernel, between its launches."""

    def __init__(self, layouts: list[Layout], device: torch.device) -> None:
        self.numels = [math.prod(layout.shape) for layout in layouts]
        self._sharded_along = {
            axis: torch.tensor([axis in layout.axes for layout in layouts], device=device)
            for axis in dict.fromkeys(axis for layout in layouts for axis in layout.axes)
        }

    def all_reduce(self, tensor: Tensor) -> None:
        """`tensor` has a column for each slot."""
        for axis, sharded in self._sharded_along.items():
            (total,) = sum_over_ranks([tensor], [(axis,)])
            torch.where(sharded, total, tensor, out=tensor)
