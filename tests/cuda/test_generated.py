"""The generated kernels: on the GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch
from torch import nn

from static_optim import SGD, AdamW, Lamb
from static_optim.authoring import NON_NEGATIVE, Optimizer, State
from static_optim.engine.program import trace
from static_optim_backends.cuda import launch, phases
from static_optim_backends.cuda.operators import OPERATORS
from tests.support import DEVICE, on_path, parameters, set_gradients, snapshot

EXPRESSIONS = [
    lambda x, y, s: torch.add(x, y, alpha=2) - torch.sub(x, s, alpha=3) * (1 - y) / (2 + s),
    lambda x, y, s: torch.addcmul(x, x, y, value=2) + torch.addcdiv(x, x, y) + x.lerp(y, 0.3),
    lambda x, y, s: x % y + (-s.int() % 2) + x.floor() + y.ceil() - x.sign(),
    lambda x, y, s: x**3 + x.abs() ** y + 2**y + x**0 + x.square() + y.abs() ** 0.5 + (-s) ** 3,
    lambda x, y, s: x.abs().rsqrt() + y.reciprocal() + y.exp() + x.abs().log() + y.abs().sqrt(),
    lambda x, y, s: (x * 1e-6).expm1() * 1e6 + (y * 1e-6).log1p() * 1e6 + x.tanh(),
    lambda x, y, s: x.clamp(-0.5, 0.5) + x.clamp(max=s) + y.clamp_min(0) + y.clamp_max(-0.1),
    lambda x, y, s: x.minimum(y) * x.maximum(y) + x.masked_fill(y > 0, 3) + x.clone().detach(),
    lambda x, y, s: torch.where((x < y) & ~(x <= 0) | (y >= s), 2.0, y) + (x == y) + (s != 3),
    lambda x, y, s: x.logical_and(y > 0) * 1.0 + (x > 0).logical_or(y < 0) + (x > 0).logical_not(),
    lambda x, y, s: torch.zeros_like(x) + torch.ones_like(y) * torch.full_like(x, 3) - x,
    lambda x, y, s: y.log().isnan() * 1.0 + y.log().maximum(x).isfinite() + x.half().float(),
]


class Evaluate(Optimizer):
    ranges = {"lr": NON_NEGATIVE}

    def __init__(self, params, **options):
        super().__init__(params, dict(lr=3.0), **options)

    @staticmethod
    def declare(param, group):
        return {f"result{index}": State() for index in range(len(EXPRESSIONS))}

    @staticmethod
    def rule(param, grad, state, hp):
        return param, {f"result{i}": f(param, grad, hp["lr"]) for i, f in enumerate(EXPRESSIONS)}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_operator_matches_torch():
    runs = []
    for path in ("eager", "triton"):
        params = parameters([(200,)])
        set_gradients(params, 0)
        optimizer, step = on_path(path, Evaluate, params)
        step()
        runs.append(snapshot(optimizer))
    torch.testing.assert_close(*runs, rtol=1e-5, atol=1e-5)
    nodes = trace(optimizer._gather()[0].slots[0], Evaluate.rule, True).nodes
    used = {node.target.overloadpacket.__name__ for node in nodes if node.op == "call_function"}
    assert OPERATORS.keys() - used <= {"alias", "detach", "square"}  # tracing rewrites these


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
    monkeypatch.setattr(launch.Kernel, "__call__", lambda *_, **__: launches.append(count))
    for count in (1, 40):
        params = parameters([(size + 1, 2) for size in range(count)])
        set_gradients(params, 0)
        groups = [{"params": [param], "lr": index} for index, param in enumerate(params)]
        Lamb(groups, backend="triton").step()
    assert launches.count(1) == launches.count(40) == 5


def test_each_group_gets_its_own_settings():
    params = [nn.Parameter(torch.zeros(3, device=DEVICE)) for _ in range(3)]
    for param in params:
        param.grad = torch.ones_like(param)
    groups = [{"params": [param], "lr": index} for index, param in enumerate(params)]
    groups[2]["maximize"] = True
    SGD(groups, backend="triton").step()
    assert [param.tolist()[0] for param in params] == [0, -1, 2]


def test_lambs_second_pass_reads_the_new_moments_and_not_the_gradient():
    program = trace(Lamb(parameters())._gather()[0].slots[0], Lamb.rule, True)
    first, second = phases.split(program)
    assert (set(first.stores), set(second.stores)) == ({"exp_avg", "exp_avg_sq"}, {"param"})
    assert "grad" not in {
        program.inputs[node].kind for node in second.body if node in program.inputs
    }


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
