"""Primitives on whole matrices. Each takes any number of leading dimensions."""

import torch
from torch import Tensor

from static_optim.rules.primitives import matmul, primitive

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


@primitive
def orthogonalize(
    tensor: Tensor,
    coefficients: tuple[float, float, float] = NEWTON_SCHULZ,
    steps: int = 5,
    eps: float | Tensor = 1e-7,
    matrix: tuple[int, int] | None = None,
) -> Tensor:
    """Push each matrix's singular values towards 1, by a quintic Newton-Schulz iteration.

    The matrices are the last two dimensions, or else runs of elements with the shape `matrix`.
    """
    a, b, c = coefficients
    x = as_matrices(tensor, matrix)
    tall = x.shape[-2] > x.shape[-1]
    x = x.transpose(-2, -1) if tall else x
    x = x / at_least((x * x).sum(dim=(-2, -1), keepdim=True).sqrt(), eps)
    # The iteration tolerates bfloat16, which pays on tensor cores and is slow on most CPUs.
    if x.is_cuda and x.dtype == torch.float32:
        x = x.bfloat16()
    for _ in range(steps):
        gram = matmul(x, x.transpose(-2, -1))
        x = _add_product(a, x, 1.0, _add_product(b, gram, c, gram, gram), x)
    return (x.transpose(-2, -1) if tall else x).to(tensor.dtype).reshape(tensor.shape)


def as_matrices(tensor: Tensor, matrix: tuple[int, int] | None) -> Tensor:
    rows, columns = matrix or tensor.shape[-2:]
    return tensor.reshape(tensor.numel() // (rows * columns), rows, columns)


def at_least(norms: Tensor, eps: float | Tensor) -> Tensor:
    """A backend that stacks several parameters gives an `eps` for each one's run of matrices."""
    if not isinstance(eps, Tensor) or eps.numel() == 1:
        return norms.clamp(min=eps.reshape(()) if isinstance(eps, Tensor) else eps)
    floors = eps.reshape(-1, 1).to(norms.dtype)
    return torch.maximum(norms.reshape(eps.numel(), -1), floors).reshape(norms.shape)


def _add_product(beta: float, base: Tensor, alpha: float, left: Tensor, right: Tensor) -> Tensor:
    """`beta * base + alpha * left @ right`."""
    if not base.is_cuda:  # XLA sends a scaled addmm to the host
        return beta * base + alpha * matmul(left, right)
    # One launch and one rounding, where the sum of large terms would cancel in bfloat16.
    return torch.baddbmm(base, left, right, beta=beta, alpha=alpha)


@primitive
def balance(matrices: Tensor, steps: int, eps: float | Tensor, tau: float | Tensor) -> Tensor:
    """Sinkhorn's balancing: `steps` times, rows first, divide each row (column) by its norm + eps.

    Rows whose norm is at most `tau` times the mean are set to 0 beforehand.
    """
    dtype, row_norms = matrices.dtype, _norms(matrices, -1)
    x = torch.where(row_norms <= tau * row_norms.mean(-2, keepdim=True), 0.0, matrices)
    for index in range(steps):
        # Not a division: XLA would merge the divisors, and eps * eps is 0 in float32.
        x = x * (_norms(x, -1 - index % 2) + eps).to(dtype).reciprocal()
    return x


def _norms(matrices: Tensor, dim: int) -> Tensor:
    return (matrices * matrices).sum(dim=dim, keepdim=True).sqrt()
