"""The kernels for matrices against float64. A GPU also takes the sizes that real models have."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from static_optim import SOAP, Adafactor, Hadron, Muon, Sinkhorn
from static_optim.backends import halves
from static_optim.rules import eigenbasis, matrices
from static_optim.runtime.planning import dispatch
from static_optim_backends import cuda
from static_optim_backends.cuda import products, symmetric, tracking
from tests import formulas
from tests.support import (
    DEVICE,
    parameters,
    random_tensors,
    relative_error,
    set_gradients,
    snapshot,
)


def on_gpu(*cases):
    return [pytest.param(case, marks=pytest.mark.gpu, id=str(case)) for case in cases]


def update_for(algorithm, grad, **settings):
    param = nn.Parameter(torch.zeros_like(grad))
    param.grad = grad
    algorithm([param], lr=1, **settings).step()
    return param.detach()


def exact_update(formula, grad, **settings):
    grad = grad.double().cpu().numpy()
    return formula(0 * grad, [grad], lr=1, **settings)


@pytest.mark.parametrize("shape", [(130, 140), (40, 9), *on_gpu((768, 3072), (2048, 520))])
def test_symmetric_products(shape):
    (x,) = random_tensors([(2 if DEVICE == "cuda" else 1, *shape)], 0, torch.float16)
    x = x / max(shape) ** 0.5
    wide = (x if shape[0] <= shape[1] else x.mT).double()
    gram = symmetric.gram(x)
    assert relative_error(gram, wide @ wide.mT) < 1e-3
    exact, identity = gram.double(), torch.eye(min(shape), device=DEVICE)
    polynomial = symmetric.quadratic(gram, (3, -2, 0.5))
    assert relative_error(polynomial, 3 * identity - 2 * exact + 0.5 * exact @ exact) < 1e-3


@pytest.mark.parametrize("decades", [3, *on_gpu(0, 8)])
@pytest.mark.parametrize(
    "shape", [(64, 24), *on_gpu((768, 768), (512, 2048), (3072, 768), (16, 2048))]
)
@pytest.mark.parametrize("coefficients", [matrices.NEWTON_SCHULZ, "polar_express"])
def test_muon_is_as_accurate_as_bfloat16_on_ill_conditioned_gradients(shape, decades, coefficients):
    (noise,) = random_tensors([shape], 0)
    u, _, vt = torch.linalg.svd(noise, full_matrices=False)
    grad = (u * torch.logspace(0, -decades, min(shape), device=DEVICE)) @ vt
    rounds = matrices.rounds_of(coefficients, 5)
    exact = exact_update(formulas.muon, grad, rounds=rounds)
    ours = relative_error(
        update_for(Muon, grad, backend="triton", ns_coefficients=coefficients), exact
    )

    x = (grad if shape[0] <= shape[1] else grad.T).bfloat16()
    x = x / x.norm()
    for a, b, c in rounds:
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    standard = -x.float() if shape[0] <= shape[1] else -x.T.float() * (shape[0] / shape[1]) ** 0.5
    assert ours < 1.25 * relative_error(standard, exact)


@pytest.mark.parametrize("shape", [(12, 40), *on_gpu((768, 3072), (2048, 8192))])
def test_muon_stays_bounded_on_a_gradient_of_rank_one_or_zero(shape):
    left, right = random_tensors([(shape[0], 1), (1, shape[1])], 0)
    update = update_for(Muon, left @ right, backend="triton")
    assert 0.6 < torch.linalg.matrix_norm(update, ord=2) < 1.25
    steep = update_for(Muon, left @ right, backend="triton", ns_coefficients="polar_express")
    assert 0.6 < torch.linalg.matrix_norm(steep, ord=2) < 1.25
    assert not update_for(Muon, 0 * left @ right, backend="triton", ns_steps=1).any()


@pytest.mark.parametrize("path", ["kernels", "operators"])
def test_newton_schulz_in_float16_keeps_the_small_rows_that_normuon_will_enlarge(path):
    (grad,) = random_tensors([(1, 96, 16)], 0)
    grad[:, 32:] *= 1e-5  # as the rows of tokens that a batch lacks
    grad, settings = grad.bfloat16(), (matrices.USUAL_ROUNDS, 1e-7, (96, 16))
    exact = matrices.newton_schulz(grad.double(), *settings)
    lowerings = cuda.primitives() if path == "kernels" else halves.WITH_FLOAT16
    result = dict(lowerings)[matrices.newton_schulz].function(grad, *settings)
    assert relative_error(result[:, 32:], exact[:, 32:]) < 0.02


@pytest.mark.parametrize("shape", [(160, 96), *on_gpu((1000, 512))])
def test_the_gram_form_is_about_as_exact_as_the_plain_one_on_a_low_rank(shape):
    left, right = random_tensors([(1, shape[0], 32), (1, 32, shape[1])], 0)
    grad, settings = F.normalize(left @ right, dim=(1, 2)).half(), (matrices.USUAL_ROUNDS, 1, shape)
    exact = matrices.newton_schulz(grad.double(), *settings)
    plain, gram = (
        relative_error(dict(each)[matrices.unit_newton_schulz].function(grad, *settings), exact)
        for each in (halves.WITH_FLOAT16, cuda.primitives())
    )
    assert gram < 1.3 * plain


def test_inductor_starts_newton_schulz_from_the_same_bfloat16_matrix_as_eager_mode():
    (grad,) = random_tensors([(1, 48, 16)], 0)
    lowering = dict(halves.WITH_FLOAT16)[matrices.newton_schulz]

    def before_any_round(stack):
        return lowering.function(stack.bfloat16(), (), 1e-7, (48, 16))

    compiled = torch.compile(before_any_round, fullgraph=True)
    assert relative_error(compiled(grad), before_any_round(grad)) < 2e-4


def test_hadron_gives_newton_schulz_more_than_bfloat16s_bits():
    """The iteration blows up whatever rounding adds to a gradient of low rank."""
    updates = []
    for backend, dtype in (("triton", torch.float32), ("plain", torch.float64)):
        layer = nn.Linear(24, 40, bias=False, device=DEVICE, dtype=dtype)
        nn.init.zeros_(layer.weight)
        optimizer = Hadron(layer, max_factor_size=1, kl_clip=None, backend=backend)
        inputs, slopes = (x.to(dtype) for x in random_tensors([(4, 24), (4, 40)], 0))
        (layer(inputs) * slopes).sum().backward()
        optimizer.step()
        updates.append(layer.weight.detach())
    assert relative_error(*updates) < 0.1


@pytest.mark.parametrize(
    ("shape", "settings"),
    [((6, 4, 2, 2), {}), ((2, 6, 16), dict(stacked=True)), ((8, 24), dict(heads=2, maximize=True))],
)
def test_muon_in_chunks_with_an_idle_parameter_equals_the_rule(shape, settings, monkeypatch):
    monkeypatch.setattr(dispatch, "STACKED", 2 * torch.Size(shape).numel())
    runs = []
    for backend in ("plain", "triton"):
        params = [nn.Parameter(0 * param.detach()) for param in parameters([shape] * 3)]
        if len(shape) == 4:
            params[1].data = params[1].data.contiguous(memory_format=torch.channels_last)
        set_gradients(params[1:], 0)
        Muon(params, backend=backend, ns_steps=1, **settings).step()
        runs.append(torch.stack(params).detach())
    assert not runs[1][0].any()
    assert relative_error(runs[1], runs[0]) < 1e-2


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "shape",
    [(40, 13), *on_gpu((50257, 768), (9000, 256), (3000, 4096), (500, 8192), (90, 20000), (3, 1))],
)
def test_sinkhorn_with_zero_faint_and_uneven_rows_and_columns(shape):
    (grad,) = random_tensors([shape], 0)
    grad *= torch.logspace(0, -2, shape[0], device=DEVICE)[:, None]
    grad *= torch.logspace(0, -6, shape[1], device=DEVICE)
    grad[1], grad[:, 1:2] = 0, 0
    grad[2] *= 1e-6
    settings = {} if DEVICE == "cuda" else dict(steps=7)
    update = update_for(Sinkhorn, grad, backend="triton", **settings)
    assert relative_error(update, exact_update(formulas.sinkhorn, grad, **settings)) < 5e-3
    assert not update[1:3].any() and not update[:, 1:2].any()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "settings", [dict(maximize=True), dict(variant="cerebras", eps=(1e-30, 1e-3), d=2)]
)
@pytest.mark.parametrize("shape", [(9, 300), (4, 3, 3, 1), *on_gpu((3000, 768), (64, 64, 3, 3))])
def test_adafactor_with_groups_idle_parameters_and_a_skipped_step(shape, settings):
    runs = []
    for backend in ("plain", "triton"):
        params = parameters([shape] * 3)
        groups = [dict(params=params[:2]), dict(params=params[2:], beta2_decay=-0.3, lr=0.1)]
        optimizer = Adafactor(
            groups, weight_decay=0.1, backend=backend, skip_nonfinite=True, **settings
        )
        for step, scale in enumerate([1e-9, 1, torch.inf, 1]):
            optimizer.zero_grad()
            set_gradients(params[step == 1 :], step, scale)
            params[1].grad[0] = 0
            optimizer.step()
        runs.append(snapshot(optimizer))
    torch.testing.assert_close(*runs)


@pytest.mark.parametrize("layout", ["itself", "rows", "columns"])
@pytest.mark.parametrize("size", [16, 21, *on_gpu(1024, 1027)])
def test_an_approximate_product_has_11_bits_and_float32s_range(size, layout, monkeypatch):
    monkeypatch.setattr(halves, "LARGE_PRODUCT", 0)
    if DEVICE == "cpu":  # whose bmm has no out_dtype
        monkeypatch.setattr(torch, "bmm", lambda a, b, out_dtype: a.float() @ b.float())
    left, right = random_tensors([(2, size, size + 16)] * 2, 0)
    left = left * torch.logspace(-15, 15, size, device=DEVICE)[:, None]
    right = dict(itself=left.mT, rows=right.mT.contiguous(), columns=right.mT)[layout]
    scale = left.double().norm(dim=2, keepdim=True) * right.double().norm(dim=1, keepdim=True)
    errors = [
        ((products.matmul(left, right, approximate) - left.double() @ right.double()) / scale).abs()
        for approximate in (False, True)
    ]
    assert errors[0].max() < 1e-5 < errors[1].max() < 1e-3


@pytest.mark.parametrize("scale", [1e-12, *on_gpu(1e8)])
@pytest.mark.parametrize("size", [21, *on_gpu(512, 769)])
def test_tracking_in_float16_takes_the_plain_sweep_and_converges_as_far(size, scale):
    (noise,) = random_tensors([(2 if DEVICE == "cuda" else 1, size, 2 * size)], 0)
    rows = torch.linalg.qr(noise[:, :, :size])[0] * torch.logspace(0, -2, size, device=DEVICE)
    factors, start = scale * rows @ rows.mT, torch.eye(size, device=DEVICE).expand_as(rows)
    plain, narrow = start, start.half()
    for sweep in range(30 if DEVICE == "cuda" else 3):
        plain, narrow = (
            eigenbasis.track_eigenvectors(factors, plain),
            tracking.tracked(factors, narrow, 1),
        )
        assert sweep > 0 or relative_error(narrow, plain) < 0.03
    narrow = narrow.float()
    assert (narrow.mT @ narrow - start).abs().max() < 2e-3
    turned = [basis.mT @ factors @ basis for basis in (plain, narrow)]
    off = [relative_error(each * start, each) for each in turned]
    assert off[1] < 1.2 * off[0] + 2e-3


@pytest.mark.parametrize("scale", [1e-7, *on_gpu(1e5)])
@pytest.mark.parametrize("shape", [(16, 10), *on_gpu((512, 2048), (1031, 1027))])
def test_soap_in_float16_follows_its_formula(shape, scale, monkeypatch):
    monkeypatch.setattr(halves, "LARGE", min(halves.LARGE, shape[0]))
    grads = [scale * grad for grad in random_tensors([shape] * 3, 0)]
    param = nn.Parameter(torch.zeros_like(grads[0]))
    optimizer, bases = SOAP([param], lr=1, backend="triton"), []
    for param.grad in grads:
        held = [optimizer.state[param][f"{side}_basis"] for side in ("left", "right")]
        bases.append([basis[0].double().cpu().numpy() for basis in held])
        optimizer.step()
    grads = [grad.double().cpu().numpy() for grad in grads]
    assert 1e-5 < relative_error(param, formulas.soap(0 * grads[0], grads, bases, lr=1)) < 3e-3


@pytest.mark.parametrize("algorithm", [Muon, Sinkhorn, Adafactor])
def test_scratch_is_freed_without_the_garbage_collector(algorithm, monkeypatch):
    params, made, empty = parameters([(6, 4)]), [], torch.empty
    set_gradients(params, 0)
    optimizer = algorithm(params, backend="triton")
    optimizer.step()

    def noting(*args, **kwargs):
        made.append(weakref.ref(tensor := empty(*args, **kwargs)))
        return tensor

    monkeypatch.setattr(torch, "empty", noting)
    gc.disable()
    try:
        optimizer.step()
        assert made and all(tensor() is None for tensor in made)
    finally:
        gc.enable()
