"""The compile backend catches a fault of each kind on the right line, and blames no other."""

import pytest
import torch

from static_optim_checks import Kind, check
from tests.checks import planted
from tests.checks.planted import found_lines, planted_lines


@pytest.mark.parametrize("sound", [planted.LogsANorm, planted.NeedsTrain])
def test_a_static_optimizer_passes(sound):
    report = check(sound)
    assert report.ok, str(report)
    assert report.compiles == {"compile": 1}


@pytest.mark.parametrize(
    "faulty",
    [
        planted.ReplacedState,
        planted.Branch,
        planted.HostRead,
        planted.ListRead,
        planted.DynamicShape,
        planted.GraphBreak,
        planted.BackendDependent,
        planted.Crash,
        planted.CounterInState,
        planted.CounterInAttribute,
        planted.CounterUnderADecorator,
        planted.HiddenMomentum,
    ],
)
def test_a_fault_is_the_only_finding(faulty):
    report = check(faulty, steps=3)
    assert found_lines(report) == planted_lines(faulty)
    assert not report.ok
    assert report.findings[0].fix


def test_lazy_state_is_found_with_the_recompile_that_it_causes():
    report = check(planted.LazyState, steps=3)
    assert found_lines(report) == planted_lines(planted.LazyState)
    assert (
        "creates state['total'].\nOn compile: Step 2 compiles again" in report.findings[0].message
    )


def test_recompiling_up_to_dynamos_limit_is_one_finding_with_its_cause():
    report = check(planted.PythonCounter)
    assert found_lines(report) == planted_lines(planted.PythonCounter)
    assert report.compiles["compile"] > 1
    (finding,) = report.findings
    assert "clock.calls == 0" in finding.message
    assert "Dynamo's limit" in str(report)


def test_one_fault_does_not_hide_the_next():
    class Several(planted.Static):
        def direction(self, grad, state):
            print(end="")
            if grad.sum() > 0:
                grad = grad * grad.norm().item()
            return grad * grad.nonzero().sum()

    kinds = {finding.kind for finding in check(Several, steps=3, arguments={"lr": 1e-6}).findings}
    assert kinds >= {Kind.GRAPH_BREAK, Kind.BRANCH, Kind.HOST_READ, Kind.DYNAMIC_SHAPE}


def test_a_schedule_that_the_graph_ignores_is_a_mismatch():
    class FrozenRate(planted.Static):
        def update(self, param, state, lr):
            super().update(param, state, 0.0 if torch.compiler.is_compiling() else lr)

    assert [finding.kind for finding in check(FrozenRate, steps=3).findings] == [Kind.MISMATCH]


def test_nan_on_the_backend_alone_is_a_mismatch():
    class CompiledNan(planted.Static):
        def direction(self, grad, state):
            return grad * torch.nan if torch.compiler.is_compiling() else grad

    (finding,) = check(CompiledNan, steps=3).findings
    assert finding.kind == Kind.MISMATCH
    assert "holds NaN" in finding.message


def test_nan_everywhere_is_not_a_match():
    class Nan(planted.Static):
        def direction(self, grad, state):
            return grad * torch.nan

    (finding,) = check(Nan, steps=3).findings
    assert "not finite" in finding.message


def test_a_fault_in_a_forward_hook_is_found():
    def hooked(model):
        def hook(layer, inputs, output):
            return output / output.norm().item()

        model[0].register_forward_hook(hook)
        return planted.Static(model.parameters())

    (finding,) = check(hooked, steps=3).findings
    assert finding.kind == Kind.HOST_READ
    assert finding.location.line == hooked.__code__.co_firstlineno + 2


def test_a_given_models_forward_pass_is_checked():
    report = check(planted.Static, workload=planted.workload_of(planted.FaultyModel), steps=3)
    assert sorted(found_lines(report)) == sorted(planted_lines(planted.FaultyModel))


def test_a_given_models_backward_pass_is_checked():
    class Rescale(torch.autograd.Function):
        @staticmethod
        def forward(context, inputs):
            return inputs.clone()

        @staticmethod
        def backward(context, grad):
            return grad / grad.norm().item()  # host-read

    def hooked(params):
        params[0].register_hook(lambda grad: grad / grad[grad != 0].norm())  # dynamic-shape
        return planted.Static(params)

    workload = planted.workload_of(torch.nn.Linear)
    workload = workload._replace(loss=lambda model, x: Rescale.apply(model(x)).square().mean())
    report = check(hooked, workload=workload, steps=3)
    assert found_lines(report) == planted_lines(Rescale) + planted_lines(hooked)


def test_a_step_that_dynamo_never_compiles_does_not_pass(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert [finding.kind for finding in check(planted.Static).findings] == [Kind.GRAPH_BREAK]


def test_torch_sgd_is_not_static():
    report = check(torch.optim.SGD, arguments={"momentum": 0.9}, steps=3)
    assert {f.kind for f in report.findings} == {Kind.LAZY_STATE, Kind.GRAPH_BREAK, Kind.RECOMPILE}
    assert all(finding.location.file.endswith("sgd.py") for finding in report.findings)
    (recompile,) = [finding for finding in report.findings if finding.kind == Kind.RECOMPILE]
    assert "['lr'] == 0.0" in recompile.message and '["lr"]' in recompile.location.source
