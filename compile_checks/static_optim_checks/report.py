"""The outcome of a check, as an object, as text and as JSON."""

import os
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from .findings import Finding


@dataclass(frozen=True)
class Cost:
    """What training costs on one backend.

    >>> print(Cost(operations=120, compile_seconds=1.5, step_seconds=0.0004))
    120 operations, 1.50 s to compile, 0.40 ms of the host's time for a step
    """

    #: In the graphs as they were first compiled. Each backend has operations of its own.
    operations: int
    #: The time of all the steps that compiled something.
    compile_seconds: float
    #: The median time of the other steps, or None if the host ran no such step.
    step_seconds: float | None

    def __str__(self) -> str:
        text = f"{self.operations} operations, {self.compile_seconds:.2f} s to compile"
        if self.step_seconds is None:
            return text
        return f"{text}, {1000 * self.step_seconds:.2f} ms of the host's time for a step"


@dataclass(frozen=True)
class Report:
    """What the validator found in one optimizer. Print it to read it.

    >>> import static_optim
    >>> from static_optim_checks import check
    >>> report = check(static_optim.SGD, steps=3)
    >>> report.ok, report.compiles, list(report.costs)
    (True, {'compile': 1}, ['compile'])
    """

    optimizer: str
    #: For each backend that was checked, how many graphs it compiled for the step.
    compiles: dict[str, int]
    findings: list[Finding]
    #: What was not checked.
    notes: list[str]
    #: For each backend that made a graph.
    costs: dict[str, Cost] = field(default_factory=dict, compare=False)

    @property
    def ok(self) -> bool:
        return not self.findings

    def to_dict(self) -> dict[str, Any]:
        """The report in JSON's types."""
        findings = [
            {
                "backend": finding.backend,
                "kind": finding.kind.value,
                "file": finding.location.file,
                "line": finding.location.line,
                "message": finding.message,
                "fix": finding.fix,
            }
            for finding in self.findings
        ]
        return {
            "optimizer": self.optimizer,
            "ok": self.ok,
            "compiles": self.compiles,
            "findings": findings,
            "notes": self.notes,
            "costs": {backend: asdict(cost) for backend, cost in self.costs.items()},
        }

    def __str__(self) -> str:
        return render([self])


def render(reports: Sequence[Report]) -> str:
    """Each finding, a Markdown table of optimizers against backends, the costs and the notes."""
    findings = [text for report in reports for text in _findings(report)]
    costs = [f"{r.optimizer} on {name}: {cost}" for r in reports for name, cost in r.costs.items()]
    sections = [*findings, _table(reports), _listed("Cost", costs), _notes(reports)]
    return "\n\n".join(filter(None, sections))


def _findings(report: Report) -> list[str]:
    """A fault that shows on several backends is told once."""
    faults: dict[object, list[Finding]] = {}
    for finding in report.findings:
        faults.setdefault((finding.kind, finding.location), []).append(finding)
    return [_describe(report, alike) for alike in faults.values()]


def _describe(report: Report, alike: list[Finding]) -> str:
    first = alike[0]
    lines = [
        str(first.location).removeprefix(os.getcwd() + os.sep),
        *([f"    {first.location.source}"] if first.location.source else []),
        *dict.fromkeys(finding.message for finding in alike),
        f"Fix: {first.fix}",
    ]
    backends = ", ".join(finding.backend for finding in alike)
    heading = f"{report.optimizer} on {backends}: {first.kind.value}\n"
    return heading + textwrap.indent("\n".join(lines), "  ")


def _notes(reports: Sequence[Report]) -> str:
    shared = [note for note in reports[0].notes if all(note in r.notes for r in reports)]
    own = [f"{r.optimizer}: {note}" for r in reports for note in r.notes if note not in shared]
    return _listed("Not checked", shared + own)


def _listed(heading: str, items: list[str]) -> str:
    return "\n- ".join([f"{heading}:", *items]) if items else ""


def _table(reports: Sequence[Report]) -> str:
    backends = list(reports[0].compiles)
    rows = [["Optimizer", *backends]]
    rows += [[r.optimizer, *(_verdict(r, backend) for backend in backends)] for r in reports]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _verdict(report: Report, backend: str) -> str:
    kinds = dict.fromkeys(f.kind.value for f in report.findings if f.backend in (backend, "eager"))
    if not kinds:
        return "pass"
    count = report.compiles[backend]
    return ", ".join(kinds) + (f" ({count} graphs)" if count > 1 else "")
