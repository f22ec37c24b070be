"""The outcome of a check, as an object, as text and as JSON."""

import linecache
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .findings import Finding


@dataclass(frozen=True)
class Report:
    """What the validator found in one optimizer."""

    optimizer: str
    #: For each backend that was checked, how many graphs it compiled for the step.
    compiles: dict[str, int]
    findings: list[Finding]
    #: Anything that limited the check.
    notes: list[str]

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
        }

    def __str__(self) -> str:
        return render([self])


def render(reports: Sequence[Report]) -> str:
    """Each finding, then a Markdown table of optimizers against backends, then the notes."""
    findings = [_describe(report, finding) for report in reports for finding in report.findings]
    notes = "\n".join(f"{report.optimizer}: {note}" for report in reports for note in report.notes)
    return "\n\n".join(filter(None, [*findings, _table(reports), notes]))


def _describe(report: Report, finding: Finding) -> str:
    file, line = finding.location.file, finding.location.line
    source = linecache.getline(file, line).strip()
    lines = [
        f"{report.optimizer} on {finding.backend}: {finding.kind.value}",
        f"  {file.removeprefix(os.getcwd() + os.sep)}:{line}",
        *([f"      {source}"] if source else []),
        f"  {finding.message}",
        f"  Fix: {finding.fix}",
    ]
    return "\n".join(lines)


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
