"""Each public primitive on each path, against what its docstring says."""

import inspect

import pytest
import torch
from torch import nn

from static_optim.authoring import State, every, random_bits, total, track_eigenbasis
from static_optim_checks import assert_static
from static_optim_checks.workload import small_network
from tests import formulas
from tests.rules.examples import EveryPrimitive, RowNormalisedMuon, with_rule
from tests.support import (
    DEVICE,
    PATHS,
    assert_identical,
    on_path,
    parameters,
    relative_error,
    set_gradients,
    through_a_file,
)

every_path = pytest.mark.parametrize("path", PATHS)


@every_path
def test_totals_span_groups_dtypes_and_shapes_and_leave_out_idle_parameters(path):
    def rule(param, grad, state, hp):
        centred = grad - total(grad) / total(torch.ones_like(grad))
        return param - hp["lr"] * centred / total(centred.abs()), {}

    params = [*parameters([(5, 8), (), (3,)]), *parameters([(4, 2)], torch.float16)]
    groups = [dict(params=params[:2], lr=1.0), dict(params=params[2:], lr=2.0)]
    _, step = on_path(path, with_rule(rule), groups, compensate=False)
    active = [params[0], params[1], params[3]]
    starts = [param.detach().clone() for param in params]
    set_gradients(active, 0)
    step()
    flat = torch.cat([param.grad.double().flatten() for param in active])
    for param, start, lr in zip(params, starts, (1, 1, 2, 2), strict=True):
        grad = flat.mean() if param.grad is None else param.grad.double()
        expected = start - lr * (grad - flat.mean()) / (flat - flat.mean()).abs().sum()
        torch.testing.assert_close(param.detach(), expected.to(param.dtype))


def test_a_total_in_a_rule_that_cannot_be_traced_is_refused():
    params = parameters()
    optimizer = with_rule(lambda p, g, *_: (p - total(g) * g.max().item(), {}))(params)
    set_gradients(params, 0)
    with pytest.raises(RuntimeError, match=r"total\(\) must be one that can be traced"):
        optimizer.step()
    assert_identical(params, parameters())


@every_path
@pytest.mark.parametrize("clock", ["global_step", "step"])
def test_periodic_work_follows_its_count_through_a_skipped_step(path, clock):
    def rule(param, grad, state, hp):
        count = hp[clock] if clock in hp else state[clock]
        return param, {"held": every(3, count, lambda: grad * 2, state["held"])}

    (param,) = parameters([(4,)])
    optimizer, step = on_path(path, with_rule(rule, held=State()), [param], skip_nonfinite=True)
    seen = []
    for value in (1, 2, 3, torch.inf, 4, 5, 6, 7):
        param.grad = torch.full_like(param, value)
        step()
        seen.append(optimizer.state[param]["held"][0].item())
    assert seen == [2, 2, 2, 2, 8, 8, 8, 14]


@every_path
def test_periodic_work_may_start_from_a_batched_product(path):
    def rule(param, grad, state, hp):
        square = grad @ grad
        held = every(2, hp["global_step"], lambda: square.tanh() * hp["lr"], state["held"])
        return param - square, {"held": held}

    params = parameters([(4, 4)] * 2)
    optimizer, step = on_path(path, with_rule(rule, held=State()), params, lr=0.5)
    set_gradients(params, 0)
    step()
    for param in params:
        expected = (param.grad @ param.grad).tanh() / 2
        torch.testing.assert_close(optimizer.state[param]["held"], expected)


def test_a_class_without_a_range_for_its_rate_is_told_so():
    forgetful = type("Forgetful", (with_rule(lambda param, *_: (param, {})),), {"ranges": {}})
    with pytest.raises(ValueError, match=r'Forgetful.*give "lr" a range'):
        forgetful(parameters())


def test_work_that_is_not_due_is_not_done():
    def rule(param, grad, state, hp):
        return param, {"held": every(3, hp["global_step"], lambda: grad @ grad, state["held"])}

    params = parameters([(4, 4)])
    optimizer, products = with_rule(rule, held=State())(params), []
    set_gradients(params, 0)
    for _ in range(4):
        with torch.autograd.profiler.profile() as profile:
            optimizer.step()
        products.append(any(event.name == "aten::bmm" for event in profile.function_events))
    assert products == [True, False, False, True]


def bits_drawn(path, param, seed=0):
    def rule(param, grad, state, hp):
        return param, {"bits": random_bits(grad, state["step"], seed)}

    optimizer, step = on_path(path, with_rule(rule, bits=State(dtype=torch.int32)), [param])
    param.grad, drawn = torch.zeros_like(param), []
    for _ in range(2):
        step()
        drawn.append(optimizer.state[param]["bits"].flatten().cpu().clone())
    return torch.stack(drawn)


@every_path
def test_random_bits_depend_on_no_backend_shape_or_layout(path):
    expected = bits_drawn("eager", torch.zeros(1200, requires_grad=True))
    generator = torch.get_rng_state()
    for param in (torch.zeros(30, 40, device=DEVICE), torch.zeros(40, 30, device=DEVICE).T):
        assert_identical(bits_drawn(path, nn.Parameter(param)), expected)
    assert torch.equal(generator, torch.get_rng_state())


def test_random_bits_are_even_and_unrelated():
    runs = torch.cat([bits_drawn("eager", nn.Parameter(torch.zeros(2**14)), s) for s in (0, 1)])
    assert runs.min() >= 0 and runs.max() < 2**24
    series = torch.cat([runs, runs[:1].roll(1, 1), runs[:1].roll(128, 1)])
    bits = torch.cat([(series >> place) & 1 for place in range(24)]).double()
    limit = 5 / 2**7  # five standard deviations
    assert (2 * bits.mean(1) - 1).abs().max() < limit
    assert (torch.corrcoef(bits) - torch.eye(len(bits))).abs().max() < limit


@every_path
@pytest.mark.parametrize("initial", [lambda param: "param", lambda param: param.detach()])
def test_state_starts_as_the_parameter_at_its_first_step(path, initial):
    class Anchored(with_rule(lambda param, grad, state, hp: (state["anchor"] - grad, {}))):
        declare = staticmethod(lambda param, group: {"anchor": State(initial(param))})

    (param,) = parameters([(3,)])
    optimizer, step = on_path(path, Anchored, [param])
    with torch.no_grad():
        param.fill_(7)
    param.grad = torch.ones_like(param)
    for _ in range(2):
        step()
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert param.tolist() == [6] * 3


@every_path
def test_a_users_rule_tracks_an_eigenbasis(path):
    def rule(param, grad, state, hp):
        values, basis = track_eigenbasis(grad @ grad.T, state["basis"], sweeps=2)
        return param, {"values": values, "basis": basis}

    params = parameters([(4, 9)] * 2)
    state = dict(values=State(shape=(1, 4)), basis=State(torch.eye(4), (4, 4)))
    optimizer, step = on_path(path, with_rule(rule, **state), params)
    set_gradients(params, 0)
    for _ in range(6):
        step()
    for param in params:
        values = optimizer.state[param]["values"][0].sort().values
        assert relative_error(values, torch.linalg.eigvalsh(param.grad @ param.grad.T)) < 1e-3


@every_path
def test_row_normalised_muon_is_short_and_right(path):
    assert len(inspect.getsourcelines(RowNormalisedMuon)[0]) < 25
    params = [nn.Parameter(0 * param.detach()) for param in parameters([(6, 16), (6, 16), (9, 4)])]
    _, step = on_path(path, RowNormalisedMuon, params, lr=1.0)
    set_gradients(params, 0)
    step()
    for param in params:
        grad = param.grad.double().cpu().numpy()
        orthogonal = torch.from_numpy(formulas.muon(0 * grad, [grad], lr=1))
        expected = 0.2 * orthogonal / orthogonal.square().mean(1, True).sqrt()
        assert relative_error(param, expected) < (1e-5 if (path, DEVICE) in EXACT else 3e-2)


EXACT = [("eager", "cpu"), ("compiled", "cpu")]  # elsewhere the iteration has 16 bits


@pytest.mark.parametrize("algorithm", [RowNormalisedMuon, EveryPrimitive])
def test_a_users_rule_with_primitives_is_one_graph(algorithm):
    assert_static(algorithm, backends="compile", workload=small_network(bias=False), steps=4)
