"""Lower training steps with Cerebras's own tracer, with no cluster."""

from .internals import without_cluster
from .probing import probe

__all__ = ["probe", "without_cluster"]
