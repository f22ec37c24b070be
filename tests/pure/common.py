"""The pure function beside its class, on one model."""

import copy

import torch
from torch import nn

import static_optim
from static_optim_checks import exported_optimizers
from tests.support import MATRICES_ONLY

FACTORIES = exported_optimizers()
REFUSED = ("Hadron", "KFAC")
NAMES = [name for name in FACTORIES if name not in REFUSED]
# What brings optional state and periodic work into a few steps
BUSY = {"SGD": dict(momentum=0.9), "SOAP": dict(precondition_frequency=2)}


def network(bias=True):
    torch.manual_seed(0)
    layers = [nn.Linear(8, 8, bias=bias) for _ in range(2)]
    return nn.Sequential(nn.Embedding(12, 8), *layers, nn.Linear(8, 12, bias=bias))


def weights(model):
    return {name: param.detach().clone() for name, param in model.named_parameters()}


def gradients(params, seed):
    generator = torch.Generator().manual_seed(seed)
    return {k: torch.randn(x.shape, generator=generator).to(x.dtype) for k, x in params.items()}


def pair(name, dtype=torch.float32, make=static_optim.functional, **arguments):
    """A model, the class on it, and the function with the same arguments."""
    model, factory = network(bias=name not in MATRICES_ONLY).to(dtype), FACTORIES[name]
    arguments = {"lr": 0.02, **factory.keywords, **BUSY.get(name, {}), **arguments}
    if name == "Hybrid":
        return model, factory.func(model, **arguments), make(factory.func, model=model, **arguments)
    optimizer = factory.func(model.named_parameters(), **arguments)
    return model, optimizer, make(factory.func, **arguments)


def step_class(model, optimizer, grads):
    for name, param in model.named_parameters():
        param.grad = copy.deepcopy(grads.get(name))
    optimizer.step()


def assert_same(model, optimizer, params, state, **tolerances):
    expected = {name: dict(optimizer.state[param]) for name, param in model.named_parameters()}
    tolerances = dict(rtol=1e-4, atol=1e-5, equal_nan=True) | tolerances
    torch.testing.assert_close(params, weights(model), **tolerances)
    torch.testing.assert_close(state["params"], expected, **tolerances)
    for counter in ("global_step", "skipped_steps"):
        assert state[counter] == getattr(optimizer, counter)
