"""The two Kronecker factors of a layer: their state, their upkeep and their inverse.

A factor is stored as (groups, n, n), or as (groups, 1, n) if only its diagonal is kept.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from static_optim.curvature.recorder import Sums
from static_optim.linalg.eigenbasis import Product, decompose, flush, track
from static_optim.rules.algorithm import Hyperparameters, Tensors
from static_optim.rules.state import State

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

SIDES = ("input", "output")
SOLVERS = ("tracking", "eigh")
# Equal shapes are worked on together, up to this many elements, which bounds the scratch memory.
BATCH_ELEMENTS = 2**26


class Factor(NamedTuple):
    matrix: Tensor
    eigenvalues: Tensor
    eigenvectors: Tensor | None  # None for a diagonal factor


def declare_factor(side: str, groups: int, size: int, max_size: int) -> dict[str, State]:
    diagonal = State(1.0, (groups, 1, size))
    if size > max_size or size == 1:
        return {f"{side}_factor": diagonal, f"{side}_eigenvalues": diagonal}
    identity = State(torch.eye(size, dtype=torch.bool, device="cpu"), (groups, size, size))
    return {
        f"{side}_factor": identity,
        f"{side}_eigenvalues": diagonal,
        f"{side}_eigenvectors": identity,
    }


def factors_in(state: Tensors) -> list[Factor]:
    """The input factor A and the output factor G."""
    return [
        Factor(state[f"{s}_factor"], state[f"{s}_eigenvalues"], state.get(f"{s}_eigenvectors"))
        for s in SIDES
    ]


def blend(
    state: Tensors, sums: Sums, hp: Hyperparameters, ranks: int, unscale: Tensor | None
) -> list[Tensor]:
    """The moving averages A and G after a batch, or as they are if it had no finite statistics."""
    samples = sums.samples.clamp(min=1)
    # A mean loss has divided each output gradient by the number of samples on its own rank.
    weight = samples / ranks**2 if hp["batch_averaged"] else 1 / samples
    if unscale is not None:
        weight = weight * unscale.to(weight.device) ** 2
    fresh = [sums.inputs / samples, sums.outputs * weight]
    usable = (sums.samples > 0) & (fresh[0].sum() + fresh[1].sum()).isfinite()
    decay = hp["stat_decay"]
    return [
        torch.where(usable, decay * factor.matrix + (1 - decay) * fresh[side], factor.matrix)
        for side, factor in enumerate(factors_in(state))
    ]


def solved_parts(factors: list[Factor]) -> list[Tensor]:
    return [
        part
        for factor in factors
        for part in (factor.eigenvalues, factor.eigenvectors)
        if part is not None
    ]


def solve(factors: list[Factor], solver: str, sweeps: int, product: Product) -> list[Tensor]:
    """New values for `solved_parts(factors)`."""
    solved = {i: [flush(f.matrix)] for i, f in enumerate(factors) if f.eigenvectors is None}
    bases = {i: f.eigenvectors for i, f in enumerate(factors) if f.eigenvectors is not None}
    for batch in batches(bases):
        matrices = join([factors[i].matrix for i in batch])
        if solver == "eigh":
            values, vectors = decompose(matrices)
        else:
            values, vectors = track(matrices, join([bases[i] for i in batch]), sweeps, product)
        start = 0
        for i in batch:
            stop = start + bases[i].shape[0]
            solved[i], start = [values[start:stop], vectors[start:stop]], stop
    return [part for i in range(len(factors)) for part in solved[i]]


def precondition(gradient: Tensor, state: Tensors, damping: Tensor, product: Product) -> Tensor:
    """The inverse of (G kron A + damping) applied to a (groups, outputs, inputs) gradient."""
    (_, a_values, a_basis), (_, g_values, g_basis) = factors_in(state)
    if g_basis is not None:
        gradient = product(g_basis.transpose(1, 2), gradient)
    if a_basis is not None:
        gradient = product(gradient, a_basis)
    gradient = gradient / (g_values.transpose(1, 2) * a_values + damping)
    if g_basis is not None:
        gradient = product(g_basis, gradient)
    return gradient if a_basis is None else product(gradient, a_basis.transpose(1, 2))


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups[key(item)] = [*groups.get(key(item), []), item]
    return groups


def batches(stacks: dict[int, Tensor]) -> list[list[int]]:
    """The keys of those stacks of matrices that can be joined into one."""
    alike = grouped(
        stacks, lambda i: (*stacks[i].shape[1:], stacks[i].dtype, str(stacks[i].device))
    )
    result = []
    for keys in alike.values():
        length = max(1, BATCH_ELEMENTS // stacks[keys[0]].numel())
        result += [keys[start : start + length] for start in range(0, len(keys), length)]
    return result


def join(stacks: list[Tensor]) -> Tensor:
    return stacks[0] if len(stacks) == 1 else torch.cat(stacks)
