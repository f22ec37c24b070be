"""A seeded property test: the eager, compiled and Triton paths take the same steps."""

import random

import pytest
import torch
from torch import nn

from static_optim_checks.catalogue import exported_optimizers
from tests.rules.examples import WATCHING
from tests.support import (
    DEVICE,
    MATRICES_ONLY,
    PATHS,
    on_path,
    random_tensors,
    relative_error,
    through_a_file,
)

# The rest take a model or have matrices that no kernel serves; their own tests compare paths.
NAMES = sorted(exported_optimizers().keys() - {"Adafactor", "Hadron", "Hybrid", "KFAC"})
FLAGS = {
    "Adam": dict(amsgrad=True, weight_decay=0.1),
    "Lamb": dict(weight_decay=0.1, eps_inside_sqrt=True),
    "Muon": dict(nesterov=False),
    "NAdam": dict(weight_decay=0.1, decoupled_weight_decay=True),
    "Prodigy": dict(decouple=False, weight_decay=0.1, slice_p=2),
    "RAdam": dict(betas=(0.8, 0.6)),
    "RMSprop": dict(momentum=0.5, centered=True),
    "SGD": dict(momentum=0.9, nesterov=True),
    "Sinkhorn": dict(nesterov=False, steps=3),
}


def contiguous(tensor):
    return tensor.contiguous()


def reversed_order(tensor):
    axes = list(range(tensor.ndim))[::-1]
    return tensor.permute(axes).contiguous().permute(axes)


def offset_by_one(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def draw(seed):
    rng, name = random.Random(seed), NAMES[seed % len(NAMES)]
    matrices = name in (*MATRICES_ONLY, "SOAP")
    layouts = [contiguous, reversed_order, offset_by_one]
    if matrices:
        shapes = [(rng.randint(3, 9), rng.randint(20, 40))]
    else:
        shapes = [(rng.choice([2048, 2056, 2049]),)]
        shapes.append(tuple(rng.randint(1, 8) for _ in range(rng.randint(0, 4))))
    settings = dict(lr=rng.choice([0.01, 0.1]), maximize=rng.random() < 0.5)
    settings |= dict(max_grad_norm=rng.choice([None, 5.0]), skip_nonfinite=rng.random() < 0.3)
    settings |= WATCHING if (seed + seed // len(NAMES)) % 2 else {}
    return dict(
        name=name,
        shapes=shapes,
        dtype=rng.choice([torch.float32, torch.bfloat16, torch.float16]),
        weight_layouts=[rng.choice(layouts[:: 2 if matrices else 1]) for _ in shapes],
        grad_layouts=[rng.choice(layouts) for _ in shapes],
        settings=settings | (FLAGS.get(name, {}) if rng.random() < 0.5 else {}),
        save_point=rng.randint(0, 2),
    )


def movement(path, name, shapes, dtype, weight_layouts, grad_layouts, settings, save_point):
    starts = random_tensors(shapes, 99, dtype)
    params = [nn.Parameter(lay(t.clone())) for lay, t in zip(weight_layouts, starts, strict=True)]
    optimizer, step = on_path(path, exported_optimizers()[name], params, **settings)
    for index in range(3):
        if index == save_point:
            saved = through_a_file(optimizer.state_dict())
            for held in optimizer.state.values():
                for tensor in held.values():
                    tensor.fill_(7)
            optimizer.load_state_dict(saved)
        grads = random_tensors(shapes, index, dtype)
        for param, lay, grad in zip(params, grad_layouts, grads, strict=True):
            param.grad = lay(grad)
        step()
    ends = [p.detach().double() + optimizer.state[p].get("residual", 0) for p in params]
    moved = torch.cat([(end - start).flatten() for end, start in zip(ends, starts, strict=True)])
    if "statistics" not in settings:
        return [moved]
    pairs = zip(params, starts, strict=True)
    averages = torch.cat([(optimizer.state[p]["ema"] - start).flatten() for p, start in pairs])
    return [moved, averages, *optimizer.statistics().values()]


@pytest.mark.parametrize("seed", range(len(NAMES) * (6 if DEVICE == "cuda" else 1)))
def test_the_paths_agree(seed):
    case = draw(seed)
    eager, *others = (movement(path, **case) for path in PATHS)
    tolerance = 3e-2 if case["name"] in MATRICES_ONLY else 1e-4  # bfloat16 inside
    for other in others:
        assert max(map(relative_error, other, eager)) < tolerance, case
