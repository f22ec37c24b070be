"""Newton-Schulz on the Gram matrix, with symmetric products, for stacks of equal matrices.

An iteration is `X = p(R) X` with `R = X X^T`. The next `R` is `p(R) R p(R)`, so several
iterations can run on the small `R` alone, and the wide `X` is multiplied once by their product.
"""

import itertools
import math
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from static_optim.engine.slots import Slot, Unsupported
from static_optim.linalg.matrices import lr_adjustment, matrix_shape
from static_optim.rules.algorithm import Update
from static_optim_backends.cuda import symmetric
from static_optim_backends.cuda.launch import Kernel
from static_optim_backends.cuda.staged import MomentumRunner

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


class MuonRunner(MomentumRunner):
    @staticmethod
    def matrices_of(slot: Slot) -> tuple[int, int, int]:
        param, settings = slot.param, slot.mirror.constants
        count, rows, columns = matrix_shape(param.shape, settings["stacked"], settings["heads"])
        if settings["stacked"] == "interleaved" or settings["adjust_lr_fn"] == "cerebras":
            raise Unsupported("the kernels have no interleaved stacks or adjusted decay")
        # Reordering the columns, as channels_last does, reorders those of the result alike.
        rows_outermost = not settings["stacked"] and param.stride(0) == columns
        if not (param.is_contiguous() or rows_outermost):
            raise Unsupported("its rows are not contiguous")
        if rows * columns >= 2**31:
            raise Unsupported("one matrix has 2^31 elements or more")
        return count, rows, columns

    def transform(self, directions: Tensor, slots: list[Slot]) -> Update:
        settings, (_, rows, columns) = slots[0].mirror.constants, directions.shape
        x = _normalized(directions, slots)
        spare = torch.empty_like(x)
        gain = lr_adjustment(rows, columns, settings["adjust_lr_fn"])
        runs = list(_runs(settings["ns_steps"], settings["ns_coefficients"], rows == columns))
        for index, length in enumerate(runs, start=1):
            factor = _iterate(symmetric.gram(x), length, settings["ns_coefficients"])
            operands = (x, factor) if rows > columns else (factor, x)
            spare.baddbmm_(*operands, beta=0, alpha=gain if index == len(runs) else 1)
            x, spare = spare, x
        return x if runs else x.mul_(gain), {}


def _normalized(directions: Tensor, slots: list[Slot]) -> Tensor:
    """Each matrix over its norm, in place. Now at most 1, they can have float16's finer grid."""
    count, numel = len(directions), math.prod(directions.shape[1:])
    # By rows first: torch gives a few very long sums too few of the GPU's processors.
    norms = torch.linalg.vector_norm(directions, dim=2, dtype=torch.float32).norm(dim=1)
    eps = torch.stack([slot.mirror.cell("eps") for slot in slots]).float()
    norms = torch.maximum(norms.view(len(slots), -1), eps[:, None])
    result = directions.view(torch.float16)
    _divide(count * triton.cdiv(numel, _BLOCK), directions, result, norms, numel, _BLOCK)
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
