"""The user's own training step, under torch.compile."""

import pytest
import torch

import static_optim
from static_optim_checks import Kind, check
from tests.checks import planted
from tests.checks.planted import found_lines, planted_lines


def test_accumulation_a_scaler_and_a_scheduler_pass():
    scalers = []

    def own_step(model, optimizer):
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=2)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        scalers.append(scaler)

        def step(batch):
            for inputs, targets in zip(batch[0].chunk(2), batch[1].chunk(2), strict=True):
                scaler.scale((model(inputs) - targets).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()

        return step

    report = check(static_optim.SGD, arguments={"momentum": 0.9}, own_step=own_step, steps=4)
    assert report.ok, str(report)
    assert report.compiles == {"compile": 1}
    assert {scaler.get_scale() for scaler in scalers} == {32.0}
    assert "never changed lr" not in str(report) and "No forward pass" not in str(report)


def test_a_read_in_the_step_is_found_and_a_missing_scheduler_is_noted():
    report = check(planted.Static, own_step=planted.logging_the_loss, steps=3)
    assert found_lines(report) == planted_lines(planted.logging_the_loss)
    assert "never changed lr" in str(report)


def test_a_float_that_the_users_scheduler_moves_is_blamed_on_its_reader():
    class FloatRate(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.1})

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for param in group["params"]:
                    param.add_(param.grad, alpha=-group["lr"])  # recompile

    report = check(FloatRate, own_step=planted.scheduled, steps=3)
    assert found_lines(report) == planted_lines(FloatRate)


def test_what_only_the_users_step_can_train_is_not_called_faulty():
    class NeedsAScale(planted.Static):
        def step(self, scale):
            super().step()

    def own_step(model, optimizer):
        def step(batch):
            optimizer.zero_grad()
            model[0](batch[0]).sum().backward()
            model[2].weight.grad, model[2].bias.grad = torch.ones(4, 8), torch.ones(4)
            optimizer.step(scale=2)

        return step

    report = check(NeedsAScale, own_step=own_step, steps=3)
    assert report.ok, str(report)
    assert "No checkpoint or schedule was tried" in str(report)
    assert "No forward pass was compiled" in str(report)


def test_a_step_that_fails_is_a_finding_on_its_line():
    def own_step(model, optimizer):
        return lambda batch: model(batch)  # error

    report = check(planted.Static, own_step=own_step)
    assert found_lines(report) == planted_lines(own_step)
    assert report.findings[0].kind == Kind.ERROR


@pytest.mark.parametrize(
    ("own_step", "message"),
    [
        (lambda model, optimizer, batch: None, r"own_step must be a function of \(model, optim"),
        ("train.py:step", "own_step must be a function"),
        (lambda model, optimizer: None, "must return a function of the batch"),
    ],
)
def test_a_step_of_the_wrong_form_is_refused(own_step, message):
    with pytest.raises(ValueError, match=message):
        check(planted.Static, own_step=own_step)
