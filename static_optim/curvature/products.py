"""The matrix products of the curvature code, and their precision."""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from static_optim.linalg.products import matmul

# Under this many multiplications a float32 product takes a GPU about as long as its launch.
LARGE = 2**28

_switching = threading.Lock()  # each GPU's backward pass has its own thread


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """For a backward pass or a step that is run, or compiled, inside `torch.autocast`."""
    if device.type in ("cpu", "cuda"):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def fast_product(left: Tensor, right: Tensor) -> Tensor:
    """The product, in TF32 like torch's convolutions if it is large and runs eagerly on CUDA."""
    if torch.compiler.is_compiling() or not left.is_cuda or left.numel() * right.shape[-1] < LARGE:
        return matmul(left, right)
    # torch has no switch for a single product. Since 2.9 it forbids mixing its two global ones.
    settings = torch.backends.cuda.matmul
    modern = hasattr(torch.backends, "fp32_precision")
    name, fast = ("fp32_precision", "tf32") if modern else ("allow_tf32", True)
    with _switching:
        before = getattr(settings, name)
        setattr(settings, name, fast)
        try:
            return matmul(left, right)
        finally:
            setattr(settings, name, before)
