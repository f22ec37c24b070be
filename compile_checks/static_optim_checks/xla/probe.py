"""Forward, backward and step must compile once, read nothing, and stay on the device."""

import gc
import itertools
import linecache
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial

import torch
import torch_xla
from torch import Tensor
from torch_xla.core import xla_model

from .. import blame
from ..findings import Finding, Kind, Location
from ..subject import Observation, Subject, Training, named_tensors, snapshot
from . import internals
from .internals import COMPILE, EXECUTION, FALLBACK_PREFIX, READ, Instruction

_SCALAR_READ = "aten::_local_scalar_dense"
_DYNAMIC_SHAPE = re.compile(r"nonzero|masked_select|unique|bincount|repeat_interleave")
_CONDITION = re.compile(r"\s*(if|elif|while|assert)\b")
_unused_sizes = itertools.count(1)
_DEVICE = torch_xla.device()


class _LazyTraining(Training):
    """Training on the XLA device. A step is traced by `iterate` and run by `torch_xla.sync`."""

    def __init__(self, subject: Subject, salt_size: int) -> None:
        gc.collect()  # Tensors of an earlier run must not leave the graph halfway through this one.
        torch_xla.sync()
        super().__init__(subject, _DEVICE)
        # XLA's cache cannot be emptied, and a graph that is already there would hide a recompile.
        # Updating a tensor of a new size makes every graph of this run new.
        self._salt = torch.zeros(salt_size).to(_DEVICE)

    def iterate(self, step: int) -> None:
        # Autograd has no thread for XLA if this process ran a backward pass before it loaded XLA.
        with torch.autograd.set_multithreading_enabled(False):
            super().iterate(step)
        self._salt.add_(1)

    def outputs(self) -> list[Tensor]:
        tensors = named_tensors(self.model, self.optimizer).values()
        return [tensor for tensor in tensors if tensor.device.type == "xla"]


def probe(subject: Subject) -> Observation:
    """Train while counting. After a fault, replay the run line by line to find its source."""
    salt_size = next(_unused_sizes)
    observation = Observation()
    interrupted: list[int] = []
    recompiled: list[int] = []
    try:
        training = _LazyTraining(subject, salt_size)
        for step in range(subject.steps):
            before = internals.activity()
            training.iterate(step)
            if internals.activity() != before:
                interrupted.append(step)
            if step == 0:
                observation.graphs["step-1.stablehlo.mlir"] = _stablehlo(training)
            torch_xla.sync()
            compiles = internals.activity()[COMPILE] - before[COMPILE]
            observation.compiles += compiles
            if compiles and step > 0:
                recompiled.append(step)
            observation.snapshots[step] = snapshot(training.model, training.optimizer)
        del training
        if interrupted or recompiled:
            with internals.source_lines():
                _replay(_LazyTraining(subject, salt_size), interrupted, recompiled, observation)
    except Exception as error:
        observation.findings.append(subject.failure(error))
    return observation


def _replay(
    training: _LazyTraining, interrupted: list[int], recompiled: list[int], observation: Observation
) -> None:
    subject = training.subject
    previous: Counter[Instruction] = Counter()
    for step in range(max(interrupted + recompiled) + 1):
        changes = blame.changes(internals.activity, partial(training.iterate, step))
        for line, before, after in changes:
            observation.findings.append(_interruption(after - before, line or subject.location))
        if step in interrupted and not changes:
            message = f"Step {step + 1} left the device, though not when it was replayed."
            observation.findings.append(Finding(Kind.GRAPH_BREAK, subject.location, message))
        current = internals.pending_instructions(training.outputs())
        if step in recompiled:
            observation.findings.append(_recompile(subject, step, previous, current))
            observation.graphs[f"step-{step + 1}.stablehlo.mlir"] = _stablehlo(training)
        previous = current
        torch_xla.sync()


def _stablehlo(training: _LazyTraining) -> str:
    return xla_model.get_stablehlo(training.outputs())


def _interruption(events: Counter[str], line: Location) -> Finding:
    """Name what a line did, when it should only have added to the graph."""
    fallbacks = sorted(e for e in events if e.startswith(FALLBACK_PREFIX) and e != _SCALAR_READ)
    names = ", ".join(fallbacks)
    if _DYNAMIC_SHAPE.search(names):
        return Finding(Kind.DYNAMIC_SHAPE, line, f"The shape from {names} depends on values.")
    if fallbacks:
        return Finding(Kind.CPU_FALLBACK, line, f"XLA runs {names} on the CPU.")
    if events[EXECUTION] and not events[READ] and not events[_SCALAR_READ]:
        return Finding(Kind.GRAPH_BREAK, line, "This runs the graph before the step is over.")
    if _CONDITION.match(linecache.getline(line.file, line.line)):
        return Finding(Kind.BRANCH, line, "Python waits for the device to branch on a tensor.")
    return Finding(Kind.HOST_READ, line, "A tensor is read to the host.")


def _recompile(
    subject: Subject, step: int, previous: Counter[Instruction], current: Counter[Instruction]
) -> Finding:
    prefix = f"Step {step + 1} compiles again"
    for verb, (operation, location) in _differences(previous, current):
        if location and not blame.is_machinery(location.file):
            message = f"{prefix}: this line {verb} `{operation}`."
            return Finding(Kind.RECOMPILE, location, message + _hint(operation))
    return Finding(Kind.RECOMPILE, subject.location, f"{prefix}: its inputs or outputs changed.")


def _differences(
    previous: Counter[Instruction], current: Counter[Instruction]
) -> Iterator[tuple[str, Instruction]]:
    """What changed between two graphs, likeliest cause first."""
    added = [("adds", instruction) for instruction in current - previous]
    dropped = [("drops", instruction) for instruction in previous - current]

    def rank(difference: tuple[str, Instruction]) -> tuple[bool, bool]:
        # An input carries the line that made it in the step before, so it seldom points right.
        operation = difference[1].operation
        return operation == "parameter", not operation.startswith("constant")

    return iter(sorted(added + dropped, key=rank))


def _hint(operation: str) -> str:
    if re.fullmatch(r"constant\(-?[01]\)", operation):
        return " XLA compiles in any Python number that is 0, 1 or -1, and new tensors of them."
    return ""
