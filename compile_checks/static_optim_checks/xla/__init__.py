"""The probe for torch_xla."""

from .probe import probe

__all__ = ["probe"]
