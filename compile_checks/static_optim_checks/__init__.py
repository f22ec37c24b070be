"""Check that an optimizer is static on torch.compile, XLA and Cerebras."""

from .backends import MissingBackendError, installed_backends
from .catalogue import exported_optimizers
from .findings import Finding, Kind, Location
from .report import Cost, Report
from .validator import assert_static, check
from .workload import Workload

__all__ = [
    "Cost",
    "Finding",
    "Kind",
    "Location",
    "MissingBackendError",
    "Report",
    "Workload",
    "assert_static",
    "check",
    "exported_optimizers",
    "installed_backends",
]
