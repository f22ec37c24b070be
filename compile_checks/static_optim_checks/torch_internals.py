"""Every private name of torch that the validator uses. The planted faults test each of them."""

import re
from collections.abc import Callable, Iterator
from traceback import FrameSummary
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx


class Break(NamedTuple):
    """Why Dynamo stopped tracing, and the user's stack at that point, outermost first."""

    reason: str
    stack: list[FrameSummary]


class FailedGuard(NamedTuple):
    """A condition of a compiled function that no longer holds, and the stack that imposed it."""

    function: str
    condition: str
    stack: list[FrameSummary]


class Compiler:
    """`torch.compile` with the `aot_eager` backend, from empty caches, and a record of events."""

    def __init__(self, fullgraph: bool) -> None:
        torch.compiler.reset()
        self.fullgraph = fullgraph
        self.graphs: dict[str, list[fx.GraphModule]] = {}
        self.failed_guards: list[FailedGuard] = []
        self._guard_stacks: dict[str, list[FrameSummary]] = {}

    def compile(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        graphs = self.graphs[name] = []

        def backend(graph: fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
            graphs.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        return torch._dynamo.optimize(
            backend,
            nopython=self.fullgraph,
            guard_export_fn=self._keep_guards,
            guard_fail_fn=self._keep_failure,
        )(function)

    def breaks(self) -> list[Break]:
        reasons = torch._dynamo.utils.graph_break_reasons
        return [Break(str(each.reason), list(each.user_stack)) for each in reasons]

    def _keep_guards(self, guards: Any) -> None:
        for guard in guards:
            if guard.name and guard.user_stack:
                self._guard_stacks.setdefault(_as_source(guard.name), list(guard.user_stack))

    def _keep_failure(self, failure: Any) -> None:
        # A reason reads "0/1: condition  # comment", and may go on for more lines.
        condition = re.sub(r"^[\d/]+: |\s+#.*", "", failure.reason.partition("\n")[0])
        condition = _as_source(condition).strip()
        guarded = max((n for n in self._guard_stacks if n in condition), key=len, default="")
        stack = self._guard_stacks.get(guarded, [])
        self.failed_guards.append(FailedGuard(failure.orig_code.co_name, condition, stack))


def refusal(error: Exception) -> Break | None:
    """The graph break behind an error of `fullgraph=True`, or None for any other error."""
    if isinstance(error, torch._dynamo.exc.Unsupported | torch._dynamo.exc.UserError):
        return Break(str(error), list(getattr(error, "real_stack", None) or []))
    return None


def is_recompile_limit(error: Exception) -> bool:
    """Whether `fullgraph=True` has refused to compile a function yet again."""
    return "RecompileLimit" in type(error).__name__ or "cache_size_limit" in str(error)


def data_dependent_values(graph: fx.GraphModule) -> Iterator[tuple[bool, list[FrameSummary]]]:
    """For each number or shape that depends on a tensor's values: is it a shape, and its stack.

    Under `fullgraph=True`, recent releases put these in the graph where older ones break it.
    """
    for module in graph.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            if node.meta.get("unbacked_bindings"):
                frames = re.findall(r'File "(.+)", line (\d+), in (\S+)', node.stack_trace or "")
                stack = [FrameSummary(file, int(line), name) for file, line, name in frames]
                yield isinstance(node.meta["example_value"], Tensor | tuple), stack


def write_count(tensor: Tensor) -> int:
    """A number that grows whenever the tensor is changed in place."""
    return tensor._version


def _as_source(expression: str) -> str:
    """Dynamo's `L['self'].lr` as `self.lr`."""
    return re.sub(r"\bL\['(\w+)'\]", r"\1", expression)
