"""Numbers that all of an algorithm's parameters hold. Those that sit out a step must be told."""

from collections.abc import Container, Sequence

from torch import Tensor

from static_optim.program.slots import Slot


class SharedScalars:
    """The `shared` state of one algorithm's slots."""

    def __init__(self, slots: list[Slot], algorithm: type) -> None:
        self.slots = slots
        self.rows: dict[int, int] = {}  # for each one's index, its place in its pack
        counts: dict[object, int] = {}
        for index, slot in enumerate(slots):
            counts[slot.pack] = counts.get(slot.pack, -1) + 1
            if slot.algorithm is algorithm:
                self.rows[index] = counts[slot.pack]

    def copy_to_idle(self, grads: Sequence[Tensor | None], listed: Container[int] | None) -> None:
        """Update the slots without gradients. Compiled code takes the `listed` ones one by one."""
        active = [index for index in self.rows if grads[index] is not None]
        for index in self.rows if len(active) > 0 else ():
            for name in self.slots[index].shared if grads[index] is None else ():
                self._cell(index, name, listed).copy_(self._cell(active[0], name, listed))

    def _cell(self, index: int, name: str, listed: Container[int] | None) -> Tensor:
        slot = self.slots[index]
        if listed is None:
            return slot.state[name]
        if index in listed or slot.pack is None:
            return slot.cell(name)
        return slot.pack.buffers[name][self.rows[index]]
