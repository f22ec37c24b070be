"""Finishing whole-tensor reductions in a fixed order: no atomics, so the same bits on every run."""

import triton
import triton.language as tl
from torch import Tensor

from static_optim.program.graph import Node
from static_optim_backends.cuda.codegen import neutral
from static_optim_backends.cuda.device_functions import combined, reduced
from static_optim_backends.cuda.launch import Kernel


@Kernel
@triton.jit(do_not_specialize=["tensors", "blocks"])
def _finish(
    bounds: tl.tensor,
    partials: tl.tensor,
    totals: tl.tensor,
    tensors: tl.tensor,
    blocks: tl.tensor,
    OP: tl.constexpr,
    NEUTRAL: tl.constexpr,
) -> None:
    row, tensor = tl.program_id(0) // tensors, tl.program_id(0) % tensors
    position, end = tl.load(bounds + tensor), tl.load(bounds + tensor + 1)
    total = tl.full((4096,), NEUTRAL, totals.dtype.element_ty)
    while position < end:
        own = position + tl.arange(0, 4096)
        total = combined(total, tl.load(partials + row * blocks + own, own < end, NEUTRAL), OP)
        position += 4096
    tl.store(totals + row * tensors + tensor, reduced(total, OP, 0))


def finish(node: Node, bounds: Tensor, partials: Tensor, totals: Tensor) -> None:
    """Reduce, as `node` does, each tensor's stretch of each row of `partials` into `totals`."""
    sizes, name = (totals.shape[1], partials.shape[1]), node.op.overloadpacket.__name__
    _finish(totals.numel(), bounds, partials, totals, *sizes, name, neutral(node), warps=16)
