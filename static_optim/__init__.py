"""PyTorch optimizers for compilers that need a static graph."""

from static_optim.algorithms.adam import Adam, AdamW
from static_optim.algorithms.asgd import ASGD
from static_optim.algorithms.lamb import Lamb
from static_optim.algorithms.muon import Muon
from static_optim.algorithms.sgd import SGD
from static_optim.algorithms.sinkhorn import Sinkhorn
from static_optim.algorithms.sophia import SophiaG
from static_optim.optimizer import Optimizer

__all__ = ["ASGD", "SGD", "Adam", "AdamW", "Lamb", "Muon", "Optimizer", "Sinkhorn", "SophiaG"]
