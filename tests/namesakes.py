"""Drives one of our optimizers and its namesake in another library through the same steps."""

import pytest
import torch

SHAPES = [(5, 7), (6,), (), (2, 3, 4)]
_SETTINGS = {
    "Adadelta": [{"lr": 0.7, "rho": 0.8, "eps": 1e-4, "weight_decay": 0.1, "maximize": True}],
    "Adafactor": [
        {"lr": 0.5, "beta2_decay": -0.6, "eps": (1e-2, 2.0), "d": 1.1, "weight_decay": 0.1},
        {"maximize": True},
    ],
    "Adagrad": [{"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}],
    "Adam": [{"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}],
    "AdamW": [{"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}],
    "Adamax": [{"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1, "maximize": True}],
    "ASGD": [{"lambd": 0.1, "t0": 2, "weight_decay": 0.1}],
    "NAdam": [
        {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1, "momentum_decay": 0.5},
        {"weight_decay": 0.1, "decoupled_weight_decay": True},
    ],
    "RAdam": [
        {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1},
        {"betas": (0.8, 0.6), "weight_decay": 0.1, "decoupled_weight_decay": True},
        {"betas": (0.0, 0.0)},
    ],
    "RMSprop": [
        {"alpha": 0.9, "eps": 1e-3, "weight_decay": 0.1, "momentum": 0.8, "centered": True}
    ],
    "Rprop": [{"etas": (0.3, 1.7), "step_sizes": (2e-3, 3e-2), "maximize": True}],
    "SGD": [{"momentum": 0.9, "dampening": 0.3}, {"momentum": 0.9, "nesterov": True}],
}
CASES = [
    pytest.param(name, settings, id=f"{name}-{index}")
    for name, variations in _SETTINGS.items()
    for index, settings in enumerate([{}, *variations])
]


def parameters(dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=generator, dtype=dtype).requires_grad_() for s in shapes]


def build(library, name, settings, dtype=torch.float32, shapes=SHAPES):
    first, *others = parameters(dtype, shapes)
    return getattr(library, name)([{"params": [first]}, {"params": others}], **settings)


def weights(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps, gradient_scale=1.0, steady_steps=0):
    """The second group's rate falls. Its first parameter sits out every third step."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for index, param in enumerate(weights(optimizer)):
            grad = gradient_scale * torch.randn(param.shape, generator=generator, dtype=param.dtype)
            param.grad = None if index == 1 and step % 3 == 0 else grad
        if step >= steady_steps:
            optimizer.param_groups[1]["lr"] *= 0.95
        optimizer.step()


def copy_weights(source, target):
    with torch.no_grad():
        for old, new in zip(weights(source), weights(target), strict=True):
            new.copy_(old)


def assert_same(ours, theirs):
    # In float64 the limit is torch's, which keeps scalars such as NAdam's product in float32.
    tolerance = 1e-8 if weights(ours)[0].dtype == torch.float64 else 2e-6
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=tolerance, atol=tolerance)
