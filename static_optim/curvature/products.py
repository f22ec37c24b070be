"""The matrix products of the curvature code, and their precision."""

import torch
from torch import Tensor

from static_optim.linalg.products import matmul

# Under this many multiplications a float32 product takes a GPU about as long as its launch.
LARGE = 2**28


def exact_product(left: Tensor, right: Tensor) -> Tensor:
    """The product in the operands' own dtype, even inside `torch.autocast`."""
    kind = left.device.type
    if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
        with torch.autocast(kind, enabled=False):
            return matmul(left, right)
    return matmul(left, right)


def fast_product(left: Tensor, right: Tensor) -> Tensor:
    """The same, but in TF32 if it is large and runs eagerly on CUDA, as convolutions are."""
    if torch.compiler.is_compiling() or not left.is_cuda or left.numel() * right.shape[-1] < LARGE:
        return exact_product(left, right)
    # torch has no switch for a single product. Since 2.9 it forbids mixing its two global ones.
    settings = torch.backends.cuda.matmul
    modern = hasattr(torch.backends, "fp32_precision")
    name, fast = ("fp32_precision", "tf32") if modern else ("allow_tf32", True)
    before = getattr(settings, name)
    setattr(settings, name, fast)
    try:
        return exact_product(left, right)
    finally:
        setattr(settings, name, before)
