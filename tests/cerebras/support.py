"""A small training job for Cerebras's backends."""

import functools
import re

import cerebras.pytorch as cstorch
import pytest
import torch
import torch._dynamo  # every optimizer imports it; once here spares each forked process

from static_optim_backends.cerebras import for_cerebras
from static_optim_checks import exported_optimizers
from static_optim_checks.cerebras.isolation import isolated
from static_optim_checks.workload import small_network

# Settings that bring an optimizer's optional and periodic work into a run of a few steps.
BUSY = {
    "SGD": {"momentum": 0.9, "nesterov": True},
    "Adam": {"amsgrad": True},
    "RMSprop": {"momentum": 0.9, "centered": True},
    "KFAC": {"TCov": 2, "sweeps": 1},
    "Hadron": {"TCov": 2, "sweeps": 1, "srm_gamma": 0.5},
}
MATRICES_ONLY = ("Muon", "NorMuon", "Sinkhorn")
FACTORIES = exported_optimizers()

every_optimizer = pytest.mark.parametrize("name", FACTORIES)


def in_own_process(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        isolated(functools.partial(test, *args, **kwargs))

    return run


def workload_for(name):
    return small_network(bias=name not in MATRICES_ONLY)


def build(name, model, static=True, **settings):
    """As ModelZoo does it: unnamed groups, one tagged and one empty, and then the model."""
    factory = FACTORIES[name]
    cls = for_cerebras(factory.func) if static else factory.func
    groups = [
        {"params": list(model[0].parameters()), "tags": {"first"}},
        {"params": list(model[2].parameters())},
        {"params": []},
    ]
    optimizer = cls(groups, **{"lr": 0.01, **factory.keywords, **BUSY.get(name, {}), **settings})
    if hasattr(optimizer, "attach"):
        optimizer.attach(model)
    return optimizer


def decays(optimizer):
    """Whether the optimizer has a weight decay that may be scheduled."""
    return "weight_decay" in optimizer.defaults and "Sinkhorn" not in type(optimizer).__name__


def batches(batch, steps):
    loader = cstorch.utils.data.DataLoader(list, [batch] * steps)
    return cstorch.utils.data.DataExecutor(loader, num_steps=steps)


def tensors_of(model_state, optimizer_state):
    """Every tensor that a run carries, by name, from two state dicts."""
    tensors = dict(model_state)
    for index, state in optimizer_state["state"].items():
        tensors |= {f"{index}.{key}": value for key, value in state.items()}
    group = optimizer_state["param_groups"][0]
    return tensors | {key: group[key] for key in ("global_step", "skipped_steps")}


def values(model, optimizer):
    tensors = tensors_of(model.state_dict(), optimizer.state_dict())
    return {name: tensor.clone() for name, tensor in tensors.items()}


def assert_same(actual, expected, **tolerances):
    torch.testing.assert_close(actual, expected, **(tolerances or {"rtol": 0, "atol": 0}))


def product_types(cirh):
    """The element type of each matrix product in a graph."""
    return re.findall(r"cirh\.(?:MatMul|DotGeneral) .* -> tensor<[\dx]*(\w+)>", cirh)
