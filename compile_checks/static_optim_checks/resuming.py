"""Does a new optimizer that loads a checkpoint carry on as the old one would have?"""

import io
from collections.abc import Iterator

import torch

from . import blame
from .eager import Reference, unequal
from .findings import Finding, Kind
from .holdings import as_written, is_state
from .randomness import Generators
from .subject import Training, start_training


def faults(reference: Reference, tolerance: float) -> list[Finding]:
    try:
        return list(_faults(reference, tolerance))
    except Exception as error:
        line = blame.raised_at(error) or reference.subject.location
        return [Finding(Kind.RESUME, line, f"Saving and resuming fails: {blame.summary(error)}")]


def _faults(reference: Reference, tolerance: float) -> Iterator[Finding]:
    subject = reference.subject
    middle, last = subject.steps // 2 + 1, subject.steps - 1
    original = Training(subject)
    for step in range(middle):
        original.iterate(step)
    resumed = _resume(original)
    lost = lasting = unequal(original.snapshot(), resumed.snapshot())
    for step in range(middle, subject.steps):
        resumed.iterate(step)
        # A cache, or a norm kept for logging, is right again after a step.
        lasting = lasting & unequal(reference.snapshots[step], resumed.snapshot())
    errors = reference.errors(last, resumed.snapshot(), tolerance)
    weight = next((name for name in reference.weights if name in errors), None)

    hidden = {name for name in lasting - reference.numbers if not is_state(name)}
    culprits = reference.writers((lasting or lost) if weight else hidden)
    outcome = ""
    if weight:
        outcome = (
            f"\nA run that resumes after step {middle} ends with {weight} off by "
            f"{100 * errors[weight]:.3g}% of its update."
        )
    for name, line in culprits.items():
        if name in hidden:
            message = f"{as_written(name)} changes outside optimizer.state, so a checkpoint loses "
            yield Finding(Kind.HIDDEN_STATE, line, f"{message}it.{outcome}")
        else:
            message = f"A checkpoint does not restore {as_written(name)}.{outcome}"
            yield Finding(Kind.RESUME, line, message)
    if weight and not culprits:
        suspects = "a global, a random generator, or a reference to state that loading replaces"
        yield Finding(Kind.RESUME, subject.location, f"{outcome.strip()} Look for {suspects}.")


def _resume(original: Training) -> Training:
    """As a trainer does it in a new process: through a file, with the random generators."""
    file, generators = io.BytesIO(), Generators.now()
    torch.save([original.model.state_dict(), original.optimizer.state_dict()], file)
    file.seek(0)
    weights, state = torch.load(file, weights_only=False)
    resumed = Training(original.subject)
    resumed.model.load_state_dict(weights)
    resumed.optimizer.load_state_dict(state)
    start_training(resumed.optimizer)
    generators.restore()
    return resumed
