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
#: A backend shows these when the eager run has already found what is behind them.
_SYMPTOMS = (Kind.RECOMPILE, Kind.GRAPH_BREAK, Kind.NOT_LOWERED, Kind.MISMATCH)


class Causes:
    """A compiler knows where a value was first read. The eager run knows where it is changed."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._readers: dict[str, Location | None] = {}

    def explain(self, recompile: Recompile) -> Finding:
        step, location, message, guard = recompile
        words = re.findall(r"\w+", guard or location.source)
        lazy = self._reference.lazy_steps
        cause = next((self._counters[w] for w in reversed(words) if w in self._counters), None)
        if setting := _GROUP_SETTING.search(guard):
            cause = cause or self._reader(setting[1], step)
        elif "state" in words or not guard:
            cause = lazy.get(step) or lazy.get(step - 1) or cause
        return Finding(Kind.RECOMPILE, cause or location, message)

    @cached_property
    def _counters(self) -> dict[str, Location]:
        """The line that changes each Python number, under the last word of the number's name."""
        lines = self._reference.writers(self._reference.numbers)
        return {re.findall(r"[^\W\d]\w*", as_written(n))[-1]: line for n, line in lines.items()}

    def _reader(self, setting: str, step: int) -> Location | None:
        if setting not in self._readers:
            lines = replay.optimizers_lines(self._reference.subject, step)
            reads = (line for line in lines if re.search(f"['\"]{setting}['\"]", line.source))
            self._readers[setting] = next(reads, None)
        return self._readers[setting]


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
