"""The probe for `torch.compile`: the step must be one graph, compiled once."""

import re
from collections.abc import Iterator

from torch.fx import GraphModule

from . import blame, torch_internals
from .findings import Finding, Kind, Location
from .subject import Observation, Subject, Training, snapshot
from .torch_internals import Break, Compiler

# Dynamo's wording for each kind of break, from torch 2.4 on.
_BREAKS = [
    (Kind.BRANCH, r"generic_jump|Data-dependent (branch|jump|assert)|Dynamic control flow"),
    (Kind.BRANCH, r"Could not guard on data-dependent"),
    (Kind.DYNAMIC_SHAPE, r"[Dd]ynamic shape operator"),
    (Kind.HOST_READ, r"Tensor\.(item|tolist|numpy)|[Dd]ata.dependent operator"),
]
_MESSAGES = {
    Kind.BRANCH: "Python branches on the value of a tensor.",
    Kind.HOST_READ: "The value of a tensor is read into Python.",
    Kind.DYNAMIC_SHAPE: "The shape of this result depends on the values of a tensor.",
}


def probe(subject: Subject) -> Observation:
    """Compile with `fullgraph=True`. If Dynamo refuses, allow breaks, to find the other faults."""
    try:
        return _observe(subject, Compiler(fullgraph=True))
    except Exception as error:
        refusal = torch_internals.refusal(error)
        if refusal is None:
            return Observation([subject.failure(error)])
    compiler = Compiler(fullgraph=False)
    try:
        observation = _observe(subject, compiler)
    except Exception as error:
        observation = Observation([subject.failure(error)])
    observation.findings[:0] = _explain_breaks(subject, [refusal, *compiler.breaks()])
    return observation


def _observe(subject: Subject, compiler: Compiler) -> Observation:
    training = Training(subject)
    training.step = compiler.compile("step", training.step)
    if subject.takes_model:  # Its hooks are part of the forward pass.
        training.loss = compiler.compile("forward", training.loss)

    observation = Observation()
    # Past a break, Dynamo compiles inner functions apart, and again for each parameter. Those show
    # in the first step, and their recompiles go away with the break.
    fragments: set[str] = set()
    for step in range(subject.steps):
        try:
            training.iterate(step)
        except Exception as error:
            if observation.findings and torch_internals.is_recompile_limit(error):
                break  # The recompiles that led to it are the finding.
            raise
        observation.snapshots[step] = snapshot(training.model, training.optimizer)
        for guard in compiler.failed_guards:
            if step == 0 and not compiler.fullgraph:
                fragments.add(guard.function)
            if guard.function not in fragments:
                location = blame.innermost(guard.stack) or subject.location
                message = f"Step {step + 1} compiles again: `{guard.condition}` no longer holds."
                observation.findings.append(Finding(Kind.RECOMPILE, location, message))
        compiler.failed_guards.clear()

    for name, graphs in compiler.graphs.items():
        for number, graph in enumerate(graphs, 1):
            observation.graphs[f"{name}-{number}.fx.py"] = graph.print_readable(print_output=False)
            observation.findings.extend(_data_dependence(subject, graph))
    observation.compiles = len(compiler.graphs["step"])
    if compiler.fullgraph and not observation.compiles:
        message, fix = "Dynamo compiled nothing.", "Check that torch.compile is not disabled."
        observation.findings.append(Finding(Kind.GRAPH_BREAK, subject.location, message, fix))
    return observation


def _data_dependence(subject: Subject, graph: GraphModule) -> Iterator[Finding]:
    for is_shape, stack in torch_internals.data_dependent_values(graph):
        kind = Kind.DYNAMIC_SHAPE if is_shape else Kind.HOST_READ
        yield Finding(kind, blame.innermost(stack) or subject.location, _MESSAGES[kind])


def _explain_breaks(subject: Subject, breaks: list[Break]) -> Iterator[Finding]:
    # A break also splits each line that leads to it. Such a line is no fault of its own.
    explained: set[Location | None] = set()
    for reason, stack in breaks:
        location = blame.innermost(stack) or subject.location
        if location in explained:
            continue
        explained |= {location, *(blame.innermost([frame]) for frame in stack)}
        kind = next((k for k, words in _BREAKS if re.search(words, reason)), Kind.GRAPH_BREAK)
        yield Finding(kind, location, _MESSAGES.get(kind) or _summary(reason))


def _summary(reason: str) -> str:
    explanation = re.search(r"Explanation: (.+)", reason)
    summary = explanation[1] if explanation else reason.strip().partition("\n")[0]
    return f"Dynamo stops here: {summary.rstrip('. ')}."
