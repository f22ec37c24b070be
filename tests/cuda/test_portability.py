"""Other GPUs than the usual one, and other settings of torch."""

import os
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from static_optim import KFAC, SOAP, AdamW, Muon, torch_private
from static_optim.backends.dtensor import collectives
from static_optim.backends.dtensor.layout import Axis
from static_optim_backends import cuda
from static_optim_backends.cuda import fused, launch
from tests.support import DEVICE, compile_counted, parameters, relative_error, set_gradients


def compile_8_bit_kernels_for_rocm():
    import triton
    from triton.backends.compiler import GPUTarget

    from static_optim.runtime.planning import dispatch

    slot = (
        AdamW([nn.Parameter(torch.ones(64, 64))], state_dtype=torch.int8)
        ._engine.prepare()[0]
        .slots[0]
    )
    program = dispatch._program(slot, cuda.primitives() + cuda.IN_KERNELS, torch.device("cuda"))
    last = cuda.generate(program, torch.float32, cuda.check(slot, program)).stages[-1][1][-1]
    function = fused._compiled(last.source, last.warps, torch.device("cpu"))._function
    source = triton.compiler.ASTSource(function, dict.fromkeys(function.arg_names, "i64"))
    forms = triton.compile(source, GPUTarget("hip", "gfx942", 64), {"num_warps": last.warps}).asm
    assert "v_rcp_f32" in forms["amdgcn"] and "rcp.approx" not in forms["llir"]


def test_8_bit_kernels_hold_no_ptx():
    program = f"import {__name__} as t; t.compile_8_bit_kernels_for_rocm()"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_periodic_work_whose_kernel_does_not_compile_falls_back(monkeypatch, request):
    def fail(*arguments):
        raise RuntimeError("PassManager::run failed")

    def run(backend):
        optimizer = SOAP(params := parameters(), precondition_frequency=2, backend=backend)
        for seed in range(3):
            set_gradients(params, seed)
            optimizer.step()
        return params

    assert cuda.obstacle(torch.device(DEVICE)) is None
    torch_private.warn_once.cache_clear()
    fused._compiled.cache_clear()
    request.addfinalizer(fused._compiled.cache_clear)
    monkeypatch.setattr(cuda, "_rejected", {})
    monkeypatch.setattr(launch.GeneratedKernel, "_compile", fail)
    if DEVICE == "cpu":  # "auto" would never try the interpreter
        monkeypatch.setattr(
            "static_optim.runtime.planning.dispatch._require_kernels", only_if_asked
        )
    with pytest.warns(match="PassManager.*take longer"):
        weights = run("auto")
    torch.testing.assert_close(weights, run("plain"), rtol=1e-2, atol=1e-4)


def only_if_asked(slot, backend, *others, **named):
    if backend == "plain":
        raise cuda.Unsupported("as asked")


@pytest.fixture
def matmul():
    settings = torch.backends.cuda.matmul
    yield settings
    settings.allow_fp16_accumulation = False


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("algorithm", [Muon, SOAP, KFAC])
@pytest.mark.gpu
def test_allowing_fp16_accumulation_midway_changes_no_result(algorithm, compiles, matmul):
    def run(allowed):
        torch.manual_seed(0)
        model = nn.Linear(1024, 1024, bias=False, device="cuda")
        settings = dict(TCov=1, sweeps=1) if algorithm is KFAC else {}
        optimizer = algorithm(model if settings else model.parameters(), **settings)
        step = compile_counted(optimizer.step)[0] if compiles else optimizer.step
        for allows in (False, allowed):
            matmul.allow_fp16_accumulation = allows
            before = model.weight.detach().clone()
            model(torch.randn(2048, 1024, device="cuda")).square().mean().backward()
            step()
            optimizer.zero_grad()
        return model.weight.detach() - before

    assert relative_error(run(True), run(False)) < 0.1


def test_a_plan_takes_no_float16_product_once_those_may_sum_in_float16(matmul):
    def narrow_dtypes():
        (schedule,) = optimizer._engine.prepare()[0].schedules()
        nodes = [node for runner in schedule.runners for node in runner.program.nodes]
        return {dtype for node in nodes for dtype in getattr(node.op, "narrow_dtypes", None) or ()}

    optimizer = Muon(parameters(), backend="triton")
    assert torch.float16 in narrow_dtypes()
    matmul.allow_fp16_accumulation = True
    assert narrow_dtypes() == {torch.bfloat16}


def test_a_kernel_is_launched_on_its_tensors_device(monkeypatch):
    class OnTheSecondGpu:
        device = torch.device("cuda", 1)

    class Function:
        def __getitem__(self, grid):
            return lambda *arguments, **options: seen.append(current[-1])

    @contextmanager
    def switch(device):
        current.append(device.index)
        yield
        current.pop()

    current, seen = [0], []
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "device", switch)
    launch.Kernel(Function())(1, OnTheSecondGpu())
    assert (seen, current) == ([1], [0])


def test_a_collective_stays_on_its_tensors_device():
    axis, on_cpu, on_gpu = (
        Axis(None, "", 2, 0, "cuda"),
        torch.ones(1),
        SimpleNamespace(device=torch.device("cuda", 1)),
    )
    assert collectives._device_for(axis, [on_cpu, on_gpu]) == on_gpu.device
    assert collectives._device_for(axis, [on_cpu]) == "cuda"
