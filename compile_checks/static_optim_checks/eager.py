"""The eager run: it shows state made during a step, and is the reference for every backend."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import blame, torch_internals
from .findings import Finding, Kind, Location
from .subject import Snapshot, Subject, Training, named_tensors, snapshot

#: How far a backend's weights may be from eager's, as a share of the distance they have moved.
FULL_PRECISION_TOLERANCE = 1e-3
HALF_PRECISION_TOLERANCE = 5e-2


class Reference:
    """Trains the subject without a compiler. `snapshots` is left empty if that fails."""

    def __init__(self, subject: Subject, tolerance: float | None = None) -> None:
        self.subject = subject
        self.findings: list[Finding] = []
        self.snapshots: list[Snapshot] = []
        training = Training(subject)
        self._initial = {name: p.detach().clone() for name, p in training.model.named_parameters()}
        self._precision = _PrecisionWatch()
        generator_state = torch.get_rng_state()
        try:
            self._train(training)
        except Exception as error:
            self.findings.append(subject.failure(error))
            self.snapshots.clear()
        #: Backends draw different random numbers, so such a run cannot be compared.
        self.is_random = not torch.equal(generator_state, torch.get_rng_state())
        half = self._precision.saw_half_precision
        usual = HALF_PRECISION_TOLERANCE if half else FULL_PRECISION_TOLERANCE
        self.tolerance = usual if tolerance is None else tolerance

    def _train(self, training: Training) -> None:
        steps_that_make_state = []
        for step in range(self.subject.steps):
            before = _state_identities(training)
            with self._precision:
                training.iterate(step)
            if _state_identities(training) != before:
                steps_that_make_state.append(step)
            self.snapshots.append(snapshot(training.model, training.optimizer))
        if steps_that_make_state:
            self.findings.extend(self._made_state(steps_that_make_state[-1]))
        # Either of these would match on any backend, and prove nothing.
        final = self.snapshots[-1]
        for name in self._initial:
            if not final[name].isfinite().all():
                raise FloatingPointError(f"{name} is not finite after eager training")
        if all(torch.equal(final[name], start) for name, start in self._initial.items()):
            raise ValueError(
                "no weight has moved. Does the factory use the parameters it is given?"
            )

    def _made_state(self, last_step: int) -> Iterator[Finding]:
        training = Training(self.subject)
        sensor = partial(_state_identities, training)
        for step in range(last_step + 1):
            for line, before, after in blame.changes(sensor, partial(training.iterate, step)):
                for entry in after:
                    if after[entry] != before.get(entry):
                        verb = "replaces" if entry in before else "creates"
                        message = f"Step {step + 1} {verb} state[{entry[1]!r}]."
                        yield Finding(Kind.LAZY_STATE, line or self.subject.location, message)

    def compare(self, snapshots: dict[int, Snapshot]) -> Iterator[Finding]:
        """Report the first step after which a backend's weights are not eager's."""
        for step, actual in sorted(snapshots.items()):
            differences = self._differences(step, actual)
            for name in self._initial:
                if name in differences:
                    message = f"After step {step + 1}, {name} {self._in_words(differences[name])}."
                    yield Finding(Kind.MISMATCH, self._first_writer(step, differences), message)
                    return

    def _in_words(self, error: float) -> str:
        if math.isnan(error):
            return "holds NaN, and in eager mode it does not"
        if math.isinf(error):
            return "is infinite, or has moved while eager's has not"
        return f"is off by {error:.2%} of eager's update; the tolerance is {self.tolerance:.2%}"

    def _differences(self, step: int, actual: Snapshot) -> dict[str, float]:
        """The relative error of each weight's movement, and of each state tensor, if too large."""
        differences = {}
        for name, expected in self.snapshots[step].items():
            is_state = name not in self._initial
            if is_state and (name not in actual or not expected.is_floating_point()):
                continue
            error = _norm(actual[name].to(expected.dtype) - expected)
            size = _norm(expected if is_state else expected - self._initial[name])
            if not error <= self.tolerance * size + _rounding_error(expected):  # NaN fails too.
                differences[name] = error / size if size else error * math.inf
        return differences

    def _first_writer(self, step: int, differences: dict[str, float]) -> Location:
        """The first line of a step to write a tensor that differs: the nearest to the cause."""
        training = Training(self.subject)
        for earlier in range(step):
            training.iterate(earlier)

        def write_counts() -> list[int]:
            tensors = named_tensors(training.model, training.optimizer)
            return [torch_internals.write_count(tensors[n]) for n in differences if n in tensors]

        writes = blame.changes(write_counts, partial(training.iterate, step))
        return next((line for line, _, _ in writes if line), self.subject.location)


class _PrecisionWatch(TorchFunctionMode):
    """Notices half-precision arithmetic, which each compiler rounds in its own way."""

    saw_half_precision = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.dtype in (torch.bfloat16, torch.float16):
            self.saw_half_precision = True
        return result


class _Identity:
    """Equal only for the very same tensor, which it keeps alive so that no id is reused."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.tensor is self.tensor


def _state_identities(training: Training) -> dict[tuple[int, Any], _Identity | None]:
    return {
        (id(param), key): _Identity(value) if isinstance(value, Tensor) else None
        for param, state in training.optimizer.state.items()
        for key, value in (state.items() if isinstance(state, dict) else [(param, state)])
    }


def _norm(tensor: Tensor) -> float:
    return float(tensor.abs().double().norm())


def _rounding_error(tensor: Tensor) -> float:
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return 2 * torch.finfo(tensor.dtype).eps * _norm(tensor) if inexact else 0.0
