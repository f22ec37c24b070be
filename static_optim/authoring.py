"""Everything that the file of an algorithm imports."""

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from static_optim.options import Options
from static_optim.rules.algorithm import Group, Hyperparameters, Tensors, Update
from static_optim.rules.ranges import DECAY_RATE, FINITE, FRACTION, NON_NEGATIVE, POSITIVE, Range
from static_optim.rules.state import State
from static_optim.runtime.optimizer import Optimizer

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
