"""Each algorithm against its formula and against torch.optim, on every path."""

import numpy as np
import pytest
import torch

import static_optim
from tests import formulas
from tests.support import (
    DEVICE,
    PATHS,
    on_path,
    parameters,
    random_tensors,
    relative_error,
    set_gradients,
)

CASES = [
    ("SGD", {}),
    ("SGD", dict(momentum=0.9, dampening=0.2, weight_decay=0.1)),
    ("SGD", dict(momentum=0.9, nesterov=True)),
    ("AdamW", {}),
    ("AdamW", dict(betas=(0.8, 0.5), eps=0.1, weight_decay=0.3, amsgrad=True)),
    ("ASGD", dict(lambd=0.5, alpha=0.6, weight_decay=0.1)),
    ("Lamb", dict(weight_decay=0.1)),
    (
        "Lamb",
        dict(eps=0.1, eps_inside_sqrt=True, bias_correction=False, max_coeff=2.5, min_coeff=2.2),
    ),
    ("SophiaG", dict(bs=256, hessian_interval=2)),
    ("Sinkhorn", dict(steps=5, tau=0.8)),
    ("Sinkhorn", dict(steps=1, nesterov=False, eps=0.1, correction=0.5)),
    ("Muon", dict(ns_steps=2, nesterov=False, adjust_lr_fn="match_rms_adamw")),
]
STEPS = 3


def train(step, params, steps=STEPS):
    for seed in range(steps):
        set_gradients(params, seed)
        step()


def as_numpy(tensor):
    return tensor.detach().double().cpu().numpy()


def gradients_of(index, params, steps=STEPS):
    shapes = [param.shape for param in params]
    return [as_numpy(random_tensors(shapes, seed)[index]) for seed in range(steps)]


def assert_follows_formula(name, settings, path, dtype, tolerance):
    params = parameters(dtype=dtype)
    starts = [as_numpy(param).copy() for param in params]
    train(on_path(path, getattr(static_optim, name), params, lr=0.1, **settings)[1], params)
    for index, (param, start) in enumerate(zip(params, starts, strict=True)):
        end = getattr(formulas, name.lower())(
            start, gradients_of(index, params), lr=0.1, **settings
        )
        assert relative_error(as_numpy(param) - start, end - start) < tolerance


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_follows_its_formula(name, settings, path):
    # These two hold their direction in bfloat16 on a GPU.
    in_bfloat16 = (name == "Sinkhorn" and path == "triton") or (
        name == "Muon" and (path == "triton" or DEVICE == "cuda")
    )
    assert_follows_formula(name, settings, path, torch.float32, 2e-2 if in_bfloat16 else 1e-5)


@pytest.mark.parametrize(("name", "settings"), [*CASES, ("Sinkhorn", {}), ("Muon", {})])
def test_keeps_float64_accuracy(name, settings):
    assert_follows_formula(name, settings, "eager", torch.float64, 1e-12)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", dict(momentum=0.9, dampening=0.2, weight_decay=0.1, maximize=True)),
        ("AdamW", dict(amsgrad=True, maximize=True)),
        ("ASGD", dict(lambd=0.1, t0=2, weight_decay=0.1)),
    ],
)
def test_equals_torch_with_a_schedule_and_an_idle_parameter(name, settings, path):
    ours, theirs = parameters([(5, 8), ()]), parameters([(5, 8), ()])
    optimizer, step = on_path(path, getattr(static_optim, name), ours, **settings)
    reference = getattr(torch.optim, name)(theirs, **settings)
    for seed in range(6):
        for each, params in ((optimizer, ours), (reference, theirs)):
            each.param_groups[0]["lr"] = 0.1 / (seed + 1)
            set_gradients(params, seed)
            if seed % 2:
                params[0].grad = None
        step()
        reference.step()
    torch.testing.assert_close(ours, theirs)
    for param, twin in zip(ours, theirs, strict=True):
        for key, value in reference.state[twin].items():
            mine = optimizer.state[param][key]
            torch.testing.assert_close(mine.float().reshape(value.shape), value.to(DEVICE))


def test_sgd_equals_torch_as_momentum_comes_and_goes():
    runs = []
    for library in (static_optim, torch.optim):
        runs.append(params := parameters())
        optimizer = library.SGD(params, lr=0.1)
        for seed, momentum in enumerate([0.0, 0.9, 0.5, 0.0, 0.8]):
            optimizer.param_groups[0]["momentum"] = momentum
            set_gradients(params, seed)
            optimizer.step()
    torch.testing.assert_close(*runs)


def test_asgd_evaluates_with_the_mean_of_its_later_iterates():
    (param, idle) = params = parameters()
    start, idle_start = as_numpy(param).copy(), idle.detach().clone()
    optimizer = static_optim.ASGD(params, lr=0.1, t0=2)
    train(optimizer.step, [param], steps=8)
    iterates = list(formulas.asgd_iterates(start, gradients_of(0, [param], 8), lr=0.1))
    with pytest.raises(KeyError), optimizer.averaged():
        assert relative_error(param, np.mean(iterates[3:], axis=0)) < 1e-6
        assert torch.equal(idle, idle_start)
        raise KeyError
    assert relative_error(param, iterates[-1]) < 1e-6


@pytest.mark.parametrize("path", ["eager", "triton"])
def test_lamb_trusts_fully_where_a_norm_is_zero(path):
    zero, still, ordinary = params = parameters([(4,), (4,), (4,)])
    zero.data.zero_()
    optimizer, step = on_path(path, static_optim.Lamb, params, betas=(0, 0))
    set_gradients(params, 0)
    still.grad.zero_()
    expected = [1, 1, float(ordinary.detach().norm()) / 2]
    step()
    assert [float(optimizer.state[p]["trust_ratio"]) for p in params] == pytest.approx(expected)


MUON_TOLERANCE = 3e-2 if DEVICE == "cuda" else 1e-5


@pytest.mark.parametrize(
    ("shape", "settings", "matrices"),
    [
        ((64, 32, 3, 3), {}, (1, 64, 288)),
        ((8, 4, 5), dict(stacked=False), (1, 8, 20)),
        ((4, 32, 16), dict(stacked=True), (4, 32, 16)),
        ((32, 16), dict(heads=4), (4, 8, 16)),
    ],
)
def test_muon_treats_a_tensor_as_its_matrices(shape, settings, matrices):
    (param,) = params = parameters([shape])
    start = as_numpy(param).reshape(matrices).copy()
    train(static_optim.Muon(params, lr=0.1, **settings).step, params)
    grads = np.stack(gradients_of(0, params)).reshape(STEPS, *matrices)
    end = np.stack([formulas.muon(start[i], grads[:, i], lr=0.1) for i in range(len(start))])
    assert relative_error(as_numpy(param).reshape(matrices) - start, end - start) < MUON_TOLERANCE


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has Muon from 2.9 on")
@pytest.mark.parametrize("settings", [{}, dict(nesterov=False, adjust_lr_fn="match_rms_adamw")])
def test_muon_matches_torch_to_bfloat16_accuracy(settings):
    shapes, moves = [(48, 16), (16, 64)], []
    for library in (static_optim, torch.optim):
        params = parameters(shapes)
        train(library.Muon(params, lr=0.1, **settings).step, params)
        moves.append([end - start for end, start in zip(params, parameters(shapes), strict=True)])
    assert max(map(relative_error, *moves)) < 3e-2
