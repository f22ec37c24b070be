"""Pieces of an update that many rules share."""

import torch
from torch import Tensor

from static_optim.rules.algorithm import Hyperparameters


def l2_penalty(param: Tensor, hp: Hyperparameters) -> Tensor:
    """What coupled weight decay adds to the gradient: without decay 0, at infinite weights too."""
    return torch.where(hp["weight_decay"] == 0, 0.0, hp["weight_decay"] * param)
