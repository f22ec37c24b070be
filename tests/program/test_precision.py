"""Half-precision weights, half-size state, loss scaling and clipping."""

import pytest
import torch
from torch import nn

from static_optim import SGD, AdamW, Lamb, Sinkhorn
from static_optim.rules.precision import round_to_nearest
from tests.support import (
    DEVICE,
    PATHS,
    assert_identical,
    on_path,
    parameters,
    relative_error,
    set_gradients,
    snapshot,
)

HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", HALVES)
def test_arithmetic_rounding_equals_a_cast(dtype):
    generator = torch.Generator().manual_seed(0)
    exponents = torch.randint(-30, 14, (100_000,), generator=generator)
    values = torch.randn(100_000, generator=generator) * 2.0**exponents
    rounded, cast = round_to_nearest(values, dtype), values.to(dtype).float()
    assert_identical(rounded.to(dtype).float(), rounded)
    assert_identical((rounded - values).abs(), (cast - values).abs())  # ties may go either way
    extremes = torch.tensor([0, 3e38, torch.inf, -torch.inf, torch.nan])
    assert_identical(round_to_nearest(extremes, dtype).to(dtype), extremes.to(dtype))


@pytest.mark.parametrize(
    ("path", "dtype", "state_dtype"),
    [
        ("eager", torch.bfloat16, None),
        ("eager", torch.float16, None),
        ("eager", torch.bfloat16, torch.bfloat16),
        ("inductor", torch.bfloat16, None),
        ("triton", torch.bfloat16, None),
    ],
)
def test_small_updates_are_not_rounded_away(path, dtype, state_dtype):
    steps = 60 if path == "triton" and DEVICE == "cpu" else 1000  # the interpreter is slow
    param = nn.Parameter(torch.ones(4096 if steps == 1000 else 8, dtype=dtype, device=DEVICE))
    param.grad = torch.ones_like(param)
    _, step = on_path(path, SGD, [param], lr=1e-4, state_dtype=state_dtype)
    for _ in range(steps):
        step()
    assert float(param.detach().float().mean()) == pytest.approx(1 - steps * 1e-4, abs=0.004)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", HALVES)
def test_a_half_weight_and_its_residual_are_the_float32_weight(path, dtype):
    halves = parameters(dtype=dtype)
    singles = [nn.Parameter(param.detach().float()) for param in halves]
    optimizer, step = on_path(path, Lamb, halves, lr=0.01)
    reference = Lamb(singles, lr=0.01, backend="plain")
    for seed in range(3):
        set_gradients(halves, seed)
        for half, single in zip(halves, singles, strict=True):
            single.grad = half.grad.float()
        step()
        reference.step()
    for half, single in zip(halves, singles, strict=True):
        torch.testing.assert_close(half.float() + optimizer.state[half]["residual"], single)
        assert optimizer.state[half]["exp_avg_sq"].dtype == torch.float32


@pytest.mark.parametrize("beta2", [0.999, 0.9999])
def test_betas_are_not_rounded_under_a_bfloat16_default(beta2):
    torch.set_default_dtype(torch.bfloat16)
    try:
        param = nn.Parameter(torch.ones(4, device=DEVICE))
        optimizer = AdamW([param], betas=(0.9, beta2))
        param.grad = torch.ones_like(param)
        for _ in range(300):
            optimizer.step()
    finally:
        torch.set_default_dtype(torch.float32)
    assert optimizer.global_step == 300
    assert float(optimizer.state[param]["exp_avg_sq"][0]) == pytest.approx(1 - beta2**300, rel=2e-5)


def test_half_size_state_still_decays_slowly():
    """Rounded to the nearest, 0.999 times a bfloat16 number is that number."""
    (param,) = parameters([(64,)], torch.bfloat16)
    optimizer = AdamW([param], state_dtype=torch.bfloat16)
    square = optimizer.state[param]["exp_avg_sq"].copy_(torch.linspace(1, 2, 64))
    expected, generator_state = square.double() * 0.999**500, torch.get_rng_state()
    param.grad = torch.zeros_like(param)
    for _ in range(500):
        optimizer.step()
    assert square.dtype == torch.bfloat16
    assert relative_error(square, expected) < 0.02
    assert torch.equal(torch.get_rng_state(), generator_state)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, 12),
        (dict(compensate=False), 8),
        (dict(state_dtype=torch.bfloat16), 6),
        (dict(state_dtype=torch.bfloat16, compensate=False), 4),
    ],
)
def test_bytes_of_state_for_each_weight(options, size):
    (param,) = parameters([(10,)], torch.bfloat16)
    state = AdamW([param], **options).state[param]
    assert sum(tensor.nbytes for key, tensor in state.items() if key != "step") == 10 * size


@pytest.mark.parametrize("path", PATHS)
def test_clipping_equals_torchs(path):
    ours, theirs = parameters(), parameters()
    optimizer, step = on_path(path, SGD, [{"params": [p]} for p in ours], lr=0.1, max_grad_norm=2)
    reference = torch.optim.SGD(theirs, lr=0.1)
    for seed, scale in enumerate([1, 0.01, 100]):
        set_gradients(ours, seed, scale)
        set_gradients(theirs, seed, scale)
        norm = nn.utils.clip_grad_norm_(theirs, 2)
        step()
        reference.step()
        torch.testing.assert_close(optimizer.grad_norm[0], norm)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize(
    ("path", "algorithm", "settings"),
    [("eager", Lamb, {}), ("triton", Lamb, {}), ("triton", Sinkhorn, dict(steps=1))],
)
def test_an_overflow_under_a_grad_scaler_changes_nothing(path, algorithm, settings, unscale_first):
    params, twins = parameters([(5, 8)]), parameters([(5, 8)])
    optimizer, reference = (on_path(path, algorithm, p, **settings)[0] for p in (params, twins))
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1024)
    for seed in range(4):
        set_gradients(params, seed, float(scaler.scale(torch.ones((), device=DEVICE))))
        if seed in (0, 3):
            params[0].grad[0, 0] = torch.inf
        else:
            set_gradients(twins, seed)
            reference.step()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert_identical(snapshot(optimizer), snapshot(reference))
    assert (optimizer.skipped_steps, scaler.get_scale()) == (2, 256)
