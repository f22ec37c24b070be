"""Other libraries' checkpoints. Importing this package teaches the algorithms to read them."""

from static_optim.interop import checkpoints  # noqa: F401
from static_optim.interop.distributed import load_distributed
from static_optim.interop.returning import to_torch

__all__ = ["load_distributed", "to_torch"]
