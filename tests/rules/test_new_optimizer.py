"""A user's own algorithm gets every backend with no more code."""

import pytest
import torch

from static_optim import Hybrid
from static_optim.authoring import DECAY_RATE, NON_NEGATIVE, Optimizer, State
from tests.rules.examples import with_rule
from tests.support import DEVICE, PATHS, compile_counted, on_path, parameters, set_gradients

OUTSIDE = torch.tensor(2.0)


class Yogi(Optimizer):
    ranges = {"lr": NON_NEGATIVE, "betas": (DECAY_RATE, DECAY_RATE), "eps": NON_NEGATIVE}

    def __init__(self, params, lr=1e-2, betas=(0.9, 0.999), eps=1e-3, **options):
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps), **options)

    @staticmethod
    def declare(param, group):
        return {"mean": State(), "square": State(1e-6)}

    @staticmethod
    def rule(param, grad, state, hp):
        beta1, beta2 = hp["betas"]
        mean = beta1 * state["mean"] + (1 - beta1) * grad
        square = state["square"] - (1 - beta2) * (state["square"] - grad**2).sign() * grad**2
        param = param - hp["lr"] * mean / (square.sqrt() + hp["eps"])
        return param, {"mean": mean, "square": square}


def test_it_gets_one_graph_and_a_fused_kernel():
    compiled, fused = Yogi(parameters()), Yogi(parameters(), backend="triton")
    step, counter = compile_counted(compiled.step)
    weight, mean, square = parameters()[0].detach().double(), 0, 1e-6
    for seed, lr in enumerate([0.1, 0.2, 0.05]):
        for group in (compiled.param_groups[0], fused.param_groups[0]):
            group["lr"] = lr
            set_gradients(group["params"], seed)
        step()
        fused.step()
        grad = group["params"][0].grad.double()
        mean = 0.9 * mean + 0.1 * grad
        square = square + 0.001 * torch.where(grad**2 > square, grad**2, -(grad**2))
        weight = weight - lr * mean / (square.sqrt() + 1e-3)
    for optimizer in (compiled, fused):
        torch.testing.assert_close(optimizer.param_groups[0]["params"][0].detach(), weight.float())
    assert counter.frame_count == 1
    assert {path.backend for path in fused.paths()} == {"triton"}


def shape_dependent(param, grad, state, hp):
    return param - hp["lr"] * grad * param.shape[0] / param.nelement() ** 0.5, {}


def swapping(param, grad, state, hp):
    return state["a"] + grad, {"a": state["b"], "b": param}


def handing_on_a_view(param, grad, state, hp):
    return param - grad, {"a": state["a"] + grad, "b": state["a"].detach()}


def by_rank_and_device(param, grad, state, hp):
    return param - grad * (param.ndim + (param.device.type == "meta") + grad.is_cuda), {}


def rows_and_columns(param, grad, state, hp):
    spread = grad.std(-1, keepdim=True) + grad.abs().amax(0) + grad.cumsum(0)
    return param - spread, {"size": state["size"] + spread.min()}


def two_rounds_of_sums(param, grad, state, hp):
    centred = grad - grad.mean()
    trace = 0.5 * state["trace"] + centred
    return param - trace / trace.norm(), {"trace": trace, "size": (param - grad).abs().sum()}


def sum_after_the_last_pass(param, grad, state, hp):
    return param - grad, {"size": state["size"] + torch.linalg.vector_norm(param)}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("rule", "state"),
    [
        (shape_dependent, {}),
        (swapping, dict(a=State(1), b=State(2))),
        (handing_on_a_view, dict(a=State(1), b=State(2))),
        (by_rank_and_device, {}),
        (rows_and_columns, dict(size=State(shape=()))),
        (two_rounds_of_sums, dict(trace=State(), size=State(shape=()))),
        (sum_after_the_last_pass, dict(size=State(shape=()))),
    ],
)
def test_an_unusual_rule_gives_what_calling_it_gives(rule, state, path):
    params = parameters([(5, 8), (3,)])
    optimizer, step = on_path(path, with_rule(rule, **state), params)
    expected = [
        (p.detach().clone(), {key: optimizer.state[p][key].clone().squeeze() for key in state})
        for p in params
    ]
    for seed in range(2):
        set_gradients(params, seed)
        step()
        pairs = zip(params, expected, strict=True)
        expected = [rule(weight, p.grad, held, {"lr": 1e-2}) for p, (weight, held) in pairs]
    actual = [(p.detach(), {k: optimizer.state[p][k].squeeze() for k in state}) for p in params]
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (lambda p, g, *_: (p - g.lgamma(), {}), "aten.lgamma.default, which has no Triton"),
        (lambda p, g, *_: (p - g.max().item(), {}), "cannot be traced"),
        (lambda p, g, *_: (p - g.clone().mul_(2), {}), "writes in place"),
        (lambda p, g, *_: (p - torch.rand_like(g), {}), "whose result its arguments do not decide"),
        (lambda p, g, *_: (p - getattr(p, "gain", 1) * g, {}), "the attribute 'gain' of a tensor"),
        (lambda p, g, *_: (p - {p: 2}.get(p) * g, {}), "the identity of a tensor"),
        (lambda p, g, *_: (p - OUTSIDE * g, {}), "a tensor that is not among its arguments"),
    ],
)
def test_a_rule_without_a_kernel_says_why_here_and_for_a_gpu(rule, reason):
    with pytest.raises(ValueError, match=reason):
        with_rule(rule)(parameters(), backend="triton")
    for path in with_rule(rule)([torch.ones(3, requires_grad=True)]).paths("cuda"):
        assert path.backend == "plain" and reason in path.reason


def test_paths_tells_on_a_cpu_what_a_gpu_would_do():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 4))
    assert {path.backend for path in Hybrid(model).paths()} == {"plain"}
    assert [path[1:] for path in Hybrid(model).paths("cuda")] == [
        ("triton", "kernel generated from the rule, around balance"),
        ("triton", "kernel generated from the rule, around orthogonalize"),
        ("triton", "kernel generated from the rule"),
    ]
    assert all("float64" in path.reason for path in Hybrid(model.double()).paths("cuda"))


def test_a_rule_that_reads_an_attribute_gets_it_at_any_size():
    params = [torch.zeros(size, device=DEVICE, requires_grad=True) for size in (3, 200_000)]
    for param in params:
        param.gain, param.grad = 3.0, torch.ones_like(param)
    with_rule(lambda p, g, *_: (p - getattr(p, "gain", 1.0) * g, {}))(params).step()
    assert all((param == -3).all() for param in params)


@pytest.mark.parametrize(
    "expression",
    [
        lambda g: g.int() ** 3,
        lambda g: (g > 0) + (g > 1),
        lambda g: (g.long() * 2654435761 * 977) % 1000,
        lambda g: ((g * 1e-20).tanh() + (g * 1e-20).expm1() + (g * 1e-20).log1p()) * 1e20,
        lambda g: (g * 1e9) % 7,
    ],
)
def test_kernels_are_right_far_from_ordinary_numbers(expression):
    param = torch.zeros(2, device=DEVICE, requires_grad=True)
    param.grad = torch.tensor([2.0, 5.0], device=DEVICE)
    with_rule(lambda p, g, *_: (p + expression(g), {}))([param], backend="triton").step()
    torch.testing.assert_close(param.detach(), expression(param.grad).float())
