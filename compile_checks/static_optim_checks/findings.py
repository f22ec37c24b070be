"""What can be wrong with an optimizer, where, and how to fix it."""

import linecache
import re
from dataclasses import dataclass
from enum import Enum


class Kind(str, Enum):
    """A way in which an optimizer fails to be static.

    >>> Kind("host-read") is Kind.HOST_READ
    True
    """

    LAZY_STATE = "lazy-state"
    HIDDEN_STATE = "hidden-state"
    RESUME = "resume"
    IGNORED_SCHEDULE = "ignored-schedule"
    BRANCH = "branch"
    HOST_READ = "host-read"
    DYNAMIC_SHAPE = "dynamic-shape"
    GRAPH_BREAK = "graph-break"
    RECOMPILE = "recompile"
    CPU_FALLBACK = "cpu-fallback"
    NOT_LOWERED = "not-lowered"
    MISMATCH = "mismatch"
    ERROR = "error"


FIXES = {
    Kind.LAZY_STATE: "Create every state tensor in the constructor, and update it in place.",
    Kind.HIDDEN_STATE: "Keep it in self.state[p], which is saved, and which a wafer carries.",
    Kind.RESUME: "Keep what a step changes as tensors in self.state[p], and load them as saved.",
    Kind.IGNORED_SCHEDULE: "Read group['lr'] at every step, and keep no copy of it.",
    Kind.BRANCH: "Compute both sides and choose between them with torch.where.",
    Kind.HOST_READ: "Keep the value as a tensor on the parameters' device.",
    Kind.DYNAMIC_SHAPE: "Keep the full shape, and mask with torch.where instead of selecting.",
    Kind.GRAPH_BREAK: "Move this call out of the step, or write it with tensor operations.",
    Kind.RECOMPILE: "Keep whatever changes between steps in a device tensor of shape (1,).",
    Kind.CPU_FALLBACK: "Write this with operations that the backend runs on the device.",
    Kind.NOT_LOWERED: "Write this with operations that Cerebras lowers.",
    Kind.MISMATCH: "Look for a value that is fixed while tracing, or for code that only one "
    "backend runs.",
    Kind.ERROR: "Remove the cause of the exception; the backend's other checks stopped here.",
}


@dataclass(frozen=True)
class Location:
    """A line of source code.

    >>> print(Location("mine.py", 12))
    mine.py:12
    """

    file: str
    line: int

    @property
    def source(self) -> str:
        """The text of the line, or "" if the file cannot be read."""
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Finding:
    """One fault. `fix` defaults to the usual cure for its kind.

    >>> Finding(Kind.BRANCH, Location("mine.py", 12), "Python branches on a tensor.").fix
    'Compute both sides and choose between them with torch.where.'
    """

    kind: Kind
    location: Location
    message: str
    fix: str = ""
    #: Where it showed. A fault that shows in "eager" counts against every backend.
    backend: str = "eager"

    def __post_init__(self) -> None:
        if not self.fix:
            object.__setattr__(self, "fix", FIXES[self.kind])


_DATA_DEPENDENCE = {
    Kind.BRANCH: "Python branches on the value of a tensor.",
    Kind.HOST_READ: "The value of a tensor is read on the host.",
    Kind.DYNAMIC_SHAPE: "The shape of this result depends on the values of a tensor.",
}
#: The operators whose result has a shape that depends on values.
DYNAMIC_SHAPES = re.compile(r"aten::_?(nonzero|masked_select|unique|bincount|repeat_interleave)")


def data_dependence(location: Location, kind: Kind | None = None, evidence: str = "") -> Finding:
    """A branch, a read or a dynamic shape. Without `kind`, a read in a condition is a branch."""
    if kind is None:
        is_condition = re.match(r"(if|elif|while|assert)\b", location.source)
        kind = Kind.BRANCH if is_condition else Kind.HOST_READ
    return Finding(kind, location, f"{_DATA_DEPENDENCE[kind]} {evidence}".strip())
