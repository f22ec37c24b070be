"""The matrix product that every algorithm uses."""

import torch
from torch import Tensor


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in the operands' own dtype.

    Cerebras's tracer casts `@`, `mm` and `addmm` to half precision, but not this spelling.
    """
    return torch.ops.aten.matmul(left, right)
