"""Faults that need no compiler to show: in a checkpoint, and under a schedule."""

import random

import pytest
import torch

import static_optim
from static_optim.schedules import Linear
from static_optim_checks import Kind, resuming, scheduling
from static_optim_checks.causes import one_for_each
from static_optim_checks.eager import Reference
from static_optim_checks.subject import Subject
from static_optim_checks.workload import small_network
from tests.checks.planted import StateLeftOut, Static, planted_lines


def eager_faults(factory, notes=None, workload=None):
    reference = Reference(Subject(factory, {}, workload or small_network(), steps=6))
    faults = resuming.faults(reference, 0.0)
    faults += scheduling.faults(reference, [] if notes is None else notes)
    return one_for_each(reference.findings + faults)


class MomentumOnTheParameter(Static):
    def update(self, param, state, lr):
        param.trail = 0.9 * getattr(param, "trail", 0) + param.grad  # hidden-state
        param.sub_(lr * param.trail)


class HiddenAverage(Static):
    """Training never reads it, so the weights do not show that it is lost."""

    def __init__(self, params):
        super().__init__(params)
        self.clock.totals = [torch.zeros(1)]

    def direction(self, grad, state):
        self.clock.totals[0].data.add_(grad.norm())  # hidden-state
        return grad


class FlagThatResets(Static):
    is_first = True

    def step(self):
        if self.is_first:
            for state in self.state.values():
                state["velocity"].zero_()
            self.is_first = False  # resume
        super().step()


class StateThatLoadingCasts(Static):
    """torch's `load_state_dict` casts state to the parameter's dtype."""

    def __init__(self, params):
        super().__init__(params)
        for state in self.state.values():
            state["phase"] = torch.full((1,), 1e9, dtype=torch.float64)

    def direction(self, grad, state):
        state["phase"].add_(1)  # resume
        return grad * state["phase"].sin().float()


class CopiedRate(Static):
    def update(self, param, state, lr):
        param.sub_(0.1 * param.grad)  # ignored-schedule


class CopiedRateForBiases(Static):
    def update(self, param, state, lr):
        if param.ndim == 1:
            param.sub_(0.1 * param.grad)  # ignored-schedule
        else:
            super().update(param, state, lr)


class TwoLazyEntries(Static):
    def direction(self, grad, state):
        if "low" not in state:
            state["low"] = torch.zeros(1)  # lazy-state
            state["high"] = [torch.ones(1)]
        return grad


@pytest.mark.parametrize(
    "faulty",
    [
        MomentumOnTheParameter,
        HiddenAverage,
        FlagThatResets,
        StateLeftOut,
        StateThatLoadingCasts,
        CopiedRate,
        CopiedRateForBiases,
        TwoLazyEntries,
    ],
)
def test_a_fault_is_the_only_finding(faulty):
    found = [(f.kind.value, f.location.file, f.location.line) for f in eager_faults(faulty)]
    assert found == planted_lines(faulty)


def test_a_resume_that_differs_for_no_visible_reason_is_found():
    class OwnGenerator(Static):
        def __init__(self, params):
            super().__init__(params)
            self.generator = random.Random(0)

        def direction(self, grad, state):
            return grad * self.generator.random()

    (finding,) = eager_faults(OwnGenerator)
    assert finding.kind == Kind.RESUME and "a random generator" in finding.message


def test_a_checkpoint_that_cannot_be_saved_is_found():
    def factory(params):
        optimizer = Static(params)
        optimizer.param_groups[0]["shape"] = lambda x: x
        return optimizer

    (finding,) = eager_faults(factory)
    assert finding.kind == Kind.RESUME and "pickle" in finding.message


class DrawsFromTheGlobalGenerators(Static):
    def direction(self, grad, state):
        return grad * random.random() * torch.rand(1)


class CachesAConstant(Static):
    ones = None

    def direction(self, grad, state):
        self.ones = torch.ones(1) if self.ones is None else self.ones
        return grad * self.ones


class SavesItsAttribute(HiddenAverage):
    def state_dict(self):
        return super().state_dict() | {"totals": self.clock.totals}

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.clock.totals = saved["totals"]


@pytest.mark.parametrize(
    "sound", [DrawsFromTheGlobalGenerators, CachesAConstant, SavesItsAttribute]
)
def test_a_sound_optimizer_has_no_finding(sound):
    assert eager_faults(sound) == []


@pytest.mark.parametrize(
    ("package", "name", "kinds"),
    [
        ("schedulefree", "AdamWScheduleFree", [Kind.LAZY_STATE]),
        ("prodigyopt", "Prodigy", [Kind.LAZY_STATE]),
        ("pytorch_optimizer", "ApolloDQN", [Kind.LAZY_STATE, Kind.IGNORED_SCHEDULE]),
    ],
)
def test_other_libraries_optimizers_train_and_get_their_findings(package, name, kinds):
    findings = eager_faults(getattr(pytest.importorskip(package), name))
    assert list(dict.fromkeys(finding.kind for finding in findings)) == kinds


def test_a_decay_that_lr_does_not_scale_is_no_fault_where_there_is_no_gradient():
    class IndependentDecay(Static):
        def update(self, param, state, lr):
            super().update(param.mul_(0.99), state, lr)

    workload = small_network()
    torch.nn.init.zeros_(workload.model[2].weight)  # as in LoRA
    assert eager_faults(IndependentDecay, workload=workload) == []


@pytest.mark.parametrize(
    ("factory", "note"),
    [
        (lambda params: static_optim.SGD(params, lr=Linear(0.1, 0.0, 9)), "not a number"),
        (static_optim.Rprop, "Rprop's lr"),
    ],
)
def test_a_rate_that_cannot_be_scheduled_is_a_note(factory, note):
    notes = []
    assert eager_faults(factory, notes) == []
    assert note in notes[0]
