"""Twin runs, one on shards and one on whole tensors in a single process."""

import functools
import math
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import static_optim
from static_optim.algorithms import exported

# K-FAC and Hadron need whole layers, and Hybrid needs a model.
RULES = [name for name in exported() if name not in ("KFAC", "Hadron", "Hybrid")]
SETTINGS = {
    "SGD": dict(momentum=0.9),
    "SophiaG": dict(bs=4, hessian_interval=2),
    "Muon": dict(stacked=False),
    "NorMuon": dict(stacked=False),
    "Prodigy": dict(lr=1.0, d0=0.02),
    "SOAP": dict(stacked=False),
    "Sinkhorn": dict(steps=3, tau=0.05),
}

# For each number of ranks: the mesh, and the placements of a matrix
LAYOUTS = {
    2: [((2,), [Shard(0)]), ((2,), [Shard(1)])],
    4: [
        ((4,), [Shard(0)]),
        ((2, 2), [Shard(0), Shard(1)]),
        ((2, 2), [Replicate(), Shard(1)]),
        ((2, 2), [Shard(0), Shard(0)]),
    ],
}


def build(name, params, **settings):
    algorithm = getattr(static_optim, name) if isinstance(name, str) else name
    return algorithm(params, **{"lr": 0.02} | SETTINGS.get(name, {}) | settings)


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[: len(shape)])


def shard(tensor, layout):
    """Without communication: every rank has the same `tensor`. A layout of None leaves it whole."""
    if layout is None:
        return tensor.clone()
    shape, placements = layout
    return distribute_tensor(tensor.clone(), mesh_of(*shape), placements, src_data_rank=None)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class Twins:
    """The same parameters twice, each with an optimizer. `specs` holds (shape, layout) pairs."""

    def __init__(self, name, specs, dtype=torch.float32, **settings):
        self.generator, self.specs, self.dtype = torch.Generator().manual_seed(0), specs, dtype
        values = [self.draw(shape) for shape, _ in specs]
        self.single = [nn.Parameter(value.clone()) for value in values]
        self.sharded = [
            nn.Parameter(shard(value, spec[1])) for value, spec in zip(values, specs, strict=True)
        ]
        self.optimizer = build(name, self.sharded, **settings)
        self.reference = build(name, self.single, **settings | dict(backend="plain"))

    def draw(self, shape):
        """Rows grow a hundredfold from first to last, so that no shard resembles another."""
        growth = torch.logspace(-2, 0, shape[0]).reshape(-1, *[1] * (len(shape) - 1))
        return (torch.randn(shape, generator=self.generator) * growth).to(self.dtype)

    def set_gradients(self, edit=lambda index, grad: grad):
        for index, (shape, layout) in enumerate(self.specs):
            grad = edit(index, self.draw(shape))
            self.single[index].grad = grad
            self.sharded[index].grad = None if grad is None else shard(grad, layout)

    def train(self, steps=3, step=None):
        for _ in range(steps):
            self.set_gradients()
            (step or self.optimizer.step)()
            self.reference.step()
        return self

    def assert_agree(self, **tolerances):
        assert_same_run(self.optimizer, self.reference, **tolerances)


def assert_same_run(optimizer, reference, **tolerances):
    """Compares each rank's own part with the same part of the reference, replicas included."""
    tolerances = tolerances or dict(rtol=1e-4, atol=1e-6)
    actual, expected = _tensors(optimizer), _tensors(reference)
    assert actual.keys() == expected.keys()
    for key, tensor in actual.items():
        wanted = expected[key]
        if isinstance(tensor, DTensor):
            spread = tensor.device_mesh, tensor.placements
            if not isinstance(wanted, DTensor):
                wanted = distribute_tensor(wanted.clone(), *spread, src_data_rank=None)
            tensor, wanted = tensor.to_local(), wanted.to_local()
        torch.testing.assert_close(tensor, wanted, **tolerances, msg=f"{key}: {{}}".format)


def _tensors(optimizer):
    tensors = {"steps": optimizer.global_step, "skipped": optimizer.skipped_steps}
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for index, param in enumerate(params):
        tensors |= {(index, name): value for name, value in optimizer.state[param].items()}
        tensors[index, "weight"] = param.detach()
        if (residual := tensors.pop((index, "residual"), None)) is not None:
            tensors[index, "weight"] = param.detach().float() + residual  # it may round either way
    return tensors


@contextmanager
def collectives():
    """Yields a list that ends up with the name and element count of each that gloo ran."""
    seen = []
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        yield seen
    for event in profile.function_events:
        if event.name.startswith("gloo:"):
            seen.append((event.name.removeprefix("gloo:"), math.prod(event.input_shapes[0])))
