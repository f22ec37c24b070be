"""Everything that the file of an algorithm imports."""

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from static_optim.engine.slots import Tensors, Update
from static_optim.hyperparameters import Hyperparameters
from static_optim.optimizer import Group, Optimizer
from static_optim.options import Options
from static_optim.ranges import DECAY_RATE, FINITE, FRACTION, NON_NEGATIVE, POSITIVE, Range
from static_optim.state import State

__all__ = [
    "DECAY_RATE",
    "FINITE",
    "FRACTION",
    "NON_NEGATIVE",
    "POSITIVE",
    "Group",
    "Hyperparameters",
    "Optimizer",
    "Options",
    "ParamsT",
    "Range",
    "State",
    "Tensors",
    "Unpack",
    "Update",
]
