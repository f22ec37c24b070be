"""The tables through which one launch reaches all the tensors of a bucket."""

from itertools import accumulate

import torch
from torch import Tensor

from static_optim.backends.plain import part_of
from static_optim.program.graph import Kind, Program
from static_optim.program.slots import Slot
from static_optim.rules.state import PARAM
from static_optim_backends.cuda.codegen import Kernels, Launch
from static_optim_backends.cuda.launch import Addresses, integers, upload


class Tables:
    """All that stays the same from step to step."""

    def __init__(self, slots: list[Slot], program: Program, kernels: Kernels) -> None:
        self.device = device = part_of(slots[0], PARAM).device
        numels = [part_of(slot, PARAM).numel() for slot in slots]
        starts = [0, *accumulate(-(-numel // kernels.block) for numel in numels)]
        used = {node.op.key for node in program.of_kind(Kind.SOURCE)} | program.outputs.keys()
        cells = []
        for slot, numel, start in zip(slots, numels, starts, strict=False):
            cells += [numel, start, slot.param.numel(), slot.settings.vector.data_ptr()]
            cells += [
                part_of(slot, name).data_ptr() if name in used else 0 for name in program.stored
            ]
        self.count, self.blocks = len(slots), starts[-1]
        self.rows, self.numbers = (upload(integers(x), device) for x in (cells, kernels.numbers))
        self.grads = Addresses(len(slots), device)
        self.bounds = self.owners = upload(integers(starts), device)
        if program.any_shape:
            blocks = torch.arange(self.blocks, device=device)
            self.owners = torch.searchsorted(self.bounds[1:], blocks, right=True, out_int32=True)
        self.scalars = self._zeros(len(slots), 1 + len(kernels.shared), dtype=torch.int64)
        self.one, self.false = self._zeros() + 1, self._zeros(dtype=torch.bool)
        self._columns: dict[object, Tensor] = {}
        self._reductions: dict[tuple[Launch, int], tuple[Tensor, Tensor, Tensor]] = {}

    def programs(self, launch: Launch) -> int:
        return self.blocks if launch.programs is None else self.count * launch.programs

    def column(self, cell: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        """A view of one scalar for each tensor."""
        if (key := (cell, dtype, shape)) not in self._columns:
            column = self.scalars.view(dtype)[:, cell * 8 // dtype.itemsize]
            self._columns[key] = column.view(-1, *shape)
        return self._columns[key]

    def reduction(self, launch: Launch, index: int) -> tuple[Tensor, Tensor, Tensor]:
        """For one of `launch.partials`: each tensor's first block, the shares, and the results."""
        if (launch, index) not in self._reductions:
            nodes, bounds = launch.partials[index], self.bounds
            if launch.programs is not None:
                bounds = torch.arange(self.count + 1, device=self.device) * launch.programs
            shares, results = (
                self._zeros(len(nodes), size, dtype=nodes[0].dtype)
                for size in (max(1, self.programs(launch)), self.count)
            )
            self._reductions[launch, index] = bounds, shares, results
        return self._reductions[launch, index]

    def _zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)
