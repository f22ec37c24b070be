"""Run one eager step again, line by line, to see which line does what."""

import itertools
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from torch import Tensor

from . import blame, torch_internals
from .findings import Location
from .subject import Subject, Training


class Identity:
    """Equal only for the very same tensor, which it keeps alive so that no id is reused.

    All Python numbers are equal.
    """

    def __init__(self, value: Any) -> None:
        self.tensor = value if isinstance(value, Tensor) else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.tensor is self.tensor


def _contents(value: Any) -> object:
    if not isinstance(value, Tensor):
        return repr(value)  # As text, NaN equals itself.
    # A write through `.data` is not counted, but changes the sum.
    return Identity(value), torch_internals.write_count(value), repr(value.detach().sum().item())


def writers(
    subject: Subject, step: int, names: Collection[str], mark: Callable[[Any], object] = _contents
) -> dict[str, Location]:
    """The line that first changes `mark(value)` for each of these names, in the order of time."""
    training, wanted = _up_to(subject, step), set(names)

    def marks() -> dict[str, object]:
        return {name: mark(value) for name, value in training.values().items() if name in wanted}

    lines: dict[str, Location] = {}
    for line, before, after in blame.changes(marks, partial(training.iterate, step)):
        for name in after:
            if line and after[name] != before.get(name):
                lines.setdefault(name, line)
    return lines


def first_writer(
    subject: Subject, step: int, names: Collection[str], mark: Callable[[Any], object] = _contents
) -> Location:
    return next(iter(writers(subject, step, names, mark).values()), subject.location)


def optimizers_lines(subject: Subject, step: int) -> list[Location]:
    """The lines that `optimizer.step` runs, in order."""
    lines: list[Location] = []

    def wrap(name: str, part: Any) -> Any:
        def followed(*args: Any, **kwargs: Any) -> Any:
            results: list[Any] = []
            always_new = itertools.count().__next__
            changes = blame.changes(always_new, lambda: results.append(part(*args, **kwargs)))
            lines[:] = [line for line, _, _ in changes if line]
            return results[0]

        return followed if name == "step" else part

    _up_to(subject, step + 1, wrap=wrap)
    return lines


def _up_to(subject: Subject, step: int, **options: Any) -> Training:
    training = Training(subject, **options)
    for earlier in range(step):
        training.iterate(earlier)
    return training
