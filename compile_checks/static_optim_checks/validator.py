"""Run the eager reference and each backend's probe, and gather what they find."""

import functools
import inspect
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from .backends import load_probe
from .eager import Reference
from .findings import Finding
from .report import Report
from .subject import Subject, Training
from .workload import Workload, small_network

DEFAULT_STEPS = 12  # Enough to pass through work that is due every tenth step.


def check(
    factory: Callable[..., Optimizer],
    *,
    backends: str | Sequence[str] = "compile",
    arguments: Mapping[str, Any] | None = None,
    workload: Workload | None = None,
    steps: int = DEFAULT_STEPS,
    tolerance: float | None = None,
    save_graphs: str | os.PathLike[str] | None = None,
) -> Report:
    """Train with an optimizer under a moving schedule, and report all that is not static.

    Args:
        factory: An optimizer class, or a function from parameters to an optimizer. If its first
            argument is named `model` or annotated as a `Module`, it is given the model instead.
        backends: Any of "compile", "xla" and "cerebras". Checking "compile" empties Dynamo's
            caches, as `torch.compiler.reset()` does.
        arguments: Keyword arguments for the factory.
        workload: Your own model, batch and loss, in place of a small network. They are copied.
        steps: How many steps to train.
        tolerance: How far weights may be from eager's, as a share of the distance they have
            moved. By default 0.001, or 0.05 if there is half-precision arithmetic.
        save_graphs: A folder for the FX, StableHLO and CIRH graphs.

    Raises:
        MissingBackendError: A backend is not installed.
        ValueError: An argument is wrong, or the factory cannot build the optimizer.
    """
    names = [backends] if isinstance(backends, str) else list(backends)
    _validate(factory, names, steps, tolerance)
    probes = {name: load_probe(name) for name in names}
    arguments = dict(arguments or {})
    if isinstance(factory, functools.partial) and not factory.args:
        arguments = factory.keywords | arguments
        factory = factory.func  # For its name and its source line.

    with torch.random.fork_rng(devices=[]):
        subject = _choose_subject(factory, arguments, workload, steps)
        reference = Reference(subject, tolerance)
        name, compiles = _qualified_name(factory), dict.fromkeys(probes, 0)
        findings = list(reference.findings)
        if not reference.snapshots:
            return Report(name, compiles, _distinct(findings), ["No backend ran: eager failed."])
        for backend, probe in probes.items():
            observation = probe(subject)
            if not reference.is_random:
                observation.findings.extend(reference.compare(observation.snapshots))
            findings += [replace(finding, backend=backend) for finding in observation.findings]
            compiles[backend] = observation.compiles
            if save_graphs is not None:
                _save(observation.graphs, Path(save_graphs) / re.sub(r"[^\w.]", "_", name))
    notes = ["Not compared with eager: training draws random numbers."] * reference.is_random
    return Report(name, compiles, _distinct(findings), notes)


def assert_static(factory: Callable[..., Optimizer], **options: Any) -> None:
    """`check`, for a test suite: any finding raises an AssertionError that holds the report."""
    __tracebackhide__ = True  # pytest then points at the caller.
    report = check(factory, **options)
    if not report.ok:
        raise AssertionError(f"{report.optimizer} is not static.\n\n{report}")


def _validate(factory: Any, backends: list[str], steps: int, tolerance: float | None) -> None:
    if not callable(factory):
        raise ValueError(
            f"Expected an optimizer class, or a function that builds an optimizer, "
            f"but got an instance of {type(factory).__name__}."
        )
    if not backends:
        raise ValueError("backends is empty, so nothing would be checked.")
    if steps < 3:
        raise ValueError(f"steps must be at least 3 to show a recompile, but is {steps}.")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be finite and not negative, but is {tolerance}.")


def _choose_subject(
    factory: Callable[..., Optimizer],
    arguments: dict[str, Any],
    workload: Workload | None,
    steps: int,
) -> Subject:
    """Take the first workload that the optimizer can step on; some refuse all but matrices."""
    workloads = [small_network(), small_network(bias=False)] if workload is None else [workload]
    built, errors = [], []
    for candidate in workloads:
        subject = Subject(factory, arguments, candidate, steps)
        try:
            training = Training(subject)
            built.append(subject)
            training.iterate(0)
        except Exception as error:
            errors.append(error)
        else:
            return subject
    if built:
        return built[0]  # The eager run reports why it cannot step.
    cause = f"{type(errors[-1]).__name__}: {errors[-1]}"
    raise ValueError(f"Cannot build {_qualified_name(factory)}. {cause}") from errors[-1]


def _qualified_name(factory: Callable[..., Any]) -> str:
    """The shortest path that imports the factory, such as "torch.optim.SGD"."""
    name = getattr(factory, "__name__", type(factory).__name__)
    packages = getattr(inspect.getmodule(factory), "__name__", "").split(".")
    for depth in range(1, len(packages) + 1):
        module = ".".join(packages[:depth])
        if getattr(sys.modules.get(module), name, None) is factory:
            return f"{module}.{name}"
    return name


def _distinct(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each kind and line, though the line runs for each step and parameter."""
    first: dict[object, Finding] = {}
    for finding in findings:
        first.setdefault((finding.backend, finding.kind, finding.location), finding)
    return list(first.values())


def _save(graphs: Mapping[str, str], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for file_name, text in graphs.items():
        (folder / file_name).write_text(text, encoding="utf-8")
