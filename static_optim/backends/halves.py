"""Matrix work in 16 bits, for a GPU's tensor cores, in torch's operators.

Eigenbases and statistics take float16, which has the 11 bits of TF32, and are scaled to fit its
range. A compiled step runs all of this, and the eager CUDA backend replaces parts with kernels.

`rotate` and `track_eigenvectors` are traced like a rule. So their casts and their scaling are
fused with it, and all of a step's uses of a basis share one float16 copy.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F

from static_optim import torch_private
from static_optim.backends.writing import in_memory
from static_optim.program.graph import Batched
from static_optim.program.tracing import DEFINITIONS, Lowerings
from static_optim.rules import eigenbasis, matrices, primitives
from static_optim.rules.precision import round_to_nearest
from static_optim.rules.primitives import primitive

# The rows of the least basis for which tensor cores make up for the casts
LARGE = 128
# Under this many multiplications, a float32 product takes no longer than rounding its operands.
LARGE_PRODUCT = 2**30
# The dtype in which each form of Newton-Schulz takes its matrices
GIVEN_AS: dict[Any, torch.dtype] = {
    matrices.newton_schulz: torch.bfloat16,
    matrices.unit_newton_schulz: torch.float16,
}
_HAS_WIDE_RESULTS = "dtype" in torch.ops.aten.bmm.overloads()  # from torch 2.8
_LARGEST_SCALE = 1e37  # of a zero column, which gains 1 / eps in each round of balancing


def sums_in_float32() -> bool:
    """Whether products of float16 matrices do. If they do not, none is taken."""
    return not torch_private.allows_fp16_accumulation()


def rotate(stack: Tensor, left: Tensor | None, right: Tensor | None, back: bool) -> Tensor:
    if all(basis is None or basis.shape[-1] < LARGE for basis in (left, right)):
        return eigenbasis.rotate.__wrapped__(stack, left, right, back)  # type: ignore[attr-defined]
    # A rotation keeps a matrix's norm, so no entry outgrows this bound on that.
    unit = stack.abs().amax().clamp(min=1e-30) * math.sqrt(math.prod(stack.shape[-2:])) / 2**15
    bases = [None if basis is None else basis.half() for basis in (left, right)]
    narrow = (stack * (1 / unit)).half()
    return eigenbasis.rotate.__wrapped__(narrow, *bases, back).float() * unit  # type: ignore[attr-defined]


def track_eigenvectors(stack: Tensor, basis: Tensor, sweeps: int) -> Tensor:
    if basis.shape[-1] < LARGE:
        return tracked(stack, basis, sweeps)
    return tracked(stack, basis.half(), sweeps).float()


@primitive
def tracked(factors: Tensor, basis: Tensor, sweeps: int) -> Tensor:
    """`track_eigenvectors`, in the dtype of the basis."""
    if sweeps > 1 and is_dynamo_compiling():
        return torch.ops.static_optim.tracked(factors, basis, sweeps)
    if basis.dtype != torch.float16:
        return eigenbasis.track_eigenvectors(factors, basis, sweeps)
    size = basis.shape[-1]
    traces = factors.diagonal(dim1=-2, dim2=-1).sum(-1)  # no entry exceeds it, in any basis
    narrow = (factors * (2**14 / traces.clamp(min=1e-30))[..., None, None]).half()
    return eigenbasis.track_eigenvectors(padded(narrow), padded(basis), sweeps)[..., :size, :size]


# Several sweeps are for work that is seldom due, and Inductor would spend a minute on their code.
@torch.library.custom_op("static_optim::tracked", mutates_args=())
def _tracked_in_one_operator(factors: Tensor, basis: Tensor, sweeps: int) -> Tensor:
    return tracked(factors, basis, sweeps).contiguous()


_tracked_in_one_operator.register_fake(lambda factors, basis, sweeps: basis.new_empty(basis.shape))


def is_large(left: Tensor, right: Tensor) -> bool:
    return left.numel() * right.shape[-1] >= LARGE_PRODUCT and left.shape[:-2] == right.shape[:-2]


def may_narrow(left: Tensor, right: Tensor, approximate: bool) -> bool:
    is_wide = left.dtype == torch.float32
    return approximate and is_wide and _HAS_WIDE_RESULTS and is_large(left, right)


def matmul(left: Tensor, right: Tensor, approximate: bool = False) -> Tensor:
    """Scaling each row and column of an approximate product makes up for float16's range."""
    rows, columns = left.shape[-2], right.shape[-1]
    if left.dtype == torch.float16 and is_large(left, right):
        return (padded(left) @ padded(right))[..., :rows, :columns]
    if not may_narrow(left, right, approximate):
        return left @ right
    row_units, column_units = _units(left, -1), _units(right, -2)
    narrow = [padded(x.half()) for x in (left * (1 / row_units), right * (1 / column_units))]
    lefts, rights = [x.reshape(-1, *x.shape[-2:]) for x in narrow]
    product = torch.bmm(lefts, rights, out_dtype=torch.float32)
    product = product[:, :rows, :columns].reshape(*left.shape[:-1], columns)
    return product * row_units * column_units


def _units(stack: Tensor, dim: int) -> Tensor:
    return stack.abs().amax(dim, keepdim=True).clamp(min=1e-30) / 2**14


def padded(stack: Tensor) -> Tensor:
    """With zeros up to sizes that tensor cores take at full speed."""
    rows, columns = [-size % 16 for size in stack.shape[-2:]]
    if not (rows or columns):
        return stack
    if stack.stride(-2) == 1:  # cuBLAS reads a transpose as it lies
        return F.pad(stack.mT, (0, rows, 0, columns)).mT
    return F.pad(stack, (0, columns, 0, rows))


def _newton_schulz_in(form: Any, given: torch.dtype, dtype: torch.dtype) -> Batched:
    """Once normalised, a matrix fits float16, whose rounding the iteration amplifies less."""

    def iterate(stack: Tensor, *arguments: Any) -> Tensor:
        # Inductor may delete the cast to `given`, and an update of low rank would then differ.
        wide = round_to_nearest(stack.float(), given) if is_dynamo_compiling() else stack.float()
        return matrices.iterated(dtype, wide, *arguments).to(dtype)

    return Batched(form, iterate, (given, dtype), is_costly=True)


def _balance(stack: Tensor, steps: int, eps: float | Tensor, tau: float | Tensor) -> Tensor:
    """As `diag(r) U diag(c)`. Each round reads the bfloat16 `U`, and writes only `r` or `c`."""
    stack = in_memory(stack.contiguous())
    row_norms = stack.float().square().sum(-1, keepdim=True).sqrt()
    rows = torch.where(row_norms <= tau * row_norms.mean(-2, keepdim=True), 0.0, 1.0)
    scales = [rows, torch.ones_like(stack[..., :1, :], dtype=torch.float32)]
    for index in range(steps):
        side = index % 2
        if index == 0:
            norms = row_norms * rows
        else:
            norms = (stack * scales[0] * scales[1]).square().sum(-1 - side, keepdim=True).sqrt()
        scales[side] = in_memory((scales[side] / (norms + eps).float()).clamp(max=_LARGEST_SCALE))
    return stack * scales[0] * scales[1]


_IN_BFLOAT16 = dict(DEFINITIONS) | {
    **{form: _newton_schulz_in(form, torch.bfloat16, torch.bfloat16) for form in GIVEN_AS},
    matrices.balance: Batched(matrices.balance, _balance, (torch.bfloat16, torch.bfloat16)),
}
_IN_FLOAT16 = {
    **{form: _newton_schulz_in(form, given, torch.float16) for form, given in GIVEN_AS.items()},
    primitives.matmul: Batched(primitives.matmul, matmul),
    tracked: Batched(tracked, tracked, is_costly=True),
    eigenbasis.rotate: rotate,
    eigenbasis.track_eigenvectors: track_eigenvectors,
}
WITHOUT_FLOAT16: Lowerings = tuple(_IN_BFLOAT16.items())
WITH_FLOAT16: Lowerings = tuple((_IN_BFLOAT16 | _IN_FLOAT16).items())


def lowerings() -> Lowerings:
    """Those for float32 programs that torch's settings now allow."""
    return WITH_FLOAT16 if sums_in_float32() else WITHOUT_FLOAT16
