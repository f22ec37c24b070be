"""The step as a pure function."""

from static_optim.pure.function import Functional, functional

__all__ = ["Functional", "functional"]
