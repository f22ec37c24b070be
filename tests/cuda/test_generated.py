"""The generated kernels: on the GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch
from torch import nn

from static_optim import SGD, AdamW, Lamb
from static_optim.program.graph import Source
from static_optim.program.tracing import trace
from static_optim_backends.cuda import fused, launch, stages
from tests.rules.examples import with_rule
from tests.support import DEVICE, on_path, parameters, set_gradients, snapshot


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def transposed(tensor):
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


def broadcast(tensor):
    return tensor[:1].expand(tensor.shape)


@pytest.mark.parametrize(
    ("weight_layout", "grad_layout"),
    [
        (channels_last, torch.Tensor.contiguous),
        (torch.Tensor.contiguous, channels_last),
        (transposed, transposed),
        (torch.Tensor.contiguous, broadcast),
    ],
)
def test_layouts_give_the_plain_result(weight_layout, grad_layout):
    runs = []
    for path in ("eager", "triton"):
        param = nn.Parameter(weight_layout(parameters([(4, 3, 2, 5)])[0].detach()))
        optimizer, step = on_path(path, AdamW, [param])
        for seed in range(2):
            set_gradients([param], seed)
            param.grad = grad_layout(param.grad) if seed else param.grad
            step()
        runs.append(snapshot(optimizer))
    torch.testing.assert_close(*runs)


def test_views_are_updated_and_their_neighbours_are_not():
    memory = torch.zeros(5000, device=DEVICE)
    spans = [slice(1, 2060), slice(2064, 2064), slice(2064, 4120), slice(4121, 4122)]
    params = [nn.Parameter(memory[span]) for span in spans]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = SGD(params, lr=1, backend="triton", max_grad_norm=1e6)
    optimizer.step()
    expected = torch.zeros_like(memory)
    for span in spans:
        expected[span] = -1
    assert torch.equal(memory, expected)
    assert float(optimizer.grad_norm) == pytest.approx(float(expected.norm()))
    assert [int(held["step"]) for held in optimizer.state.values()] == [1] * 4


def test_launches_do_not_grow_with_tensors_or_groups(monkeypatch):
    launches = []
    SGD(parameters(), backend="triton")  # the first makes sure that a kernel can be launched
    for kind in (launch.Kernel, launch.GeneratedKernel):
        monkeypatch.setattr(kind, "__call__", lambda *_, **__: launches.append(count))
    for count in (1, 40):
        params = parameters([(size + 1, 2) for size in range(count)])
        set_gradients(params, 0)
        groups = [{"params": [param], "lr": index} for index, param in enumerate(params)]
        Lamb(groups, backend="triton").step()
    assert launches.count(1) == launches.count(40) == 5


def test_a_kernel_that_does_not_compile_is_refused_before_the_step(monkeypatch, request):
    def fail(*arguments):
        raise RuntimeError("PassManager::run failed")

    SGD(parameters(), backend="triton")
    monkeypatch.setattr(launch.GeneratedKernel, "_compile", fail)
    request.addfinalizer(fused._compiled.cache_clear)  # other rules share some of its kernels
    algorithm = with_rule(lambda param, grad, state, hp: (param - 1.2345 * grad, {}))
    with pytest.warns(match="take longer"), pytest.raises(ValueError, match="PassManager"):
        algorithm(parameters(), backend="triton")
    params = parameters()
    set_gradients(params, 0)
    algorithm(params).step()
    torch.testing.assert_close(params[0], parameters()[0] - 1.2345 * params[0].grad)


def test_each_group_gets_its_own_settings():
    params = [nn.Parameter(torch.zeros(3, device=DEVICE)) for _ in range(3)]
    for param in params:
        param.grad = torch.ones_like(param)
    groups = [{"params": [param], "lr": index} for index, param in enumerate(params)]
    groups[2]["maximize"] = True
    SGD(groups, backend="triton").step()
    assert [param.tolist()[0] for param in params] == [0, -1, 2]


def test_lambs_second_pass_reads_the_new_moments_and_not_the_gradient():
    program = trace(Lamb(parameters())._engine.prepare()[0].slots[0])
    first, second = stages.split(program)
    assert [set(stage.sweeps[0].stores) for stage in (first, second)] == [
        {"exp_avg", "exp_avg_sq"},
        {"param"},
    ]
    assert Source("grad") not in [node.op for node in second.leaves(second.values)]


def test_autograd_notices_a_weight_that_a_kernel_has_changed():
    params = parameters()
    loss = params[0].square().sum()
    set_gradients(params, 0)
    SGD(params, backend="triton").step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_kernels_follow_a_weight_whose_memory_is_swapped():
    (param,) = parameters([(3,)])
    optimizer = SGD([param], lr=1, backend="triton")
    param.grad = torch.ones_like(param)
    optimizer.step()
    old, param.data = param.data, torch.zeros_like(param)
    kept = old.clone()
    optimizer.step()
    assert param.tolist() == [-1] * 3 and torch.equal(old, kept)
