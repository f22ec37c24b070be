"""The tables through which one launch reaches many tensors."""

from itertools import accumulate

import torch
from torch import Tensor

from static_optim.engine.memory import same_order
from static_optim.engine.slots import Gradients, Slot
from static_optim_backends.cuda.launch import integers, upload

BLOCK = 1024  # elements for each program
WARPS = 4

# A tensor's row starts with these, and goes on with the address of each state tensor.
COLUMNS = ("<numel>", "<first block>", "<global numel>", "<hp>")


class TensorTable:
    """All that stays the same from step to step."""

    def __init__(
        self, slots: list[Slot], global_numels: list[int], scalars: int, sums: int
    ) -> None:
        device = slots[0].mirror.vector.device
        self.starts = [0, *accumulate(-(-slot.param.numel() // BLOCK) for slot in slots)]
        self.blocks = self.starts[-1]
        cells = []
        for slot, start, whole in zip(slots, self.starts, global_numels, strict=False):
            cells += [slot.param.numel(), start, whole, slot.mirror.vector.data_ptr()]
            cells += [tensor.data_ptr() for tensor in slot.state.values()]
        self.rows = upload(integers(cells), device)
        self.bounds = upload(integers(self.starts), device)
        blocks = torch.arange(self.blocks, device=device)
        self.owners = torch.searchsorted(self.bounds[1:], blocks, right=True, out_int32=True)

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self.scalars = zeros(len(slots), scalars)
        self.partials = zeros(max(sums, 1), self.blocks)
        self.totals = zeros(max(sums, 1), len(slots))
        self.one, self.false = zeros() + 1, zeros(dtype=torch.bool)


def conformed(slots: list[Slot], gradients: Gradients) -> tuple[list[Tensor | None], torch.dtype]:
    """The gradients in one dtype and in their parameters' element order, and that dtype."""
    dtypes = {grad.dtype for grad in gradients.tensors if grad is not None}
    dtype = dtypes.pop() if len(dtypes) == 1 and torch.float64 not in dtypes else torch.float32

    def conform(grad: Tensor | None, param: Tensor) -> Tensor | None:
        if grad is None:
            return None
        if type(grad) is Tensor and grad.dtype == dtype and same_order(grad, param):
            return grad
        return torch.empty_like(param, dtype=dtype, device=grad.device).copy_(grad)

    pairs = zip(gradients.tensors, slots, strict=True)
    return [conform(grad, slot.param) for grad, slot in pairs], dtype
