"""Installed outside the checkout, the package trains."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TRAIN = """
import pathlib, torch, static_optim, static_optim_backends.cuda, static_optim_checks
for package in (static_optim, static_optim_backends, static_optim_checks):
    folder = pathlib.Path(package.__file__).parent
    assert folder.parent.name == "site" and (folder / "py.typed").exists(), folder
assert (pathlib.Path(static_optim_backends.cuda.__file__).parent / 'snapshot.cpp').exists()
weight = torch.ones(4, requires_grad=True)
optimizer = static_optim.AdamW([weight], lr=0.1)
for _ in range(10):
    optimizer.zero_grad()
    weight.square().sum().backward()
    optimizer.step()
assert weight.abs().max() < 0.2
"""


def pip(command, *arguments):
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", command, *options, *arguments], check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains(source, tmp_path):
    if source == "wheel":
        pip("wheel", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    pip("install", "--target", tmp_path / "site", requirement)
    assert (tmp_path / "site" / "bin" / "static-optim").exists()
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", TRAIN], cwd=tmp_path, env=environment, check=True)
