"""`static-optim check`."""

import argparse
import ast
import contextlib
import faulthandler
import importlib
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

import static_optim

from .backends import BACKENDS, installed_backends
from .catalogue import exported_optimizers
from .models import MODELS, built_in
from .report import Report, render
from .validator import DEFAULT_STEPS, check
from .workload import Workload


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("optimizers", nargs="*", metavar="MODULE:NAME", help="such as torch.optim:SGD or a.py:Mine")
    add("--all", action="store_true", help="check every optimizer of static_optim")
    add(
        "--backend",
        action="append",
        choices=list(BACKENDS),
        help="repeatable; by default compile, or with --all every backend that is installed",
    )
    add(
        "--arg",
        action="append",
        default=[],
        type=keyword,
        metavar="NAME=VALUE",
        help="a constructor argument, such as betas=0.9,0.99; repeatable",
    )
    add(
        "--model",
        metavar="NAME",
        help=f"{', '.join(MODELS)}, or a MODULE:NAME that returns (model, batch, loss)",
    )
    add(
        "--device",
        default="cpu",
        help="for eager mode and torch.compile: cpu, or a GPU such as cuda",
    )
    add(
        "--own-step",
        metavar="MODULE:NAME",
        help="a function of (model, optimizer) that returns your own step(batch)",
    )
    add("--steps", type=int, default=DEFAULT_STEPS, help="how many steps to train (%(default)s)")
    add("--tolerance", type=float, help="the allowed difference from eager, relative to the update")
    add("--save-graphs", metavar="FOLDER", help="save the FX, StableHLO and CIRH graphs")
    add("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    """Return 0 if all is static, 1 on a finding, and 2 if the check could not be made."""
    os.environ.setdefault("PJRT_DEVICE", "CPU")  # Or torch_xla would look for a TPU.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    if not faulthandler.is_enabled():  # XLA aborts the process on some operations. Show the line.
        faulthandler.enable(file=2, all_threads=False)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # The report alone goes to stdout.
            reports = _check_each(args)
    except (ImportError, OSError, ValueError) as error:
        print(f"static-optim check: {error}", file=sys.stderr)
        return 2
    except Exception:  # Python's own status would be 1, which here means a finding.
        traceback.print_exc()
        return 2
    print(json.dumps([r.to_dict() for r in reports], indent=2) if args.json else render(reports))
    return 0 if all(report.ok for report in reports) else 1


def _check_each(args: argparse.Namespace) -> list[Report]:
    factories = list(exported_optimizers().values()) if args.all else []
    factories += map(imported, args.optimizers)
    if not factories:
        raise ValueError("Name an optimizer, such as torch.optim:SGD, or pass --all.")
    options = {
        "arguments": dict(args.arg),
        "workload": _load_workload(args.model) if args.model else None,
        "own_step": imported(args.own_step) if args.own_step else None,
        "device": args.device,
        "steps": args.steps,
        "tolerance": args.tolerance,
        "save_graphs": args.save_graphs,
    }
    return [check(factory, backends=_backends(args, factory), **options) for factory in factories]


def _backends(args: argparse.Namespace, factory: Any) -> list[str]:
    if args.backend or not args.all:
        return args.backend or ["compile"]
    try:
        static_optim.functional(
            getattr(factory, "func", factory), **getattr(factory, "keywords", {})
        )
    except (TypeError, ValueError):
        return [backend for backend in installed_backends() if backend != "torchax"]
    return installed_backends()


def keyword(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, but got {text!r}")
    # As a string, "false" would count as true.
    value = {"true": "True", "false": "False", "none": "None"}.get(value.lower(), value)
    try:
        return name, ast.literal_eval(value)
    except (SyntaxError, ValueError):
        return name, value


def imported(reference: str) -> Any:
    """Find `package.module:name`, from the working folder too, or `path/to/file.py:name`."""
    module, _, name = reference.rpartition(":")
    if not module or not name:
        raise ValueError(f"Expected MODULE:NAME, such as torch.optim:SGD, but got {reference!r}.")
    folder = Path.cwd()
    if module.endswith(".py"):
        path = Path(module).resolve(strict=True)
        folder, module = path.parent, path.stem
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        found = importlib.import_module(module)
    except Exception as error:
        raise ImportError(f"Cannot import {module}. {type(error).__name__}: {error}") from error
    if not hasattr(found, name):
        raise ImportError(f"{found.__file__} has no {name!r}.")
    return getattr(found, name)


def _load_workload(reference: str) -> Workload:
    if reference in MODELS:
        return built_in(reference)
    make = imported(reference)
    try:
        return Workload(*make())
    except TypeError as error:
        raise ValueError(f"{reference}() must return (model, batch, loss). {error}") from error
