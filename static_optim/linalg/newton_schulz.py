"""Approximate orthogonalisation by a quintic Newton-Schulz iteration."""

import torch
from torch import Tensor

from static_optim.linalg.products import matmul

COEFFICIENTS = (3.4445, -4.775, 2.0315)


def orthogonalize(
    matrices: Tensor,
    coefficients: tuple[float, float, float] = COEFFICIENTS,
    steps: int = 5,
    eps: float | Tensor = 1e-7,
) -> Tensor:
    """Push the singular values of each matrix in the last two dimensions towards 1."""
    a, b, c = coefficients
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.transpose(-2, -1) if tall else matrices
    x = x / x.square().sum(dim=(-2, -1), keepdim=True).sqrt().clamp(min=eps)
    # The iteration tolerates bfloat16, which pays on tensor cores and is slow on most CPUs.
    if x.is_cuda and x.dtype == torch.float32:
        x = x.bfloat16()
    for _ in range(steps):
        gram = matmul(x, x.transpose(-2, -1))
        polynomial = _add_product(b, gram, c, gram, gram)
        x = _add_product(a, x, 1.0, polynomial, x)
    return (x.transpose(-2, -1) if tall else x).to(matrices.dtype)


def _add_product(beta: float, base: Tensor, alpha: float, left: Tensor, right: Tensor) -> Tensor:
    """`beta * base + alpha * left @ right`."""
    if not base.is_cuda:  # XLA sends a scaled addmm to the host
        return beta * base + alpha * matmul(left, right)
    # One launch and one rounding, where the sum of large terms would cancel in bfloat16.
    stacks = [matrix.reshape(-1, *matrix.shape[-2:]) for matrix in (base, left, right)]
    return torch.baddbmm(stacks[0], stacks[1], stacks[2], beta=beta, alpha=alpha).view(base.shape)
