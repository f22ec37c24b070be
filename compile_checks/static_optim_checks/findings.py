"""What can be wrong with an optimizer, where, and how to fix it."""

from dataclasses import dataclass
from enum import Enum


class Kind(str, Enum):
    """A way in which an optimizer fails to be static."""

    LAZY_STATE = "lazy-state"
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
    """A line of source code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Finding:
    """One fault. `fix` defaults to the usual cure for its kind."""

    kind: Kind
    location: Location
    message: str
    fix: str = ""
    #: Where it showed. A fault that shows in "eager" counts against every backend.
    backend: str = "eager"

    def __post_init__(self) -> None:
        if not self.fix:
            object.__setattr__(self, "fix", FIXES[self.kind])
