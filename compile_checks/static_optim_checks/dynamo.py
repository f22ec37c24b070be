"""The probe for `torch.compile`: the forward pass and the step must each be one graph, once."""

import os
import re
import time
import traceback
from collections.abc import Iterator
from functools import partial

import torch
from torch.fx import GraphModule

from . import blame, torch_internals, uncompiled
from .findings import Finding, Kind, Location, data_dependence
from .observation import Observation, Recompile
from .subject import Subject, Training
from .torch_internals import Break, Compiler

# Dynamo's wording for each kind of break, from torch 2.4 on.
_BREAKS = [
    (Kind.BRANCH, r"generic_jump|Data-dependent (branch|jump|assert)|Dynamic control flow"),
    (Kind.DYNAMIC_SHAPE, r"[Dd]ynamic shape operator"),
    (Kind.HOST_READ, r"Tensor\.(item|tolist|numpy)|[Dd]ata.dependent operator"),
    (Kind.HOST_READ, r"Could not guard on data-dependent"),
]
_DUE_TO_A_BREAK = re.compile(r"tensor '.*' (size|rank|stride) mismatch|^___stack|_obj_id\(\w+,")


def probe(subject: Subject, backend: str = "aot_eager") -> Observation:
    """Compile with `fullgraph=True`. If Dynamo refuses, allow breaks, to find the other faults."""
    with torch_internals.raising_errors():
        observation, refusal = _observe(subject, Compiler(backend, fullgraph=True))
        if refusal is not None:
            compiler = Compiler(backend, fullgraph=False)
            observation, _ = _observe(subject, compiler)
            observation.findings[:0] = _explain_breaks(subject, [refusal, *compiler.breaks()])
            observation.notes.append("A graph break may hide other faults. Fix it and check again.")
    observation.findings += uncompiled.faults(subject)
    if subject.own_step is not None:
        observation.notes.append(
            "Of your own step, only the calls of the model and of optimizer.step were compiled. "
            "The rest was searched for reads of tensors, except in torch's scaler and schedulers."
        )
    return observation


probe_inductor = partial(probe, backend="inductor")


def _observe(subject: Subject, compiler: Compiler) -> tuple[Observation, Break | None]:
    observation = Observation()
    try:
        _train(subject, compiler, observation)
    except Exception as error:
        if torch_internals.is_recompile_limit(error) and observation.recompiles:
            observation.notes.append("The run ended early, at Dynamo's limit on recompiles.")
        elif compiler.fullgraph and (refusal := torch_internals.refusal(error)):
            return observation, refusal
        else:
            observation.findings.append(_failure(subject, error))
    else:
        if compiler.fullgraph:
            observation.findings += _never_compiled(subject, compiler, observation.notes)
    for name, graphs in compiler.graphs.items():
        for number, graph in enumerate(graphs, 1):
            observation.graphs[f"{name}-{number}.fx.py"] = graph.print_readable(print_output=False)
            observation.findings += _data_dependence(subject, graph)
    observation.compiles = len(compiler.graphs.get("step", ()))
    return observation, None


def _train(subject: Subject, compiler: Compiler, observation: Observation) -> None:
    training = Training(subject, wrap=compiler.compile)
    # Past a break, Dynamo compiles inner functions apart, and again for each parameter. Those show
    # in the first step, or by their guard, and their recompiles go away with the break.
    fragments: set[str] = set()
    conditions: set[str] = set()  # An old graph's guard fails again at each later recompile.
    for step in range(subject.steps):
        earlier, start = len(compiler.all_graphs()), time.perf_counter()
        training.iterate(step)
        compiled = len(compiler.all_graphs()) > earlier
        observation.times.append((time.perf_counter() - start, compiled))
        observation.snapshots[step] = training.snapshot()
        if step == 0 or not (observation.recompiles or compiler.failed_guards):
            observation.operations = sum(map(_operations, compiler.all_graphs()))
        for function, condition, stack in compiler.failed_guards:
            if not compiler.fullgraph and (step == 0 or _DUE_TO_A_BREAK.search(condition)):
                fragments.add(function)
            if function not in fragments and condition not in conditions:
                conditions.add(condition)
                location = blame.innermost(stack) or subject.location
                message = f"Step {step + 1} compiles again: `{condition}` no longer holds."
                observation.recompiles.append(Recompile(step, location, message, condition))
        compiler.failed_guards.clear()


def _operations(graph: GraphModule) -> int:
    graphs = [module.graph for module in graph.modules() if isinstance(module, GraphModule)]
    return sum(node.op.startswith("call") for each in graphs for node in each.nodes)


def _never_compiled(subject: Subject, compiler: Compiler, notes: list[str]) -> Iterator[Finding]:
    if compiler.graphs.get("forward") == []:
        notes.append("No forward pass was compiled. Call the model itself, not one of its parts.")
    if not compiler.graphs["step"]:
        fix = "Check that torch.compile is not disabled, and leave compiling to the validator."
        message = "Dynamo compiled nothing of optimizer.step."
        yield Finding(Kind.GRAPH_BREAK, subject.location, message, fix)


def _failure(subject: Subject, error: Exception) -> Finding:
    if (crash := torch_internals.crash(error)) is None:
        return subject.failure(error)
    frames = traceback.extract_tb(crash.__traceback__)
    where = f" in {_in_torch(frames[-1])}" if frames else ""
    return Finding(
        Kind.ERROR,
        subject.location,
        f"The compiler itself fails{where}, with {blame.summary(crash)}",
        "Try a newer torch, or other options of the compiler, such as max_fusion_size=1.",
    )


def _data_dependence(subject: Subject, graph: GraphModule) -> Iterator[Finding]:
    for is_shape, stack in torch_internals.data_dependent_values(graph):
        kind = Kind.DYNAMIC_SHAPE if is_shape else None
        yield data_dependence(blame.innermost(stack) or subject.location, kind)


def _explain_breaks(subject: Subject, breaks: list[Break]) -> Iterator[Finding]:
    # A break also splits each line that leads to it. Such a line is no fault of its own.
    explained: set[Location | None] = set()
    for reason, stack in breaks:
        location = blame.innermost(stack) or subject.location
        if location in explained or reason == "step_unsupported":  # torch 2.4's echo of a break
            continue
        explained |= {location, *(blame.innermost([frame]) for frame in stack)}
        if kind := next((kind for kind, words in _BREAKS if re.search(words, reason)), None):
            yield data_dependence(location, None if kind is Kind.HOST_READ else kind)
        else:
            yield Finding(Kind.GRAPH_BREAK, location, _in_words(reason, stack))


def _in_words(reason: str, stack: list[traceback.FrameSummary]) -> str:
    explanation = re.search(r"Explanation: (.+)", reason)
    summary = explanation[1] if explanation else reason.strip().partition("\n")[0]
    if raised := re.search(r"raised exception (.+)", reason):  # Its stack has unwound by now.
        return f"Dynamo's tracing raises {raised[1]}, which eager mode does not."
    is_deeper = stack and blame.is_machinery(stack[-1].filename)
    where = f"in {_in_torch(stack[-1])}" if is_deeper else "here"
    return f"Dynamo stops {where}: {summary.rstrip('. ')}."


def _in_torch(frame: traceback.FrameSummary) -> str:
    packages = os.path.dirname(os.path.dirname(torch.__file__)) + os.sep
    return f"{frame.filename.removeprefix(packages)}:{frame.lineno}"
