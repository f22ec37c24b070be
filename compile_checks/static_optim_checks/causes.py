"""Trace what the compilers report back to its cause, and keep one finding for each."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from . import replay
from .eager import Reference
from .findings import Finding, Kind, Location
from .holdings import as_written
from .observation import Recompile

_GROUP_SETTING = re.compile(r"param_groups\[\d+\]\['(\w+)'\]")
_FAILED_OPERATOR = re.compile(r"operand type\(s\) for (\S+):")
#: A backend shows these when the eager run has already found what is behind them.
_SYMPTOMS = (Kind.RECOMPILE, Kind.GRAPH_BREAK, Kind.NOT_LOWERED, Kind.MISMATCH)


class Causes:
    """A compiler knows where a value was first read. The eager run knows where it is changed."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference

    def explain(self, recompile: Recompile) -> Finding:
        line = self._line(recompile) or recompile.location
        return Finding(Kind.RECOMPILE, line, recompile.message)

    def locate(self, finding: Finding) -> Finding:
        """Dynamo names the operator that it fails on, but a decorator can hide the line."""
        operator = _FAILED_OPERATOR.search(finding.message)
        if operator is None or finding.location != self._reference.subject.location:
            return finding
        lines = [line for line in self._counters.values() if operator[1] in line.source]
        return replace(finding, location=lines[0]) if lines else finding

    def _line(self, recompile: Recompile) -> Location | None:
        step, guard, lazy = recompile.step, recompile.guard, self._reference.lazy_steps
        if recompile.is_pythons and len(suspects := set(self._writers.values())) == 1:
            return suspects.pop()
        words = _words(guard or recompile.location.source)
        counter = next((self._counters[w] for w in reversed(words) if w in self._counters), None)
        if setting := _GROUP_SETTING.search(guard):
            key = re.compile(f"['\"]{setting[1]}['\"]")
            return counter or next((at for at in self._step_lines if key.search(at.source)), None)
        if "state" in words or not guard:
            return lazy.get(step) or lazy.get(step - 1) or counter
        return counter

    @cached_property
    def _writers(self) -> dict[str, Location]:
        return self._reference.writers(self._reference.numbers)

    @cached_property
    def _counters(self) -> dict[str, Location]:
        """The Python numbers that the optimizer itself changes, under their names' last words."""
        lines = self._writers.items()
        return {_words(as_written(name))[-1]: at for name, at in lines if at in self._step_lines}

    @cached_property
    def _step_lines(self) -> list[Location]:
        return replay.optimizers_lines(self._reference.subject, step=1)


def _words(source: str) -> list[str]:
    return re.findall(r"[^\W\d]\w*", re.sub(r"\[[ip]\]", "", source))


def one_for_each(findings: Iterable[Finding]) -> list[Finding]:
    """Keep the first finding of each kind on a line. A symptom joins the eager finding there."""
    kept: dict[tuple[str, Location, Kind], Finding] = {}
    joined: set[tuple[str, Location]] = set()
    for finding in findings:
        backend, line = finding.backend, finding.location
        cause = next((key for key in kept if key[:2] == ("eager", line)), None)
        if cause is None or backend == "eager" or finding.kind not in _SYMPTOMS:
            kept.setdefault((backend, line, finding.kind), finding)
        elif (backend, line) not in joined:
            joined.add((backend, line))
            message = f"{kept[cause].message}\nOn {backend}: {finding.message}"
            kept[cause] = replace(kept[cause], message=message)
    return list(kept.values())
