"""Splitting a program at its sums into passes over memory."""

from collections.abc import Container, Iterable
from dataclasses import dataclass

from torch import fx

from static_optim.engine.program import Input, Program


@dataclass
class Phase:
    """One pass over the elements."""

    stores: dict[str, fx.Node]
    sums: list[fx.Node]
    reloads: dict[fx.Node, str]  # values that an earlier pass has stored, and under which name
    body: list[fx.Node]  # all that it loads or computes, the per-tensor scalars included


def split(program: Program) -> list[Phase]:
    outputs = {
        name: node
        for name, node in program.outputs.items()
        if Input("elements", name) in program.inputs.values()
    }
    last = max(
        [0, *(program.stage[node] for node in outputs.values())]
        + [program.stage[node] - 1 for node in program.sums]
    )
    early = _storable_early(program, outputs) if last else {}
    late = {name: node for name, node in outputs.items() if name not in early}

    phases = []
    for stage in range(last + 1):
        stores = late if stage == last else early if stage == 0 else {}
        sums = [node for node in program.sums if program.stage[node] == stage + 1]
        reloads = {node: name for name, node in early.items()} if stage else {}
        roots = [*stores.values(), *(node.all_input_nodes[0] for node in sums)]
        phases.append(Phase(stores, sums, reloads, _elementwise_body(program, roots, reloads)))
    return phases


def _storable_early(program: Program, outputs: dict[str, fx.Node]) -> dict[str, fx.Node]:
    """The outputs that the first pass may write, because no later one needs what they replace.

    This is what lets LAMB's second pass read the new moments and leave the gradient alone.
    """
    early = {
        name: node
        for name, node in outputs.items()
        if program.stage[node] == 0 and node in program.varying
    }
    later_sums = [node.all_input_nodes[0] for node in program.sums if program.stage[node] > 1]
    while True:
        roots = [node for name, node in outputs.items() if name not in early] + later_sums
        body = _elementwise_body(program, roots, set(early.values()))
        needed = {program.inputs[node].key for node in body if node in program.inputs}
        if needed.isdisjoint(early):
            return early
        early = {name: node for name, node in early.items() if name not in needed}


def _elementwise_body(
    program: Program, roots: Iterable[fx.Node], stored: Container[fx.Node]
) -> list[fx.Node]:
    leaves = {node for node in program.nodes if node not in program.varying or node in stored}
    return ancestry(program, roots, leaves)


def ancestry(
    program: Program, roots: Iterable[fx.Node], leaves: Container[fx.Node]
) -> list[fx.Node]:
    """`roots` and what they are computed from, in order, without looking behind `leaves`."""
    needed = set(roots)
    for node in reversed(program.nodes):
        if node in needed and node not in leaves:
            needed.update(node.all_input_nodes)
    return [node for node in program.nodes if node in needed]
