"""Every private name of torch that the validator uses. The planted faults test each of them."""

import re
from collections.abc import Callable, Iterator
from traceback import FrameSummary
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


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
    """`torch.compile` with one of its backends, from empty caches, and a record of events."""

    def __init__(self, backend: str, fullgraph: bool) -> None:
        torch.compiler.reset()
        self.backend, self.fullgraph = backend, fullgraph
        self.graphs: dict[str, list[fx.GraphModule]] = {}
        self.failed_guards: list[FailedGuard] = []
        self._guard_stacks: dict[str, list[FrameSummary]] = {}

    def compile(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        graphs = self.graphs[name] = []

        def backend(graph: fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
            graphs.append(graph)
            return torch._dynamo.lookup_backend(self.backend)(graph, inputs)

        return torch._dynamo.optimize(
            backend,
            nopython=self.fullgraph,
            guard_export_fn=self._keep_guards,
            guard_fail_fn=self._keep_failure,
        )(function)

    def all_graphs(self) -> list[fx.GraphModule]:
        return [graph for graphs in self.graphs.values() for graph in graphs]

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


def crash(error: Exception) -> Exception | None:
    """What the compiler itself raised, if that is behind this error."""
    is_crash = isinstance(error, torch._dynamo.exc.BackendCompilerFailed)
    return error.inner_exception if is_crash else None  # type: ignore[attr-defined]


def raising_errors() -> Any:
    """A context in which Dynamo does not fall back to eager mode in silence."""
    return torch._dynamo.config.patch(suppress_errors=False)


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


def watch_data_dependence(report: Callable[[bool], None]) -> TorchDispatchMode:
    """A context that calls `report(is_shape)` for each eager operator of those two sorts."""

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if op is torch.ops.aten.index.Tensor:
                if any(index is not None and index.dtype == torch.bool for index in args[1]):
                    report(True)
            elif torch.Tag.dynamic_output_shape in op.tags:
                report(True)
            elif torch.Tag.data_dependent_output in op.tags:
                report(False)
            return op(*args, **(kwargs or {}))

    return Watch()


def unwatched() -> Any:
    """A context in which operators run at their usual speed again."""
    return _disable_current_modes()


def wrap_calls(model: nn.Module, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wrap the model's forward pass and hooks in place, as `Module.compile` does."""
    wrapped = wrap(lambda *args, **kwargs: model(*args, **kwargs))

    def call(*args: Any, **kwargs: Any) -> Any:
        model._compiled_call_impl = None  # So that the call inside is the model's own.
        try:
            return wrapped(*args, **kwargs)
        finally:
            model._compiled_call_impl = call

    model._compiled_call_impl = call


def write_count(tensor: Tensor) -> int:
    """A number that grows whenever the tensor is changed in place."""
    return tensor._version


def _as_source(expression: str) -> str:
    """Dynamo's `L['self'].lr` as `self.lr`, and its long way to a parameter's state as `[p]`."""
    expression = re.sub(r"\bL\['(\w+)'\]", r"\1", expression)
    expression = re.sub(r"\bargs\[0\](?=\.)", "self", expression)  # In torch's wrapper of `step`.
    return re.sub(r"state\[list\(.*?\)\)\[\d+\]\]", "state[p]", expression)
