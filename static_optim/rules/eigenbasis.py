"""Eigenvectors of slowly changing positive semi-definite matrices.

Tracking refines the previous eigenvectors with matrix products alone, which every compiler lowers.
Each sweep applies all the Jacobi rotations at once, shrunk until they cannot overshoot together.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from static_optim.rules.primitives import matmul, primitive

Product = Callable[[Tensor, Tensor], Tensor]

SMALLEST_EIGENVALUE = 1e-10
# A sweep turns no plane by more than this many radians.
LARGEST_ANGLE = 2.0
# The terms in S^2, S^3 and S^4 of exp(S), adjusted so that the truncated series is orthogonal to
# within 0.2% for every antisymmetric S of norm up to LARGEST_ANGLE.
EXPONENTIAL = (0.5, 0.148015, 0.026182)
# Weaker correlations than this are turned only in part. Otherwise rounding errors would choose
# the basis wherever eigenvalues are equal.
WEAK_CORRELATION = 0.01


@primitive
def exact_eigenbasis(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues, as a row, and eigenvectors, as columns. Cerebras cannot lower it."""
    # LAPACK's float32 routine can fail to converge when many eigenvalues are equal.
    values, vectors = torch.linalg.eigh(matrices.double())
    return flush(values.unsqueeze(-2).to(matrices.dtype)), vectors.to(matrices.dtype).contiguous()


@primitive
def track_eigenbasis(matrices: Tensor, basis: Tensor, sweeps: int = 1) -> tuple[Tensor, Tensor]:
    """Approximate eigenvalues, as a row, and eigenvectors, as columns, both unsorted.

    It turns the orthogonal `basis`, the result of the last call, by `sweeps` rounds of products.
    """
    return track(matrices, basis, sweeps, matmul)


def track(matrices: Tensor, basis: Tensor, sweeps: int, product: Product) -> tuple[Tensor, Tensor]:
    *stack, size, _ = basis.shape
    matrices, basis = matrices.reshape(-1, size, size), basis.reshape(-1, size, size)
    for _ in range(sweeps):
        basis = _sweep(matrices, basis, product)
    # One Newton-Schulz step squares the distance from orthogonal, so errors never build up.
    basis = 1.5 * basis - 0.5 * product(basis, product(basis.transpose(1, 2), basis))
    values = flush((basis * product(matrices, basis)).sum(1))
    return values.reshape(*stack, 1, size), basis.reshape(*stack, size, size)


def _sweep(matrices: Tensor, basis: Tensor, product: Product) -> Tensor:
    second, third, fourth = EXPONENTIAL
    turn = _jacobi_turn(product(basis.transpose(1, 2), product(matrices, basis)))
    square = product(turn, turn)
    change = turn + second * square + product(square, third * turn + fourth * square)
    return basis + product(basis, change)


def flush(eigenvalues: Tensor) -> Tensor:
    """Set to 0 the eigenvalues that are only rounding error."""
    return torch.where(eigenvalues < SMALLEST_EIGENVALUE, 0.0, eigenvalues)


def _jacobi_turn(matrices: Tensor) -> Tensor:
    """An antisymmetric S of bounded norm, such that exp(S) makes `matrices` more diagonal."""
    diagonal = matrices.diagonal(dim1=1, dim2=2).unsqueeze(1).clamp(min=0)
    diagonal = diagonal + (1e-7 * diagonal.amax(2, keepdim=True) + SMALLEST_EIGENVALUE)
    upper = matrices.triu(1)

    # Twice the angle that would clear each entry on its own. The offset breaks exact ties.
    half = 0.5 * diagonal
    angle = torch.atan(upper / (half - half.transpose(1, 2) + 1e-30))

    # Rotations that share an index disturb each other: favour each index's strongest correlation.
    correlation = _scale(upper.abs(), diagonal.rsqrt())
    strongest = torch.maximum(correlation.amax(1), correlation.amax(2)).unsqueeze(1)
    turn = angle * _scale(correlation, (2 * (strongest + WEAK_CORRELATION)).rsqrt())

    # By Schur's test, dividing by the roots of the absolute row sums bounds the norm.
    size = turn.abs()
    load = (size.sum(1) + size.sum(2)).unsqueeze(1) / LARGEST_ANGLE
    turn = _scale(turn, load.clamp(min=1).rsqrt())
    return turn - turn.transpose(1, 2)


def _scale(matrices: Tensor, row: Tensor) -> Tensor:
    """Multiply entry (i, j) by row[i] * row[j]."""
    return matrices * row * row.transpose(1, 2)
