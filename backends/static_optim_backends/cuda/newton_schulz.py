"""Newton-Schulz on the Gram matrix, with symmetric products, for stacks of equal matrices.

An iteration is `X = p(R) X` with `R = X X^T`. The next `R` is `p(R) R p(R)`, so several
iterations can run on the small `R` alone, and the wide `X` is multiplied once by their product.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from static_optim.rules.matrices import as_matrices, at_least, orthogonalize
from static_optim_backends.cuda import symmetric
from static_optim_backends.cuda.launch import Kernel

_BLOCK = 4096


@Kernel
@triton.jit
def _divide(
    source: tl.tensor, target: tl.tensor, norms: tl.tensor, numel: tl.tensor, BLOCK: tl.constexpr
) -> None:
    blocks = tl.cdiv(numel, BLOCK)
    matrix = (tl.program_id(0) // blocks).to(tl.int64)
    offsets = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + matrix * numel + offsets, offsets < numel).to(tl.float32)
    tl.store(target + matrix * numel + offsets, values / tl.load(norms + matrix), offsets < numel)


def iterate(
    tensors: Tensor, coefficients: Any, steps: int, eps: float | Tensor, matrix: Any
) -> Tensor:
    """`orthogonalize`, from a bfloat16 stack that it overwrites to a float16 one."""
    x = as_matrices(tensors, matrix)
    count, rows, columns = x.shape
    if count == 0 or rows * columns >= 2**31:
        return orthogonalize(tensors.float(), coefficients, steps, eps, matrix).half()
    x = _normalized(x.contiguous(), eps)
    spare = torch.empty_like(x)
    for length in _runs(steps, coefficients, rows == columns):
        factor = _iterate(symmetric.gram(x), length, coefficients)
        torch.bmm(*((x, factor) if rows > columns else (factor, x)), out=spare)
        x, spare = spare, x
    return x.view(tensors.shape)


def _normalized(matrices: Tensor, eps: float | Tensor) -> Tensor:
    """Each matrix over its norm, in place. Now at most 1, they can have float16's finer grid."""
    count, numel = len(matrices), math.prod(matrices.shape[1:])
    # By rows first: torch gives a few very long sums too few of the GPU's processors.
    norms = at_least(
        torch.linalg.vector_norm(matrices, dim=2, dtype=torch.float32).norm(dim=1), eps
    )
    result = matrices.view(torch.float16)
    _divide(count * -(-numel // _BLOCK), matrices, result, norms, numel, _BLOCK)
    return result


def _runs(steps: int, coefficients: tuple[float, float, float], square: bool) -> Iterator[int]:
    """How many iterations to take from each fresh Gram matrix.

    Rounding gives `R` slightly negative eigenvalues, which grow `a^2` times an iteration, so runs
    are short. A square `X` is no wider than `R`, and gains nothing from them.
    """
    lengths = (1,) if square or abs(coefficients[0]) > 4 else (2, 3)
    for length in itertools.cycle(lengths):
        if steps == 0:
            return
        yield min(length, steps)
        steps -= min(length, steps)


def _iterate(gram: Tensor, length: int, coefficients: tuple[float, float, float]) -> Tensor:
    """The matrix that takes `X` through `length` iterations."""
    factor = latest = symmetric.quadratic(gram, coefficients)
    for _ in range(length - 1):
        gram = symmetric.commuting_product(latest, symmetric.commuting_product(gram, latest))
        latest = symmetric.quadratic(gram, coefficients)
        factor = symmetric.commuting_product(factor, latest)
    return factor
