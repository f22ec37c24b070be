"""A small network with every kind of parameter, and ways to train and compare it."""

import pytest
import torch
from torch import nn

from static_optim import KFAC, Hadron

both = pytest.mark.parametrize("algorithm", [KFAC, Hadron])


def network(dtype=torch.float64, inplace=False):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(2, 4, 2),
        nn.ReLU(inplace),
        nn.Flatten(2),
        nn.Linear(9, 5),  # on a sequence, where its output is a view
        nn.ReLU(inplace),
        nn.Flatten(),
        nn.LayerNorm(20),
        nn.Linear(20, 3, bias=False),
    ).to(dtype)


def batch(step, dtype=torch.float64, shape=(8, 2, 4, 4)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(step)).to(dtype)


def loss_of(model, inputs):
    return (model(inputs) - 1).square().mean()


def train(model, optimizer, steps, start=0, shape=(8, 2, 4, 4)):
    like = next(model.parameters())
    for step in range(start, start + steps):
        optimizer.zero_grad()
        loss_of(model, batch(step, shape=shape).to(like)).backward()
        optimizer.step()


def snapshot(optimizer, names=None):
    """Copies of the parameters and their state, or only of the state called `names`."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return {
        (index, name): tensor.detach().cpu().clone()
        for index, param in enumerate(params)
        for name, tensor in {"param": param, **optimizer.state[param]}.items()
        if names is None or name in names
    }


FACTORS = ("input_factor", "output_factor")


def assert_same_run(ours, theirs, tolerance=1e-7):
    """Equal weights and factors. Eigenvectors are not unique, so they are left out."""
    names = ("param", *FACTORS)
    torch.testing.assert_close(
        snapshot(ours, names), snapshot(theirs, names), rtol=tolerance, atol=tolerance
    )


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def plain_run(algorithm, steps=3, dtype=torch.float64, **settings):
    model = network(dtype)
    optimizer = algorithm(model, **settings)
    train(model, optimizer, steps)
    return optimizer
