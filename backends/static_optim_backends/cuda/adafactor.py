"""Adafactor on a stack of equal matrices, without ever forming the full second moment."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from static_optim.algorithms import adafactor
from static_optim.engine.slots import Slot, Unsupported
from static_optim.hyperparameters import arrange
from static_optim.rules.algorithm import Hyperparameters, Tensors, Update
from static_optim.rules.state import STEP
from static_optim_backends.cuda.device_functions import maximum
from static_optim_backends.cuda.launch import Kernel
from static_optim_backends.cuda.staged import StagedRunner

TILE = 2048


@Kernel
@triton.jit
def _divide_by_roots(
    stack: tl.tensor,
    row_roots: tl.tensor,
    column_roots: tl.tensor,
    floors: tl.tensor,
    all_rows: tl.tensor,
    rows_per_floor: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A tile may span many matrices: a convolution is a great number of very small ones."""
    across = tl.cdiv(width, COLUMNS)
    rows = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (rows < all_rows) & (columns < width)
    root = tl.load(row_roots + rows, rows < all_rows)
    root *= tl.load(column_roots + rows // height * width + columns, inside)
    root = maximum(root, tl.load(floors + rows // rows_per_floor, rows < all_rows))
    places = stack + rows * width + columns
    tl.store(places, tl.div_rn(tl.load(places, inside), tl.where(inside, root, 1.0)), inside)


class AdafactorRunner(StagedRunner):
    stack_dtype = torch.float32
    descend = staticmethod(adafactor.descend)

    @staticmethod
    def matrices_of(slot: Slot) -> tuple[int, int, int]:
        *stacked, rows, columns = slot.param.shape
        if not slot.param.is_contiguous():
            raise Unsupported("its rows are not contiguous")
        if not 0 < slot.param.numel() < 2**31 - TILE:
            raise Unsupported("it is empty, or has 2^31 elements or more")
        return math.prod(stacked), rows, columns

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        return grad, {}

    def transform(self, directions: Tensor, slots: list[Slot]) -> Update:
        count, height, width = self.shape
        grads = directions.view(len(slots), count, height, width)
        state = {
            name: torch.cat([slot.state[name] for slot in slots]).view(len(slots), *shape)
            for name, shape in (("row_var", (count, height, 1)), ("col_var", (count, 1, width)))
        }
        hp = _stacked_settings(slots)
        state = adafactor.second_moments(grads, state, hp)
        row_roots, column_roots = adafactor.factored_roots(state, hp)
        floors = torch.zeros_like(hp["lr"]) + adafactor.floor(hp, grads.dtype)

        columns = min(triton.next_power_of_2(width), 256)
        rows, all_rows = TILE // columns, len(directions) * height
        _divide_by_roots(
            triton.cdiv(all_rows, rows) * triton.cdiv(width, columns),
            *(directions, row_roots.contiguous(), column_roots.contiguous(), floors),
            *(all_rows, count * height, height, width, rows, columns),
        )
        return directions, state


def _stacked_settings(slots: list[Slot]) -> Hyperparameters:
    """Each number with an entry for each slot, shaped to broadcast over its matrices."""
    mirror = slots[0].mirror
    shared = all(slot.mirror is mirror for slot in slots)
    vectors = mirror.vector if shared else torch.stack([slot.mirror.vector for slot in slots])
    cells = vectors.float().expand(len(slots), -1).T.contiguous()[..., None, None, None].unbind()
    steps = torch.cat([slot.state[STEP] for slot in slots]).float().view(-1, 1, 1, 1)
    return arrange(list(cells), mirror.positions, mirror.constants) | {"t": steps}
