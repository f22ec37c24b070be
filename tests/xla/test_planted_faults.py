"""The xla backend of the validator catches a fault of each kind, on the right line."""

from functools import partial

import pytest
import torch
import torch_xla

import static_optim
from static_optim_checks import Kind, check
from tests.checks import planted
from tests.checks.planted import found_lines, planted_lines


def test_a_static_optimizer_passes_and_its_graph_is_saved(tmp_path):
    report = check(planted.Static, backends="xla", save_graphs=tmp_path)
    assert report.ok
    assert report.compiles == {"xla": 1}
    (graph,) = tmp_path.glob("*/step-1.stablehlo.mlir")
    assert "stablehlo.tanh" in graph.read_text()
    cost = report.costs["xla"]
    assert cost.operations > 20 and cost.compile_seconds > cost.step_seconds > 0


class AllocatesOnTheDevice(planted.Static):
    def __init__(self, params):
        super().__init__(params)
        for param in params:
            self.state[param]["velocity"] = torch.zeros_like(param)


@pytest.mark.parametrize(
    "sound",
    [
        AllocatesOnTheDevice,
        planted.with_rate_on_device,
        lambda params: planted.with_rate_on_device(params, shape=()),
        partial(static_optim.SGD, lr=torch.tensor([0.1])),
    ],
)
def test_what_the_validator_and_the_constructor_do_is_no_finding(sound):
    report = check(sound, backends="xla", steps=3)
    assert report.ok, str(report)
    assert report.compiles == {"xla": 1}


def test_the_users_own_step_is_checked_whole():
    assert check(static_optim.SGD, backends="xla", own_step=planted.scheduled, steps=3).ok
    report = check(planted.Static, backends="xla", own_step=planted.logging_the_loss, steps=3)
    assert found_lines(report) == planted_lines(planted.logging_the_loss)


def test_a_given_model_is_checked():
    workload = planted.workload_of(planted.FaultyModel)
    report = check(planted.Static, backends="xla", workload=workload, steps=3)
    assert found_lines(report) == planted_lines(planted.FaultyModel)


@pytest.mark.parametrize(
    "faulty",
    [
        planted.ListRead,
        planted.Fallback,
        planted.BackendDependent,
    ],
)
def test_a_fault_is_the_only_finding(faulty):
    assert found_lines(check(faulty, backends="xla", steps=3)) == planted_lines(faulty)


def test_lazy_state_takes_in_its_own_recompile_and_hides_no_other():
    class Both(planted.LazyState):
        def update(self, param, state, lr):
            rate = float(self.param_groups[0]["lr"])
            param.sub_(rate * self.direction(param.grad, state))  # recompile

    report = check(Both, backends="xla", steps=9)
    assert found_lines(report) == planted_lines(planted.LazyState) + planted_lines(Both)
    assert "On xla: Step 2 compiles again" in report.findings[0].message


def test_graphs_cached_by_an_earlier_check_hide_no_recompile():
    first, second = (check(planted.WarmUp, backends="xla", steps=3) for _ in range(2))
    assert first == second
    assert found_lines(second) == planted_lines(planted.WarmUp)
    assert second.compiles == {"xla": 2}
    assert "constant(0)" in second.findings[0].message


def test_running_the_graph_early_is_a_graph_break():
    class Syncs(planted.Static):
        def step(self):
            torch_xla.sync()
            super().step()

    (finding,) = check(Syncs, backends="xla", steps=3).findings
    assert finding.kind == Kind.GRAPH_BREAK
    assert finding.location.line == Syncs.step.__wrapped__.__code__.co_firstlineno + 1


def test_a_read_in_a_backward_hook_is_found():
    def hook(grad):
        return grad / (1 + grad.norm().item())

    def hooked(params):
        params[0].register_hook(hook)
        return planted.Static(params)

    report = check(hooked, backends="xla", steps=3)
    assert found_lines(report) == [("host-read", __file__, hook.__code__.co_firstlineno + 1)]


def test_torch_asgd_is_not_static():
    kinds = {finding.kind for finding in check(torch.optim.ASGD, backends="xla", steps=3).findings}
    assert kinds == {Kind.LAZY_STATE, Kind.HOST_READ, Kind.BRANCH}
