import json
import subprocess
import sys

import pytest

from static_optim_checks import exported_optimizers, installed_backends
from static_optim_checks.cli import main
from tests.checks import planted

USER_FILE = """
import torch
from tests.checks.planted import Static

def build(params, betas, label, flag):
    assert (betas, label, flag) == ((0.9, 2e-4), "plain", False)
    assert [param.shape for param in params] == [(2, 3), (2,)]
    print("noise")
    return Static(params)

def workload():
    return torch.nn.Linear(3, 2), torch.ones(4, 3), lambda model, batch: model(batch).sum()

def own_step(model, optimizer):
    def step(batch):
        optimizer.zero_grad()
        model(batch).cos().sum().backward()
        optimizer.step()
    return step
"""


def test_a_users_optimizer_model_and_step_pass_and_graphs_are_saved(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "users_file.py").write_text(USER_FILE)
    arguments = "--arg betas=0.9,2e-4 --arg label=plain --arg flag=false"
    command = f"check users_file.py:build {arguments} --model users_file:workload --save-graphs out"
    assert main([*command.split(), "--own-step", "users_file:own_step"]) == 0
    output = capsys.readouterr().out
    assert "Of your own step" in output and "ms of the host's time" in output
    assert output.splitlines()[:3] == [
        "| Optimizer        | compile |",
        "| ---------------- | ------- |",
        "| users_file.build | pass    |",
    ]
    assert ".sub_(" in (tmp_path / "out/users_file.build/step-1.fx.py").read_text()
    assert "linear" in (tmp_path / "out/users_file.build/forward-1.fx.py").read_text()


def test_a_finding_fails_the_process_and_comes_as_json(request):
    targets = ["tests.checks.planted:Static", "tests.checks.planted:HostRead"]
    command = [sys.executable, "-m", "static_optim_checks", "check", *targets, "--json"]
    process = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (1, "")
    passed, failed = json.loads(process.stdout)
    assert (passed["ok"], failed["ok"]) == (True, False)
    (finding,) = failed["findings"]
    found = tuple(finding[key] for key in ("kind", "file", "line"))
    assert [found] == planted.planted_lines(planted.HostRead)
    assert finding["backend"] == "compile"
    assert finding["fix"]
    assert passed["costs"]["compile"]["operations"] > 0
    assert "No model of yours was checked" in passed["notes"][0]


def test_all_means_every_export_on_every_installed_backend(capsys):
    assert main(["check", "--all", "--json", "--model", "tests.checks.planted:failing_model"]) == 1
    reports = json.loads(capsys.readouterr().out)
    assert [r["optimizer"] for r in reports] == [f"static_optim.{n}" for n in exported_optimizers()]
    assert all(list(report["compiles"]) == installed_backends() for report in reports)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Name an optimizer"),
        ("SGD", "Expected MODULE:NAME"),
        ("no_such_module:SGD", "No module named 'no_such_module'"),
        ("no_such_file.py:SGD", "no_such_file.py"),
        ("torch.optim:Sgd", "has no 'Sgd'"),
        ("torch.optim:SGD --arg lr=-1", "Invalid learning rate"),
        ("torch.optim:SGD --model torch.nn:Identity", "must return (model, batch, loss)"),
        ("static_optim:SophiaG", "'bs'"),
    ],
)
def test_bad_input_is_neither_a_pass_nor_a_finding(arguments, message, capsys):
    assert main(["check", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.skipif("xla" in installed_backends(), reason="torch_xla is installed")
def test_a_missing_backend_gives_the_install_command(capsys):
    assert main(["check", "torch.optim:SGD", "--backend", "xla"]) == 2
    assert "pip install '.[xla]'" in capsys.readouterr().err
