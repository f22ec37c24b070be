"""A user's own algorithm gets every backend with no more code."""

import pytest
import torch

from static_optim.authoring import DECAY_RATE, NON_NEGATIVE, Optimizer, State
from tests.support import PATHS, compile_counted, on_path, parameters, set_gradients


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


def with_rule(function, **state):
    members = dict(rule=staticmethod(function), declare=staticmethod(lambda param, group: state))
    return type("Custom", (Yogi,), members)


def shape_dependent(param, grad, state, hp):
    return param - hp["lr"] * grad * param.shape[0] / param.nelement() ** 0.5, {}


def swapping(param, grad, state, hp):
    return state["a"] + grad, {"a": state["b"], "b": param}


def two_rounds_of_sums(param, grad, state, hp):
    centred = grad - grad.mean()
    trace = 0.5 * state["trace"] + centred
    return param - trace / trace.norm(), {"trace": trace, "size": (param - grad).abs().sum()}


def sum_after_the_last_pass(param, grad, state, hp):
    return param - grad, {"size": state["size"] + torch.linalg.vector_norm(param)}


@pytest.mark.parametrize("path", PATHS[1:])
@pytest.mark.parametrize(
    ("rule", "state"),
    [
        (shape_dependent, {}),
        (swapping, dict(a=State(1), b=State(2))),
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
        (lambda p, g, *_: (p - g.erf(), {}), "aten.erf.default, which has no Triton translation"),
        (lambda p, g, *_: (p - g.cumsum(0), {}), "aten.cumsum.default, which is not elementwise"),
        (lambda p, g, *_: (p - g.sum(0), {}), "aten.sum.dim_IntList, which is not elementwise"),
        (lambda p, g, *_: (p - g.max().item(), {}), "cannot be traced"),
    ],
)
def test_a_rule_without_a_kernel_says_why(rule, reason):
    with pytest.raises(ValueError, match=reason):
        with_rule(rule)(parameters(), backend="triton")
