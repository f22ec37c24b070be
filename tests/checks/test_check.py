"""What `check` accepts, what it refuses, and what it leaves alone."""

import copy
import doctest
import logging
import random
import warnings
from functools import partial

import pytest
import torch
from torch import nn

import static_optim_checks
from static_optim_checks import (
    Kind,
    MissingBackendError,
    Workload,
    assert_static,
    check,
    installed_backends,
)
from tests.checks import planted


def classifier(*middle):
    model = nn.Sequential(nn.Embedding(5, 4), *middle, nn.Linear(4, 5))
    batch = {"tokens": torch.arange(5), "labels": torch.arange(5).flip(0)}

    def loss(model, batch):
        return nn.functional.cross_entropy(model(batch["tokens"]), batch["labels"])

    return Workload(model, batch, loss)


def test_the_users_model_is_trained_as_a_copy():
    workload, shapes = classifier(), set()
    weights, generator_state = copy.deepcopy(workload.model.state_dict()), torch.get_rng_state()

    def factory(params):
        shapes.update(param.shape for param in params)
        return planted.Static(params)

    assert check(factory, workload=workload, steps=3).ok
    assert shapes == {(5, 4), (5,)}
    torch.testing.assert_close(workload.model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_logs_and_warnings_are_kept_quiet_and_the_callers_settings_come_back(caplog, recwarn):
    def noisy(params):
        warnings.warn(f"{random.random()}", stacklevel=1)
        logging.getLogger("noisy").error("during")
        return planted.Crash(params)

    generator_state = random.getstate()
    assert not check(noisy).ok
    logging.getLogger("noisy").error("after")
    warnings.warn("after", stacklevel=1)
    assert caplog.messages == [str(warning.message) for warning in recwarn] == ["after"]
    assert random.getstate() == generator_state


def test_the_examples_in_docstrings_run():
    runner = doctest.DocTestRunner()
    for name in static_optim_checks.__all__:
        (example, *_) = doctest.DocTestFinder().find(getattr(static_optim_checks, name))
        failed, attempted = runner.run(example)
        assert attempted and not failed, name


def test_a_random_model_is_checked_but_not_compared():
    report = check(planted.Static, workload=classifier(nn.Dropout()), steps=3)
    assert report.ok
    assert "Not compared with eager" in str(report)


def test_an_optimizer_for_matrices_gets_matrices():
    def for_matrices(params):
        if any(param.ndim != 2 for param in params):
            raise ValueError("matrices only")
        return planted.Static(params)

    report = check(for_matrices, steps=3)
    assert report.ok and "Only matrices were trained" in str(report)
    with pytest.raises(ValueError, match=r"Cannot build for_matrices.*matrices only"):
        check(for_matrices, workload=classifier())


def test_an_optimizer_that_requires_a_closure_gets_one():
    class Closure(planted.Static):
        def step(self, closure):
            closure()
            super().step()

    report = check(Closure, steps=3)
    assert Kind.ERROR not in {finding.kind for finding in report.findings}
    assert report.compiles["compile"] > 0


def test_arguments_reach_the_constructor_and_are_not_changed():
    lr, seen = torch.tensor([0.25]), set()

    def factory(params, lr, flavour):
        seen.add((float(lr), flavour))
        optimizer = planted.Static(params)
        optimizer.param_groups[0]["lr"] = lr
        return optimizer

    assert check(partial(factory, flavour="plain"), arguments={"lr": lr}, steps=3).ok
    assert seen == {(0.25, "plain")}


def test_an_optimizer_of_other_parameters_does_not_pass():
    others = list(nn.Linear(2, 2).parameters())
    (finding,) = check(lambda params: torch.optim.SGD(others), steps=3).findings
    assert "no weight has moved" in finding.message


def test_the_tolerance_can_be_set():
    report = check(planted.BackendDependent, steps=3, tolerance=0.02)
    assert report.ok and "up to 2% were let through" in str(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backends": "tpu"}, "Unknown backend 'tpu'"),
        ({"backends": []}, "backends is empty"),
        ({"workload": nn.Linear(1, 1)}, r"workload must be \(model, batch, loss\)"),
        ({"workload": (nn.Tanh(), None, print)}, "has no parameters"),
        ({"steps": 1}, "steps must be at least 3"),
        ({"tolerance": float("nan")}, "tolerance must be finite"),
        ({"arguments": {"rate": 1}}, "unexpected keyword argument 'rate'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        check(planted.Static, **options)


def test_only_a_factory_of_optimizers_is_accepted():
    with pytest.raises(ValueError, match="got an instance of Static"):
        check(planted.Static(nn.Linear(1, 1).parameters()))
    with pytest.raises(ValueError, match="returned a list"):
        check(lambda params: params)


@pytest.mark.parametrize("backend", ["xla", "cerebras"])
def test_a_missing_backend_is_an_error(backend):
    if backend in installed_backends():
        pytest.skip(f"{backend} is installed")
    with pytest.raises(MissingBackendError, match=rf"pip install '\.\[{backend}\]'"):
        check(planted.Static, backends=["compile", backend])


def test_the_one_line_form_fails_with_the_report():
    with pytest.raises(AssertionError, match=r"(?s)host-read.*norm\(\)\.item\(\).*Fix: "):
        assert_static(planted.HostRead, steps=3)
