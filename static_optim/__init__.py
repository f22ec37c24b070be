"""PyTorch optimizers for compilers that need a static graph."""

from static_optim import interop, schedules  # noqa: F401 (interop registers its translators)
from static_optim.algorithms import (
    ASGD,
    KFAC,
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Hadron,
    Hybrid,
    Lamb,
    Lion,
    Muon,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
    Sinkhorn,
    SophiaG,
)
from static_optim.config import from_config
from static_optim.runtime.optimizer import Optimizer

__all__ = [
    "ASGD",
    "KFAC",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Hadron",
    "Hybrid",
    "Lamb",
    "Lion",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
    "Sinkhorn",
    "SophiaG",
    "from_config",
    "schedules",
]
