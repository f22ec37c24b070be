"""Everything that the file of an algorithm needs. `docs/custom.md` shows how they fit together."""

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from static_optim.options import Options
from static_optim.rules.algorithm import (
    Direction,
    Group,
    Hyperparameters,
    Part,
    Tensors,
    Update,
    arguments,
)
from static_optim.rules.direction import cautious, cautious_decay
from static_optim.rules.eigenbasis import (
    exact_eigenbasis,
    rotate,
    track_eigenbasis,
    track_eigenvectors,
)
from static_optim.rules.matrices import balance, orthogonalize
from static_optim.rules.parts import decoupled_decay, l2_penalty, momentum, moving_average, wrap
from static_optim.rules.primitives import every, matmul, random_bits, total
from static_optim.rules.ranges import (
    DECAY_RATE,
    FINITE,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    Range,
    check_count,
)
from static_optim.rules.state import MOMENT, SECOND_MOMENT, State
from static_optim.runtime.averaging import AveragingOptimizer
from static_optim.runtime.optimizer import Optimizer

__all__ = [
    "DECAY_RATE",
    "FINITE",
    "FRACTION",
    "MOMENT",
    "NON_NEGATIVE",
    "POSITIVE",
    "SECOND_MOMENT",
    "AveragingOptimizer",
    "Direction",
    "Group",
    "Hyperparameters",
    "Optimizer",
    "Options",
    "ParamsT",
    "Part",
    "Range",
    "State",
    "Tensors",
    "Unpack",
    "Update",
    "arguments",
    "balance",
    "cautious",
    "cautious_decay",
    "check_count",
    "decoupled_decay",
    "every",
    "exact_eigenbasis",
    "l2_penalty",
    "matmul",
    "momentum",
    "moving_average",
    "orthogonalize",
    "random_bits",
    "rotate",
    "total",
    "track_eigenbasis",
    "track_eigenvectors",
    "wrap",
]
