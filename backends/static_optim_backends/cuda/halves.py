"""Large work in an eigenbasis, in float16, which has the 11 bits of TF32.

These lowerings are traced like a rule. So generated kernels do their casts and their scaling, and
all of a step's uses of a basis share one float16 copy.
"""

import math

from torch import Tensor

from static_optim.rules import eigenbasis
from static_optim.rules.primitives import primitive

# The rows of the least basis for which tensor cores make up for the casts
LARGE = 128


def rotate(matrices: Tensor, left: Tensor | None, right: Tensor | None, back: bool) -> Tensor:
    if all(basis is None or basis.shape[-1] < LARGE for basis in (left, right)):
        return eigenbasis.rotate.__wrapped__(matrices, left, right, back)  # type: ignore[attr-defined]
    # A rotation keeps a matrix's norm, so no entry outgrows this bound on that.
    unit = (
        matrices.abs().amax().clamp(min=1e-30) * math.sqrt(math.prod(matrices.shape[-2:])) / 2**15
    )
    bases = [None if basis is None else basis.half() for basis in (left, right)]
    narrow = (matrices * (1 / unit)).half()
    return eigenbasis.rotate.__wrapped__(narrow, *bases, back).float() * unit  # type: ignore[attr-defined]


def track_eigenvectors(matrices: Tensor, basis: Tensor, sweeps: int) -> Tensor:
    if basis.shape[-1] < LARGE:
        return tracked(matrices, basis, sweeps)
    return tracked(matrices, basis.half(), sweeps).float()


@primitive
def tracked(matrices: Tensor, basis: Tensor, sweeps: int) -> Tensor:
    """`track_eigenvectors`, in the dtype of the basis."""
    return eigenbasis.track_eigenvectors(matrices, basis.float(), sweeps).to(basis.dtype)
