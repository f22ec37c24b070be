"""The scalars of a plan's state, as code outside a rule reaches them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from static_optim.backends.dtensor.layout import Axis
from static_optim.backends.dtensor.stages import of_active_ranks
from static_optim.program.slots import Slot


class Cells:
    """A compiled graph must reach a scalar the way its runners do: through the pack, if any.

    Attributes:
        listed: The slots that compiled code takes one by one, and not through a pack.
    """

    def __init__(self, slots: list[Slot]) -> None:
        self.slots = slots
        self.listed: list[int] = []
        self.rows: list[int] = []  # each slot's place in its pack
        counts: dict[object, int] = {}
        sharers: dict[type, list[int]] = {}
        for index, slot in enumerate(slots):
            counts[slot.pack] = counts.get(slot.pack, -1) + 1
            self.rows.append(counts[slot.pack])
            sharers.setdefault(slot.algorithm, []).append(index)
        # In an order that ranks with different parameters agree on
        ordered = [sharers[each] for each in sorted(sharers, key=lambda each: each.__name__)]
        self.sharers = [kept for own in ordered if (kept := [i for i in own if slots[i].shared])]

    def one(self, index: int, name: str) -> Tensor:
        slot = self.slots[index]
        if not is_dynamo_compiling():
            return slot.state[name]
        if self._is_in_pack(index):
            return slot.pack.buffers[name][self.rows[index]]  # type: ignore[union-attr]
        return slot.cell(name)

    def vector(self, indices: list[int], name: str, device: torch.device) -> Tensor:
        """A copy of these slots' scalars. Neighbours in a pack take one operator together."""
        if len(indices) == 0:
            return torch.zeros(0, device=device)
        if not is_dynamo_compiling():
            cells = [self.slots[index].state[name] for index in indices]
            return torch.cat([x if x.device == device else x.to(device) for x in cells])
        parts, start = [], 0
        for place, index in enumerate(indices):
            if place + 1 < len(indices) and self._is_followed_by(index, indices[place + 1]):
                continue
            if place == start:
                parts.append(self.one(index, name))
            else:
                buffer = self.slots[index].pack.buffers[name]  # type: ignore[union-attr]
                parts.append(buffer[self.rows[indices[start]] : self.rows[index] + 1])
            start = place + 1
        return torch.cat([part.reshape(-1).to(device) for part in parts])

    def copy_shared_to_idle(self, grads: Sequence[Tensor | None]) -> None:
        """Give an algorithm's `shared` scalars to those of its slots that had no gradient."""
        for indices in self.sharers:
            active = [index for index in indices if grads[index] is not None]
            for index in indices if len(active) > 0 else ():
                for name in self.slots[index].shared if grads[index] is None else ():
                    self.one(index, name).copy_(self.one(active[0], name))

    def copy_shared_to_idle_ranks(self, grads: Sequence[Tensor | None], stages: Axis) -> None:
        """The same for a rank none of whose slots had one. All the ranks must call this."""
        for indices in self.sharers:
            active = [index for index in indices if grads[index] is not None]
            names, source = self.slots[indices[0]].shared, (active + indices)[0]
            own = torch.cat([self.one(source, name).reshape(1) for name in names])
            latest = of_active_ranks(own, len(active) > 0, stages)
            for index in indices if len(active) == 0 else ():
                for place, name in enumerate(names):
                    self.one(index, name).copy_(latest[place])

    def _is_in_pack(self, index: int) -> bool:
        pack = self.slots[index].pack
        return pack is not None and pack.has_state and index not in self.listed

    def _is_followed_by(self, index: int, other: int) -> bool:
        shares_pack = self.slots[index].pack is self.slots[other].pack and self._is_in_pack(index)
        return shares_pack and self.rows[other] == self.rows[index] + 1
