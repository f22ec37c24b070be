"""Newton-Schulz on the Gram matrix, with symmetric products, for stacks of equal matrices.

An iteration is `X = p(R) X` with `R = X X^T`. The next `R` is `p(R) R p(R)`, so several
iterations can run on the small `R` alone, and the wide `X` is multiplied once by their product.
"""

import math
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from static_optim.rules.matrices import FLOAT16_NORM, Round, at_least, by_blocks, newton_schulz
from static_optim_backends.cuda import symmetric
from static_optim_backends.cuda.launch import Kernel

Rounds = tuple[Round, ...]
_BLOCK = 4096
_NORM = tl.constexpr(FLOAT16_NORM)


@Kernel
@triton.jit
def _divide(
    source: tl.tensor, target: tl.tensor, norms: tl.tensor, numel: tl.tensor, BLOCK: tl.constexpr
) -> None:
    blocks = tl.cdiv(numel, BLOCK)
    matrix = (tl.program_id(0) // blocks).to(tl.int64)
    offsets = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + matrix * numel + offsets, offsets < numel).to(tl.float32)
    values = values / tl.load(norms + matrix) * _NORM
    tl.store(target + matrix * numel + offsets, values, offsets < numel)


def iterate(tensors: Tensor, rounds: Rounds, eps: float | Tensor, sizes: tuple[int, ...]) -> Tensor:
    """`newton_schulz`, from a 16-bit stack that it overwrites to a float16 one."""
    if tensors.numel() == 0 or not rounds or max(sizes[:-1]) * sizes[-1] >= 2**31:
        return newton_schulz(tensors.float(), rounds, eps, sizes).half()
    return by_blocks(lambda x: _orthogonalized(x, rounds, eps), tensors, sizes)


def _orthogonalized(x: Tensor, rounds: Rounds, eps: float | Tensor) -> Tensor:
    x = _normalized(x.contiguous(), eps)
    spare, (_, rows, columns) = torch.empty_like(x), x.shape
    runs = list(_runs(rounds, rows == columns))
    for index, run in enumerate(runs):
        factor = _iterate(symmetric.gram(x, times=FLOAT16_NORM**-2), run)
        gain = 1 / FLOAT16_NORM if index == len(runs) - 1 else 1.0
        spare.baddbmm_(*((x, factor) if rows > columns else (factor, x)), beta=0, alpha=gain)
        x, spare = spare, x
    return x


def _normalized(matrices: Tensor, eps: float | Tensor) -> Tensor:
    """Each matrix at a known norm, in place, so that it can have float16's finer grid."""
    count, numel = len(matrices), math.prod(matrices.shape[1:])
    # By rows first: torch gives a few very long sums too few of the GPU's processors.
    norms = at_least(
        torch.linalg.vector_norm(matrices, dim=2, dtype=torch.float32).norm(dim=1), eps
    )
    result = matrices.view(torch.float16)
    _divide(count * -(-numel // _BLOCK), matrices, result, norms, numel, _BLOCK)
    return result


def _runs(rounds: Rounds, square: bool) -> Iterator[Rounds]:
    """The rounds to take from each fresh Gram matrix.

    Rounding gives `R` slightly negative eigenvalues, which grow `a^2` times a round, so runs are
    short, and shorter where `a` is large. The longest comes first, so that later rounds make up for
    its rounding. A square `X` is no wider than `R`, and gains nothing.
    """
    while rounds:
        run = rounds[: 1 if square else 3]
        while len(run) > 1 and math.prod(abs(a) for a, _, _ in run) > 4**3:
            run = run[:-1]
        yield run
        rounds = rounds[len(run) :]


def _iterate(gram: Tensor, rounds: Rounds) -> Tensor:
    """The matrix that takes `X` through these rounds."""
    factor = latest = symmetric.quadratic(gram, rounds[0])
    for coefficients in rounds[1:]:
        gram = symmetric.commuting_product(latest, symmetric.commuting_product(gram, latest))
        latest = symmetric.quadratic(gram, coefficients)
        factor = symmetric.commuting_product(factor, latest)
    return factor
