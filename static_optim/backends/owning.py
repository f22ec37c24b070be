"""The step of a parameter with `divided` state: one rank gathers all of it, and sends it back."""

import math
from typing import Any

import torch
from torch import Tensor

from static_optim.backends.dtensor import collectives
from static_optim.backends.dtensor.layout import layout_of
from static_optim.backends.plain import active, part_of
from static_optim.backends.pure import Held, PureRunner
from static_optim.program.graph import Program
from static_optim.program.schedule import Progress, Runner
from static_optim.program.slots import Control, Gradients, Slot
from static_optim.program.update import write
from static_optim.rules.precision import compute_dtype
from static_optim.rules.state import PARAM

_GRAD = "<gradient>"


def can_own(slot: Slot, program: Program) -> bool:
    """Whether one rank can run the program alone, and each tensor is cut by all axes or none."""
    axes = set(layout_of(slot.param).axes)
    if not (axes and any(name in slot.state for name in slot.divided)) or program.times:
        return False
    sent = [tensor for tensor in slot.state.values() if layout_of(tensor).axes]
    wide = compute_dtype(slot.param.dtype)  # in which they all travel
    is_exact = all(tensor.dtype == wide or tensor.dtype.itemsize < 4 for tensor in sent)
    return is_exact and all(set(layout_of(tensor).axes) == axes for tensor in sent)


class OwningRunner(Runner):
    """Slots that share a program, a group and a layout. Each axis takes three collectives."""

    def __init__(self, slots: list[Slot], program: Program) -> None:
        super().__init__(slots, program)
        first = slots[0]
        self.layouts = {n: layout_of(x) for n, x in {PARAM: first.param, **first.state}.items()}
        self.axes, self.dtype = self.layouts[PARAM].axes, compute_dtype(first.param.dtype)
        self.sent = [name for name, layout in self.layouts.items() if layout.axes]
        self.returned = [name for name in program.outputs if name in self.sent]
        self.replicated = [name for name in program.outputs if name not in self.sent]
        self.layouts[_GRAD] = self.layouts[PARAM]
        self.whole = PureRunner(slots, program)

    def begin(self, gradients: Gradients, control: Control) -> Progress | None:
        return active(self.slots, gradients, control)

    def resume(self, segment: int, progress: Progress, answers: Any) -> tuple[Progress, Any]:
        slots, (grads, control, _) = progress
        deal = collectives.Deal(len(slots), self.axes)
        parts = {name: [part_of(slot, name) for slot in slots] for name in self.sent}
        parts[_GRAD] = grads
        rows = [collectives.padded(self._stack(own), self.layouts[n]) for n, own in parts.items()]
        grid = deal.to_owners(torch.cat(rows, 1))
        holdings = self._step(slots[deal.own], grid, control) if grid.shape[0] > 0 else []
        if len(self.returned) > 0:
            self._send_back(slots, holdings, deal, grid, control)
        if len(self.replicated) > 0:
            self._send_to_all(slots, holdings, deal, control)
        return progress, []

    def _step(self, slots: list[Slot], grid: Tensor, control: Control) -> list[Held]:
        names = [*self.sent, _GRAD]
        pieces = grid.split(self._widths(names), -1)
        whole = {
            name: collectives.joined(pieces[index], self.layouts[name], self.axes)
            for index, name in enumerate(names)
        }
        pairs: list[Any] = []
        for index, slot in enumerate(slots):
            tensors = {name: part_of(slot, name) for name in (PARAM, *slot.state)}
            tensors.update({name: whole[name][index].to(tensors[name].dtype) for name in self.sent})
            held = Held(slot, tensors[PARAM], tensors, slot.settings)
            pairs.append((held, whole[_GRAD][index]))
        unskipped = Control(control.clock, control.multiplier, None, None)
        self.whole.resume(0, self.whole.begin(Gradients(pairs), unskipped), [])  # type: ignore[arg-type]
        return [pair[0] for pair in pairs]

    def _send_back(
        self, slots: list[Slot], holdings: list[Held], deal: Any, grid: Tensor, control: Control
    ) -> None:
        widths = self._widths(self.returned)
        if len(holdings) == 0:
            outgoing = grid.new_empty(*grid.shape[:-1], sum(widths))
        else:
            stacks = {n: self._stack([held.tensors[n] for held in holdings]) for n in self.returned}
            grids = [collectives.parted(x, self.layouts[n], self.axes) for n, x in stacks.items()]
            outgoing = torch.cat(grids, -1)
        for position, rows in enumerate(deal.from_owners(outgoing).split(widths, 1)):
            name = self.returned[position]
            _write_all(slots, name, collectives.unpadded(rows, self.layouts[name]), control)

    def _send_to_all(
        self, slots: list[Slot], holdings: list[Held], deal: Any, control: Control
    ) -> None:
        """What every rank keeps, such as the count, is the sum of its owner's value and zeros."""
        stacks = []
        for name in self.replicated:
            like = part_of(slots[0], name)
            stacks.append(like.new_zeros((len(slots), *like.shape), dtype=torch.float64))
            if len(holdings) > 0:
                stacks[-1][deal.own] = torch.stack([held.tensors[name] for held in holdings])
        for index, stack in enumerate(
            collectives.sum_over_ranks(stacks, [self.axes] * len(stacks))
        ):
            _write_all(slots, self.replicated[index], stack, control)

    def _stack(self, tensors: list[Tensor]) -> Tensor:
        return torch.stack(tensors).to(self.dtype)

    def _widths(self, names: list[str]) -> list[int]:
        return [math.prod(self.layouts[name].largest) for name in names]


def _write_all(slots: list[Slot], name: str, stack: Tensor, control: Control) -> None:
    values = stack.to(part_of(slots[0], name).dtype).unbind()
    for index, slot in enumerate(slots):
        write(part_of(slot, name), values[index], control)
