"""The validator's `cerebras` backend finds each kind of fault, on the right line."""

import os
import sys
from types import SimpleNamespace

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
from tests.checks.planted import Static, found_lines, planted_lines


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

    def state_dict(self):
        """A checkpoint keeps it, but Cerebras does not look inside other objects."""
        return super().state_dict() | {"count": SimpleNamespace(tensor=self.count)}

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.count = saved["count"].tensor


class ReplacedAttribute(CounterOutsideState):
    def direction(self, grad, state):
        self.count = self.count + 1  # not-lowered
        return grad / self.count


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


class PythonPeriod(Static):
    def direction(self, grad, state):
        self.clock.calls += 1  # resume
        if self.clock.calls > 8:  # from the third step
            return grad.sign()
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
    HalfProduct,
    HalfProductInHook,
    planted.CounterInState,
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
    assert found_lines(check_briefly(optimizer_class)) == planted_lines(optimizer_class)


@pytest.mark.parametrize(
    ("optimizer_class", "symptom"),
    [
        (planted.HiddenMomentum, "is not an output"),
        (planted.StateLeftOut, "is not an output"),
        (PythonPeriod, "Cerebras repeats step 1"),
    ],
)
def test_what_cerebras_shows_joins_the_cause_that_eager_mode_finds(optimizer_class, symptom):
    report = check_briefly(optimizer_class)
    assert found_lines(report) == planted_lines(optimizer_class)
    assert symptom in report.findings[0].message.partition("On cerebras:")[2]


def test_a_given_model_is_checked_and_a_product_in_its_loss_may_be_cast():
    report = check_briefly(Static, workload=planted.workload_of(planted.FaultyModel))
    assert found_lines(report) == planted_lines(planted.FaultyModel)[:1]
    workload = planted.workload_of(torch.nn.Linear)
    workload = workload._replace(loss=lambda model, x: (model(x).float() @ x.T).float().sum())
    report = check_briefly(Static, workload=workload)
    assert report.ok, str(report)


def test_a_caller_who_has_silenced_logging_gets_no_false_pass(caplog):
    caplog.set_level(100, "cerebras")
    assert found_lines(check_briefly(NotTraced)) == planted_lines(NotTraced)
    with pytest.raises(RuntimeError, match="warnings silenced"), without_cluster():
        pass


def test_cerebrass_own_scaler_and_scheduler_lower_in_the_users_step():
    def own_step(model, optimizer):
        if not isinstance(optimizer, cstorch.optim.Optimizer):  # in eager mode
            return planted.scheduled(model, optimizer)
        scheduler = cstorch.optim.lr_scheduler.LinearLR(optimizer, 0.1, 0.0, total_iters=3)
        scaler = cstorch.amp.GradScaler("dynamic")

        def step(batch):
            loss = (model(batch[0]) - batch[1]).square().mean()
            cstorch.amp.optimizer_step(loss, optimizer, scaler)
            scheduler.step()
            return loss

        return step

    report = check_briefly(static_optim.SGD, own_step=own_step)
    assert report.ok, str(report)
    assert "CPU backend cannot run your step" in str(report)


def test_the_users_own_step_is_lowered_and_torchs_scheduler_has_no_effect_in_it():
    report = check_briefly(static_optim.SGD, own_step=planted.accumulating)
    assert report.ok, str(report)
    assert report.costs["cerebras"].operations > 20
    (finding,) = check_briefly(static_optim.SGD, own_step=planted.scheduled).findings
    assert (finding.kind, finding.location.source) == (Kind.RECOMPILE, "scheduler.step()")


@pytest.mark.parametrize(
    "factory",
    [
        planted.LogsANorm,
        planted.NeedsTrain,
        planted.with_rate_on_device,
        StaticLamb,
        cstorch.optim.AdamW,
        lambda params: static_optim.Lamb(params, lr=0.1),
    ],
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
    assert found_lines(report) == planted_lines(NotLowered)


@in_own_process
def test_without_cluster_refuses_to_execute():
    with without_cluster(), pytest.raises(RuntimeError, match="needs compile_only=True"):
        model = cstorch.compile(torch.nn.Linear(2, 2), cstorch.backend("CSX"))
        for batch in batches(torch.ones(2, 2), 1):
            cstorch.step_closure(print)(cstorch.trace(model)(batch))
