"""Primitives on whole matrices. Each takes any number of leading dimensions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from static_optim.rules.precision import compute_dtype
from static_optim.rules.primitives import matmul, primitive

Round = tuple[float, float, float]  # x becomes a x + b x^3 + c x^5

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
# Amsel et al., arXiv 2505.16932. The first round also divides by their safety factor.
POLAR_EXPRESS = (
    (8.156554524902461 / 1.02, -22.48329292557795 / 1.02**3, 15.878769915207462 / 1.02**5),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)
USUAL_STEPS = 5
USUAL_ROUNDS = (NEWTON_SCHULZ,) * USUAL_STEPS
# Of a matrix that is iterated in float16. At 1, most of an embedding's entries would be subnormal.
FLOAT16_NORM = 64.0
_ITERATE_WIDE = ("cpu", "mps", "xpu", "lazy")  # Cerebras's backend narrows it by itself


def orthogonalize(
    tensor: Tensor,
    coefficients: Round | Sequence[Round] | str = NEWTON_SCHULZ,
    steps: int = USUAL_STEPS,
    eps: float | Tensor = 1e-7,
    matrix: tuple[int, int] | None = None,
    row_blocks: Sequence[int] | None = None,
    float32: bool = False,
) -> Tensor:
    """Push each matrix's singular values towards 1, by a quintic Newton-Schulz iteration.

    The matrices are the last two dimensions, or else runs of elements with the shape `matrix`.
    With `row_blocks`, each is cut into matrices of those heights. `coefficients` are one triple
    for all `steps`, a triple for each round, or `"polar_express"`. An accelerator multiplies in
    16 bits, unless `float32` is set.
    """
    rows, columns = matrix or tensor.shape[-2:]
    if row_blocks is not None and sum(row_blocks) != rows:
        raise ValueError(f"a matrix's {rows} rows are not the sum of row_blocks={row_blocks}")
    iterate = precise_newton_schulz if float32 else newton_schulz
    return iterate(tensor, rounds_of(coefficients, steps), eps, (*(row_blocks or [rows]), columns))


def rounds_of(coefficients: Any, steps: int) -> tuple[Any, ...]:
    if isinstance(coefficients, str):
        if coefficients != "polar_express":
            raise ValueError(
                f'ns_coefficients must be "polar_express" or numbers, got {coefficients!r}'
            )
        coefficients = POLAR_EXPRESS
    is_list = isinstance(coefficients, list | tuple) and len(coefficients) > 0
    if not (is_list and isinstance(coefficients[0], list | tuple)):
        return (coefficients,) * steps
    if steps not in (USUAL_STEPS, len(coefficients)):
        raise ValueError(f"ns_coefficients has {len(coefficients)} rounds, but ns_steps is {steps}")
    return tuple(coefficients)


@primitive
def newton_schulz(
    tensor: Tensor, rounds: tuple[Round, ...], eps: float | Tensor, sizes: tuple[int, ...]
) -> Tensor:
    """`sizes` are the heights of a matrix's blocks, and then its width."""
    # The iteration tolerates bfloat16, which pays on tensor cores and is slow on most CPUs.
    is_narrow = tensor.device.type not in _ITERATE_WIDE and tensor.dtype == torch.float32
    return iterated(torch.bfloat16 if is_narrow else tensor.dtype, tensor, rounds, eps, sizes)


@primitive
def precise_newton_schulz(
    tensor: Tensor, rounds: tuple[Round, ...], eps: float | Tensor, sizes: tuple[int, ...]
) -> Tensor:
    return iterated(tensor.dtype, tensor, rounds, eps, sizes)


@primitive
def unit_newton_schulz(
    tensor: Tensor, rounds: tuple[Round, ...], eps: float | Tensor, sizes: tuple[int, ...]
) -> Tensor:
    """For matrices of norm 1 at most, which a GPU can take in float16 and not in bfloat16.

    The iteration amplifies that first rounding most, and float16's is eight times as fine.
    """
    return newton_schulz(tensor, rounds, eps, sizes)


NEWTON_SCHULZ_FORMS = newton_schulz, precise_newton_schulz, unit_newton_schulz


def iterated(
    dtype: torch.dtype,
    tensor: Tensor,
    rounds: tuple[Round, ...],
    eps: float | Tensor,
    sizes: Sequence[int],
) -> Tensor:
    """Newton-Schulz, with its products in `dtype`."""
    return by_blocks(lambda x: _iterate(x, rounds, eps, dtype), tensor, sizes)


def by_blocks(function: Callable[[Tensor], Tensor], tensor: Tensor, sizes: Sequence[int]) -> Tensor:
    """`function` takes a stack of matrices. Neighbouring blocks of one height go to it together."""
    *heights, columns = sizes
    whole, results, start = as_matrices(tensor, (sum(heights), columns)), [], 0
    if len(heights) == 1:
        return function(whole).reshape(tensor.shape)
    for index, height in enumerate(heights):
        if heights[index + 1 : index + 2] != [height]:
            part = whole[:, start : sum(heights[: index + 1])]
            results.append(function(as_matrices(part, (height, columns))).reshape(part.shape))
            start += part.shape[1]
    return torch.cat(results, dim=1).reshape(tensor.shape)


def _iterate(
    matrices: Tensor, rounds: tuple[Round, ...], eps: float | Tensor, dtype: torch.dtype
) -> Tensor:
    """A tall matrix is multiplied from the right, which spares a compiler its transposes."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    norms = (matrices * matrices).sum(dim=(-2, -1), keepdim=True).sqrt()
    scale = FLOAT16_NORM if dtype == torch.float16 and rounds else 1.0
    x = (matrices / (at_least(norms, eps) / scale)).to(dtype)
    gram = x.new_zeros(1, 1, 1)  # a scaled product needs something to be added to
    for index, (a, b, c) in enumerate(rounds):
        pair = (x.transpose(-2, -1), x) if tall else (x, x.transpose(-2, -1))
        gram = matmul(*pair) if scale == 1 else _add_product(0.0, gram, scale**-2, *pair)
        factor = _add_product(b, gram, c, gram, gram)
        gain = 1 / scale if index == len(rounds) - 1 else 1.0
        x = _add_product(a * gain, x, gain, *((x, factor) if tall else (factor, x)))
    return x.to(matrices.dtype)


def as_matrices(tensor: Tensor, matrix: tuple[int, int]) -> Tensor:
    rows, columns = matrix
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
        wide = compute_dtype(base.dtype)  # in bfloat16, the coefficients would be rounded too
        return (beta * base.to(wide) + alpha * matmul(left, right).to(wide)).to(base.dtype)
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
