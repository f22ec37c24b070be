"""Run the eager reference and each backend's probe, and gather what they find."""

import contextlib
import functools
import inspect
import logging
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from . import resuming, scheduling
from .backends import BACKENDS, Probe, load_probe
from .causes import Causes, one_for_each
from .eager import FULL_PRECISION_TOLERANCE, HALF_PRECISION_TOLERANCE, Reference
from .findings import Finding
from .randomness import Generators
from .report import Report
from .subject import Subject, available
from .workload import OwnStep, Workload, small_network

DEFAULT_STEPS = 12  # Enough to pass through work that is due every tenth step.


def check(
    factory: Callable[..., Optimizer],
    *,
    backends: str | Sequence[str] = "compile",
    arguments: Mapping[str, Any] | None = None,
    workload: Workload | None = None,
    own_step: OwnStep | None = None,
    device: torch.device | str = "cpu",
    steps: int = DEFAULT_STEPS,
    tolerance: float | None = None,
    save_graphs: str | os.PathLike[str] | None = None,
) -> Report:
    """Train with an optimizer under a moving schedule, and report all that is not static.

    Args:
        factory: An optimizer class, or a function from parameters to an optimizer. If its first
            argument is named `model` or annotated as a `Module`, it is given the model instead.
        backends: Any of "compile", "inductor", "xla", "torchax" and "cerebras". The first two
            empty Dynamo's caches, as `torch.compiler.reset()` does.
        arguments: Keyword arguments for the factory. Tensors are copied to the backend's device.
        workload: Your own model, batch and loss, in place of a small network. They are copied.
        own_step: A function of the model and the optimizer, which builds any scaler and scheduler
            and returns your training step, a function of the batch.
        device: Where the eager run, "compile" and "inductor" train: the CPU or a GPU.
        steps: How many steps to train.
        tolerance: How far weights may be from eager's, as a share of the distance they have
            moved. By default 0.001, or 0.05 if there is half-precision arithmetic.
        save_graphs: A folder for the FX, StableHLO and CIRH graphs.

    Raises:
        MissingBackendError: A backend is not installed.
        ValueError: An argument is wrong, or the factory cannot build the optimizer.

    >>> report = check(torch.optim.SGD, arguments={"momentum": 0.9}, steps=3)
    >>> report.findings[0].kind.value
    'lazy-state'
    """
    names = [backends] if isinstance(backends, str) else list(backends)
    _validate(factory, names, own_step, steps, tolerance)
    device = available(device)
    torch.empty(0, device=device)  # A GPU has no generator to record until it is used.
    chosen = small_network() if workload is None else _as_workload(workload)
    arguments = dict(arguments or {})
    if isinstance(factory, functools.partial) and not factory.args:
        arguments = factory.keywords | arguments
        factory = factory.func  # For its name and its source line.
    name = _qualified_name(factory)
    folder = None if save_graphs is None else Path(save_graphs) / re.sub(r"[^\w.]", "_", name)
    with quietly():
        probes = {backend: load_probe(backend) for backend in names}
        given = workload is not None
        subject = Subject(factory, arguments, chosen, steps, own_step, given, device=device)
        return _examine(name, subject, probes, tolerance, folder)


def assert_static(factory: Callable[..., Optimizer], **options: Any) -> None:
    """`check`, for a test suite: any finding raises an AssertionError that holds the report.

    >>> import static_optim
    >>> assert_static(static_optim.SGD, steps=3)
    """
    __tracebackhide__ = True  # pytest then points at the caller.
    report = check(factory, **options)
    if not report.ok:
        raise AssertionError(f"{report.optimizer} is not static.\n\n{report}")


def _validate(
    factory: Any, backends: list[str], own_step: Any, steps: int, tolerance: float | None
) -> None:
    if not callable(factory):
        raise ValueError(
            f"Expected an optimizer class, or a function that builds an optimizer, "
            f"but got an instance of {type(factory).__name__}."
        )
    if own_step is not None:
        try:
            inspect.signature(own_step).bind("model", "optimizer")
        except TypeError as error:
            expected = "a function of (model, optimizer) that returns step(batch)"
            raise ValueError(f"own_step must be {expected}: {error}") from None
    if not backends:
        raise ValueError("backends is empty, so nothing would be checked.")
    if steps < 3:
        raise ValueError(f"steps must be at least 3 to show a recompile, but is {steps}.")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be finite and not negative, but is {tolerance}.")


def _as_workload(given: Any) -> Workload:
    match given:
        case (torch.nn.Module() as model, batch, loss) if callable(loss):
            if not list(model.parameters()):
                raise ValueError("The workload's model has no parameters.")
            return Workload(model, batch, loss)
    raise ValueError("workload must be (model, batch, loss), with a Module and a function.")


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The report says what the compilers would log. All is as the caller had it afterwards."""
    generators, disabled = Generators.now(), logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)
        generators.restore()


def _examine(
    name: str,
    subject: Subject,
    probes: dict[str, Probe],
    tolerance: float | None,
    folder: Path | None,
) -> Report:
    compiles, costs = dict.fromkeys(probes, 0), {}
    reference = _first_reference(name, subject, tolerance)
    if reference.failed:
        return Report(name, compiles, reference.findings, ["No backend ran: eager failed."])
    notes = list(_limits(reference, probes))
    findings = reference.findings + _eager_faults(reference, tolerance, notes)
    causes = Causes(reference)
    for backend, probe in probes.items():
        observation = probe(reference.subject)
        found = [
            *map(causes.locate, observation.findings),
            *map(causes.explain, observation.recompiles),
        ]
        allowed = reference.tolerance
        if (
            observation.has_half_products
            and tolerance is None
            and allowed < HALF_PRECISION_TOLERANCE
        ):
            allowed = HALF_PRECISION_TOLERANCE
            observation.notes.append(
                f"It multiplies in 16 bits, so differences up to {allowed:.0%} were let through. "
                "Newton-Schulz can exceed that on an update of low rank, unless ns_float32 is set."
            )
        if not reference.is_random:
            found += reference.compare(observation.snapshots, allowed)
        findings += [replace(finding, backend=backend) for finding in found]
        notes += [f"On {backend}: {note}" for note in observation.notes]
        compiles[backend] = observation.compiles
        if cost := observation.cost():
            costs[backend] = cost
        if folder is not None:
            _save(observation.graphs, folder, "inductor-" if backend == "inductor" else "")
    return Report(name, compiles, one_for_each(findings), notes, costs)


def _first_reference(name: str, subject: Subject, tolerance: float | None) -> Reference:
    """Take the first workload that the optimizer can step on; some refuse all but matrices."""
    candidates = [subject]
    if not subject.has_own_workload:
        candidates.append(replace(subject, workload=small_network(bias=False)))
    built, errors = [], []
    for candidate in candidates:
        try:
            built.append(Reference(candidate, tolerance))
        except Exception as error:
            errors.append(error)
        if built and built[-1].snapshots:
            return built[-1]
    if built:
        return built[0]  # It reports why it cannot step.
    cause = f"{type(errors[-1]).__name__}: {errors[-1]}"
    raise ValueError(f"Cannot build {name}. {cause}") from errors[-1]


def _eager_faults(reference: Reference, tolerance: float | None, notes: list[str]) -> list[Finding]:
    """The checks that need a loop whose schedule and checkpoint the validator controls."""
    if reference.subject.own_step is not None:
        reference = Reference(replace(reference.subject, own_step=None))
        if reference.failed:
            reason = reference.findings[-1].message
            notes.append(f"No checkpoint or schedule was tried, as a plain loop fails: {reason}")
            return []
        notes.append("The checkpoint was tried in a plain loop, without your scaler or scheduler.")
    return resuming.faults(reference, tolerance or 0.0) + scheduling.faults(reference, notes)


def _limits(reference: Reference, backends: Collection[str]) -> Iterator[str]:
    """What this check cannot tell, whatever the backends find."""
    subject = reference.subject
    model = subject.workload.model
    if not subject.has_own_workload:
        yield "No model of yours was checked. Give a workload to check its forward and backward."
        if all(param.ndim == 2 for param in model.parameters()):
            yield "Only matrices were trained, since the optimizer fails on biases."
    elif not model.training:
        yield "The model is in eval mode, so what it does only in training did not run."
    yield f"Only {subject.steps} steps ran, on one batch, so rarer work and other shapes did not."
    if subject.own_step is None:
        yield "Only lr was scheduled, with no accumulation or scaler. Give your own step for those."
    elif len(reference.rates) == 1:
        yield "Your step never changed lr, so no backend was tried under a scheduler."
    if "inductor" in backends and torch.device(subject.device).type == "cpu":
        yield "Inductor wrote code for the CPU. Give a device to check what it writes for a GPU."
    if reference.has_eval_mode:
        yield "The validator did not call the optimizer's eval()."
    if reference.is_random:
        yield "Not compared with eager: training draws random numbers."
    elif reference.tolerance > FULL_PRECISION_TOLERANCE:
        yield f"Differences from eager of up to {100 * reference.tolerance:g}% were let through."
    if others := [backend for backend in BACKENDS if backend not in backends]:
        yield f"These backends did not run: {', '.join(others)}."


def _qualified_name(factory: Callable[..., Any]) -> str:
    """The shortest path that imports the factory, such as "torch.optim.SGD"."""
    name = getattr(factory, "__name__", type(factory).__name__)
    packages = getattr(inspect.getmodule(factory), "__name__", "").split(".")
    for depth in range(1, len(packages) + 1):
        module = ".".join(packages[:depth])
        if getattr(sys.modules.get(module), name, None) is factory:
            return f"{module}.{name}"
    return name


def _save(graphs: Mapping[str, str], folder: Path, prefix: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for file_name, text in graphs.items():
        (folder / (prefix + file_name)).write_text(text, encoding="utf-8")
