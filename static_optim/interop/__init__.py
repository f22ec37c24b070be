"""Other libraries' checkpoints. Importing this package teaches the algorithms to read them."""

from static_optim.interop import checkpoints

__all__ = ["checkpoints"]
