"""The validator's `cerebras` backend finds each kind of fault, on the right line."""

import os
import sys

import cerebras.pytorch as cstorch
import pytest
import torch

import static_optim
from static_optim_backends.cerebras import StaticLamb
from static_optim_checks import Kind, check
from static_optim_checks.cerebras import internals, lowering, without_cluster
from static_optim_checks.cerebras.isolation import isolated
from static_optim_checks.subject import Subject
from static_optim_checks.workload import small_network
from tests.cerebras.support import batches, in_own_process
from tests.checks import planted
from tests.checks.planted import Static, found_lines, planted_line


class NotLowered(Static):
    """The tracer accepts this, and the `torch-cirh-opt` that pip installs gives an empty graph."""

    def direction(self, grad, state):
        return torch.lerp(grad, state["velocity"], 0.5)  # not-lowered


class NotTraced(Static):
    def direction(self, grad, state):
        return torch.hypot(grad, state["velocity"])  # not-lowered


class CounterOutsideState(Static):
    def __init__(self, params):
        super().__init__(params)
        self.count = torch.zeros(1).to(self.param_groups[0]["params"][0].device)

    def direction(self, grad, state):
        self.count.add_(1)  # not-lowered
        return grad / self.count


class ReplacedAttribute(CounterOutsideState):
    def direction(self, grad, state):
        self.count = self.count + 1  # not-lowered
        return grad / self.count


class StateLeftOut(Static):
    def update(self, param, state, lr):
        state["velocity"].add_(param.grad)  # not-lowered
        param.sub_(lr * state["velocity"])

    def state_dict(self):
        return super().state_dict() | {"state": {}}


class HalfProduct(Static):
    def direction(self, grad, state):
        matrix = grad.reshape(len(grad), -1)
        gram = matrix.T @ matrix  # mismatch
        return grad * gram.float().mean()


class HalfProductInHook(Static):
    def __init__(self, model):
        super().__init__(model.parameters())
        model[0].register_forward_hook(self.measure)

    def measure(self, module, inputs, output):
        self.clock.scale = (inputs[0].T @ inputs[0]).float().mean()  # mismatch

    def direction(self, grad, state):
        return grad / self.clock.scale


class PythonCounter(Static):
    def direction(self, grad, state):
        self.clock.calls += 1
        return grad / self.clock.calls  # recompile


class PythonPeriod(Static):
    def direction(self, grad, state):
        self.clock.calls += 1
        if self.clock.calls > 8:  # from the third step
            return grad.sign()  # recompile
        return grad


class BackendDependent(Static):
    def update(self, param, state, lr):
        traced = os.getpid() != PYTEST  # as it is on the backend
        param.sub_(lr * param.grad * (1.01 if traced else 1.0))  # mismatch


class UsersRule(static_optim.SGD):
    @staticmethod
    def rule(param, grad, state, hp):
        return param - hp["lr"] * grad.nan_to_num(), {}  # not-lowered


PYTEST = os.getpid()
FAULTS = [
    NotLowered,
    NotTraced,
    CounterOutsideState,
    ReplacedAttribute,
    StateLeftOut,
    HalfProduct,
    HalfProductInHook,
    PythonCounter,
    PythonPeriod,
    BackendDependent,
    UsersRule,
    planted.Branch,
    planted.HostRead,
    planted.ListRead,
    planted.DynamicShape,
]


def check_briefly(factory, **options):
    return check(factory, backends="cerebras", steps=3, **options)


@pytest.mark.parametrize("optimizer_class", FAULTS, ids=lambda cls: cls.__name__)
def test_fault_is_found_on_its_line(optimizer_class):
    kind, _, line = planted_line(optimizer_class)
    file = sys.modules[optimizer_class.__module__].__file__
    assert found_lines(check_briefly(optimizer_class)) == [(kind, file, line)]


class LogsANorm(Static):
    def __init__(self, params):
        super().__init__(params)
        device = self.param_groups[0]["params"][0].device
        self.norm, self.gain = torch.zeros(()).to(device), torch.ones(1).to(device)

    def direction(self, grad, state):
        self.norm.copy_(grad.norm())
        return grad * self.gain


@pytest.mark.parametrize(
    "factory",
    [Static, LogsANorm, StaticLamb, cstorch.optim.AdamW, lambda p: static_optim.Lamb(p, lr=0.1)],
    ids=["torch", "attributes only written or read", "Static class", "Cerebras's own", "function"],
)
def test_sound_optimizer_passes(factory, cpu_backend):
    report = check_briefly(factory)
    assert report.ok, str(report)


def test_graphs_are_saved_and_nothing_else_is_left(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    check_briefly(static_optim.SGD, save_graphs="graphs")
    check_briefly(NotTraced)
    saved = {path.name: path.read_text() for path in tmp_path.rglob("*") if path.is_file()}
    assert sorted(saved) == ["step-1.cirh.mlir", "step-1.torch.mlir"]
    assert "cirh.MatMul" in saved["step-1.cirh.mlir"]
    assert capfd.readouterr() == ("", "")


@in_own_process
def test_an_empty_graph_is_not_a_pass():
    """With the script that pip installs in place of the real program."""
    start_backend = internals.lowering_backend

    def with_script_first(folder):
        os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
        return start_backend(folder)

    internals.lowering_backend = with_script_first
    observation = lowering.lower(Subject(NotLowered, {}, small_network(), steps=3))
    assert observation.graphs["step-1.cirh.mlir"].strip() == ""
    assert [finding.kind for finding in observation.findings] == [Kind.NOT_LOWERED]


def test_a_crash_is_reported():
    with pytest.raises(RuntimeError, match="status -9"):
        isolated(lambda: os.kill(os.getpid(), 9))


@in_own_process
def test_a_process_that_cannot_fork_starts_another():
    internals.lowering_backend("artifacts")
    report = check_briefly(lambda params: NotLowered(params))
    assert found_lines(report) == [("not-lowered", __file__, planted_line(NotLowered)[2])]


@in_own_process
def test_without_cluster_refuses_to_execute():
    with without_cluster(), pytest.raises(RuntimeError, match="needs compile_only=True"):
        model = cstorch.compile(torch.nn.Linear(2, 2), cstorch.backend("CSX"))
        for batch in batches(torch.ones(2, 2), 1):
            cstorch.step_closure(print)(cstorch.trace(model)(batch))
