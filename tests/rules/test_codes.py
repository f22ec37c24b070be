"""`state_dtype=torch.int8`, beside float32 state."""

import copy
import re

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code

from static_optim import ASGD, SGD, Adagrad, Adamax, AdamW, Lamb, Muon, Rprop
from static_optim.authoring import State
from static_optim.rules import codes
from static_optim_checks import exported_optimizers
from tests.rules.examples import with_rule
from tests.support import (
    DEVICE,
    assert_identical,
    compile_counted,
    parameters,
    random_tensors,
    relative_error,
    set_gradients,
    snapshot,
    through_a_file,
)

INT8 = dict(state_dtype=torch.int8)
SHAPES = [(), (0,), (5,), (33,), (4, 64), (37, 31), (3, 5, 2, 3)]


def train(optimizer, seeds, step=None, scale=1.0):
    params = optimizer.param_groups[0]["params"]
    for seed in seeds:
        set_gradients(params, seed, scale)
        (step or optimizer.step)()
    return optimizer


def flat(tensors):
    return torch.cat([tensor.detach().float().flatten() for tensor in tensors])


def decoded(optimizer, name, holds):
    states = [optimizer.state[param] for param in optimizer.param_groups[0]["params"]]
    return flat(
        codes.decode(holds, each[f"{name}_codes"], each[f"{name}_scales"]) for each in states
    )


# The format


def test_adamw_takes_three_and_an_eighth_bytes_a_weight():
    params = parameters([(64, 96), (1024,), (128, 16)], torch.bfloat16)
    optimizer = AdamW(params, **INT8)
    held = [t for state in optimizer.state.values() for key, t in state.items() if key != "step"]
    assert sum(tensor.nbytes for tensor in held) == 3.125 * len(flat(params))


def test_the_codes_mean_what_the_manual_says():
    optimizer = train(AdamW(params := parameters([(2, 32)]), betas=(0, 0), **INT8), [0])
    state, grad = optimizer.state[params[0]], params[0].grad
    scale = state["exp_avg_scales"].float()
    assert ((scale / grad.abs().amax(1, keepdim=True) - 1.004).abs() < 0.0041).all()
    x = grad / scale
    assert (state["exp_avg_codes"] - 254 * x / (1 + x.abs())).abs().max() < 1
    assert (state["exp_avg_sq_codes"] - 255 * x.abs()).abs().max() < 1


@pytest.mark.parametrize("holds", ["moment", "second moment", "magnitude"])
def test_rounding_is_unbiased_over_steps_and_over_elements(holds):
    block = torch.linspace(0.01, 1, 32) * (torch.arange(32) % 2 * 2 - 1 if holds == "moment" else 1)

    def rounded(values, step):
        word = codes.dither(values, torch.tensor(step), 0)
        like = torch.empty(len(values) // 32)
        return codes.decode(holds, *codes.encode(holds, values, like, word)).view(-1, 32)

    over_steps = torch.cat([rounded(block, step) for step in range(1500)])
    for samples in (over_steps, rounded(block.repeat(1500), 1)):
        assert (samples - block).abs().max() > 3e-3
        assert (samples.double().mean(0) - block).abs().max() < 5e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_residual_has_8_more_bits_and_never_moves_its_weight(dtype):
    exact = torch.randn(4096, generator=torch.Generator().manual_seed(0))
    exact = torch.cat([exact, torch.tensor([0, 1 - 1e-4, -1 - 1e-4, 1e-6, 2.0])])
    weight, residual = codes.split_residual(exact, dtype, torch.tensor(codes.NEAREST).int())
    assert_identical(weight, weight.to(dtype).float())
    error = (codes.with_residual(weight, residual, dtype) - exact).abs()
    assert (error <= exact.abs().clamp(min=2**-14) * torch.finfo(dtype).eps / 512).all()

    weights = torch.tensor([0, 1, -1, 2 - torch.finfo(dtype).eps, 0.3, torch.inf]).to(dtype).float()
    every_code = torch.arange(-128, 128, dtype=torch.int8)[:, None]
    for word in (0, 255):
        stale = codes.with_residual(weights, every_code, dtype)
        kept = codes.split_residual(stale, dtype, torch.tensor(word).int())[0].to(dtype).float()
        assert_identical(kept, weights.expand(256, -1))


def test_what_state_says_decides_how_it_is_stored():
    declared = {"silent": State(), "anchor": State("param"), "exact": State(holds="precise")}
    optimizer = with_rule(lambda p, g, s, hp: (p, {}), **declared)(params := parameters(), **INT8)
    dtypes = [optimizer.state[params[0]][name].dtype for name in declared]
    assert dtypes == [torch.bfloat16, torch.float32, torch.float32]
    for algorithm, name in ((ASGD, "ax"), (Rprop, "step_size")):
        assert algorithm(params, **INT8).state[params[0]][name].dtype == torch.float32
    start = decoded(Adagrad(params, initial_accumulator_value=0.1, **INT8), "sum", "second moment")
    assert start.tolist() == pytest.approx([0.1] * len(start), rel=5e-3)
    with pytest.raises(ValueError, match="holds must be one of"):
        State(holds="square")


# Training


@pytest.mark.filterwarnings("ignore:SophiaG has no")
@pytest.mark.parametrize("name", exported_optimizers())
def test_every_optimizer_moves_as_it_does_with_float32_state(name):
    moves = []
    for options in ({}, INT8):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Linear(9, 40, bias=False), nn.Tanh(), nn.Linear(40, 24, bias=False)
        )
        start, generator_state = flat(model.to(DEVICE).parameters()), torch.get_rng_state()
        subject = model if name in ("Hadron", "Hybrid", "KFAC") else model.parameters()
        options = options | ({"momentum": 0.9} if name == "SGD" else {})
        optimizer = exported_optimizers()[name](subject, lr=1e-3, **options)
        for seed in range(8):
            inputs, targets = random_tensors([(64, 9), (64, 24)], seed)
            (model(inputs) - targets).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        moves.append(flat(model.parameters()) - start)
    assert_identical(torch.get_rng_state(), generator_state)
    # A sign or an orthogonalisation magnifies what is near 0.
    limit = 0.15 if name in ("Hadron", "Hybrid", "Lion", "Muon", "NorMuon", "SophiaG") else 0.03
    assert relative_error(*moves[::-1]) < limit


def test_a_second_moment_decays_beside_one_that_does_not():
    moves, signs = [], random_tensors([(1500, 256)], 0)[0].sign()
    for options in ({}, INT8):
        param = nn.Parameter(torch.zeros(256, device=DEVICE))
        optimizer = AdamW([param], betas=(0, 0.999), weight_decay=0, **options)
        for step, grad in enumerate(signs):
            param.grad = grad.clone()
            if step >= 200:
                param.grad[::2] /= 20
            param.data.zero_()
            optimizer.step()
        moves.append(param.detach().abs().view(-1, 2).mean(0))
    torch.testing.assert_close(*moves, rtol=0.02, atol=0)


def test_tiny_gradients_train_as_large_ones_do():
    runs = [
        train(AdamW(parameters(), eps=0, **INT8), range(5), scale=scale) for scale in (1, 2**-30)
    ]
    start = flat(parameters())
    assert relative_error(*[flat(run.param_groups[0]["params"]) - start for run in runs]) < 1e-4


@pytest.mark.parametrize("algorithm", [AdamW, Adamax])
def test_a_small_moment_beside_a_large_one_takes_no_huge_step(algorithm):
    param = nn.Parameter(torch.zeros(8, 32, device=DEVICE))
    optimizer, sizes = (
        algorithm([param], lr=1, eps=1e-30, weight_decay=0, **INT8),
        torch.logspace(0, -12, 32),
    )
    largest = 0.0
    for grad in random_tensors([(8, 32)] * 100, 0):
        param.grad = (grad + 1) * sizes.to(DEVICE)
        param.data.zero_()
        optimizer.step()
        largest = max(largest, param.abs().max().item())
    assert 0.9 < largest < 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_updates_are_kept(dtype):
    param = nn.Parameter(torch.ones(512, dtype=dtype, device=DEVICE))
    param.grad = torch.ones_like(param)
    optimizer = SGD([param], lr=2e-5, **INT8)  # a bfloat16 residual's code is 1.5e-5 there
    for _ in range(500):
        optimizer.step()
    exact = codes.with_residual(param.float(), optimizer.state[param]["residual_codes"], dtype)
    assert exact.mean().item() == pytest.approx(0.99, abs=3e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", ["plain", "triton"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_nan_or_an_infinity_is_not_hidden(bad, backend):
    (param,) = parameters([(70,)], torch.bfloat16)
    optimizer = AdamW([param], backend=backend, **INT8)
    set_gradients([param], 0)
    param.grad[40] = bad
    optimizer.step()
    assert param[40].isnan()
    for name, holds in (("exp_avg", "moment"), ("exp_avg_sq", "second moment")):
        assert decoded(optimizer, name, holds).isfinite().tolist() == [
            i // 32 != 1 for i in range(70)
        ]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("algorithm", "dtype", "path"),
    [
        *((AdamW, torch.bfloat16, path) for path in ("lists", "packed", "triton", "inductor")),
        *((Lamb, torch.float32, path) for path in ("packed", "triton", "aot_eager")),
        (Adamax, torch.float16, "triton"),
        (Muon, torch.float32, "packed"),
    ],
)
def test_each_path_rounds_as_the_plain_one_does_at_any_size_and_layout(algorithm, dtype, path):
    runs, shapes = [], [(37, 31), (37, 31), (4, 64), SHAPES[-1]] if algorithm is Muon else SHAPES
    shapes = shapes[2:-1] if path in ("inductor", "aot_eager") else shapes
    for options in (dict(backend="plain"), dict(backend="triton" if path == "triton" else "auto")):
        params = parameters(shapes, dtype)
        if params[-1].ndim == 4:
            params[-1].data = params[-1].data.to(memory_format=torch.channels_last)
        packed = bool(runs) and path in ("packed", "inductor")
        optimizer = algorithm(
            params, lr=0.01, skip_nonfinite=True, packed=packed, **options, **INT8
        )
        step, counter = optimizer.step, None
        if runs and path in ("inductor", "aot_eager"):
            step, counter = compile_counted(step, path)
        for seed, scale in enumerate([1, torch.inf, 1]):
            train(optimizer, [seed], step, scale)
        held = [
            t for state in optimizer.state.values() for key, t in state.items() if "_codes" in key
        ]
        runs.append((flat(held), flat(params) - flat(parameters(shapes, dtype))))
    assert counter is None or counter.frame_count == 1
    assert (runs[0][0] != runs[1][0]).float().mean() < 0.005  # a last bit may cross a threshold
    assert relative_error(runs[1][1], runs[0][1]) < (
        0.03 if (algorithm, DEVICE) == (Muon, "cuda") else 0.005
    )


def test_inductor_writes_the_dither_of_a_gpu_in_32_bit_constants(monkeypatch):
    monkeypatch.setattr(codes, "hash_dtype", lambda like: torch.int32)
    dithered = torch.compile(lambda like, step: like + codes.dither(like, step, 0), fullgraph=True)
    _, (code,) = run_and_get_code(dithered, torch.zeros(64, 96).T, torch.tensor([1]))
    in_indices = [int(digits) for digits in re.findall(r"\b(\d+)L+\b", code)]
    assert str(codes.MULTIPLIERS[0]) in code and max(in_indices) < 2**31


# Checkpoints


def resumed(saved_by, make, **options):
    weights = saved_by.param_groups[0]["params"]
    optimizer = make([nn.Parameter(weight.detach().clone()) for weight in weights], **options)
    optimizer.load_state_dict(through_a_file(saved_by.state_dict()))
    return optimizer


@pytest.mark.parametrize("packed", [False, True])
def test_a_checkpoint_resumes_bit_for_bit(packed):
    first = train(AdamW(parameters(SHAPES, torch.bfloat16), **INT8), range(3))
    second = resumed(first, AdamW, packed=packed, **INT8)
    assert_identical(snapshot(train(first, range(3, 6))), snapshot(train(second, range(3, 6))))


@pytest.mark.parametrize("author", [AdamW, torch.optim.AdamW])
def test_float32_state_loads_into_8_bits_and_back(author):
    wide = train(author(parameters(SHAPES)), range(3))
    narrow = resumed(wide, AdamW, **INT8)
    back = resumed(narrow, AdamW)
    for name, holds in (("exp_avg", "moment"), ("exp_avg_sq", "second moment")):
        expected, actual = (
            flat(state[name] for state in each.state.values()) for each in (wide, back)
        )
        assert_identical(actual, decoded(narrow, name, holds))
        assert 0 < relative_error(actual, expected) < 0.01
    for each in (narrow, back):
        fresh = AdamW(parameters(SHAPES), state_dtype=each.options.state_dtype)
        assert [s.keys() for s in each.state.values()] == [s.keys() for s in fresh.state.values()]
        assert each.global_step == 3


def test_a_residual_moves_between_the_two_storages():
    wide = train(SGD(parameters([(500,)], torch.bfloat16), lr=0.01), range(3))
    back = resumed(resumed(wide, SGD, **INT8), SGD)
    residuals = [flat(state["residual"] for state in each.state.values()) for each in (back, wide)]
    assert 0 < relative_error(*residuals) < 0.01


def test_a_float_tensor_under_the_rules_name_replaces_the_codes():
    optimizer = train(SGD(params := parameters([(40,)]), lr=1, momentum=0.5, **INT8), [0])
    start = params[0].detach().clone()
    optimizer.state[params[0]]["momentum_buffer"] = torch.full_like(start, 8)
    train(optimizer, [0], scale=0)
    torch.testing.assert_close(params[0], start - 4)
    assert "momentum_buffer" not in optimizer.state[params[0]]


@pytest.mark.parametrize("options", [{}, INT8])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("exp_avg_scales"), "lacks state"),
        (lambda state: state.update(exp_avg_scales=torch.ones(9)), "has shape"),
        (lambda state: state.update(exp_avg_codes=state["exp_avg_codes"].float()), "8-bit codes"),
    ],
)
def test_damaged_codes_are_refused(damage, message, options):
    saved = copy.deepcopy(train(AdamW(parameters(), **INT8), [0]).state_dict())
    damage(saved["state"][1])
    optimizer = AdamW(parameters(), **options)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert optimizer.global_step == 0


@pytest.mark.gpu
@pytest.mark.parametrize("saved_as", [None, torch.int8])
def test_no_float32_copy_of_all_the_state_is_made(saved_as, tmp_path):
    params = parameters([(1024, 1024)] * 64, torch.bfloat16)
    set_gradients(params, 0)
    other = AdamW(params, state_dtype=saved_as)
    other.step()
    torch.save(other.state_dict(), tmp_path / "other.pt")
    del other
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    optimizer = AdamW(params, **INT8)
    optimizer.step()
    torch.save(optimizer.state_dict(), tmp_path / "own.pt")
    optimizer.load_state_dict(torch.load(tmp_path / "other.pt", map_location="cpu"))
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - held < 3.3 * 64 * 2**20
    assert (tmp_path / "own.pt").stat().st_size < 3.2 * 64 * 2**20
