"""The xla backend of the validator catches a fault of each kind, on the right line."""

import pytest
import torch
import torch_xla

from static_optim_checks import Kind, check
from tests.checks import planted
from tests.checks.planted import found_lines, planted_line


def test_a_static_optimizer_passes_and_its_graph_is_saved(tmp_path):
    report = check(planted.Static, backends="xla", save_graphs=tmp_path)
    assert report.ok
    assert report.compiles == {"xla": 1}
    (graph,) = tmp_path.glob("*/step-1.stablehlo.mlir")
    assert "stablehlo.tanh" in graph.read_text()


@pytest.mark.parametrize(
    "faulty",
    [
        planted.Branch,
        planted.HostRead,
        planted.ListRead,
        planted.Fallback,
        planted.WarmUp,
        planted.BackendDependent,
    ],
)
def test_a_fault_is_the_only_finding(faulty):
    assert found_lines(check(faulty, backends="xla", steps=3)) == [planted_line(faulty)]


@pytest.mark.parametrize("faulty", [planted.LazyState, planted.DynamicShape])
def test_a_fault_comes_before_the_recompile_that_it_causes(faulty):
    report = check(faulty, backends="xla", steps=3)
    assert found_lines(report)[0] == planted_line(faulty)
    assert [finding.kind for finding in report.findings[1:]] == [Kind.RECOMPILE]


def test_graphs_cached_by_an_earlier_check_hide_no_recompile():
    first, second = (check(planted.WarmUp, backends="xla", steps=3) for _ in range(2))
    assert first == second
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
    assert kinds == {Kind.LAZY_STATE, Kind.HOST_READ, Kind.BRANCH, Kind.RECOMPILE}
