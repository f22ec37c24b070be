"""Torch's many reductions and products, in the few forms that backends lower."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from static_optim.rules.primitives import context, matmul

aten = torch.ops.aten
SUM, AMAX, AMIN = aten.sum.dim_IntList, aten.amax.default, aten.amin.default
Dims = Sequence[int] | None


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else aten._to_copy(x, dtype=dtype)


def _wide(x: Tensor) -> Tensor:
    return _cast(x, torch.promote_types(x.dtype, torch.float32))


def _reduce(op: Any, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """One reduction of the whole tensor, or one for each run of neighbouring dimensions."""
    dims = sorted({each % x.ndim for each in dim or range(x.ndim)}) if x.ndim else []
    shape = [1 if i in dims else n for i, n in enumerate(x.shape) if keepdim or i not in dims]
    if math.prod(shape) == 1:
        context.tracer.asked_shape |= bool(dim or keepdim)
        whole = context.tracer.reduction(op, x, None)
        return aten.view(whole, shape) if dim or keepdim else whole
    for start in (each for each in dims if each - 1 not in dims):
        stop = next(each for each in range(start, x.ndim + 1) if each not in dims)
        x = context.tracer.reduction(op, x, range(start, stop))
    return aten.view(x, shape)


def _sum(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    result = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    terms = _wide(_cast(x, result)) if result.is_floating_point else _cast(x, torch.int64)
    return _cast(_reduce(SUM, terms, dim, keepdim), result)


def _mean(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    total = _sum(_wide(x if dtype is None else _cast(x, dtype)), dim, keepdim)
    return _cast(total / context.tracer.terms(x, total), dtype or x.dtype)


def _variance(x: Tensor, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    deviation = _wide(x) - _mean(_wide(x), dim, keepdim=bool(dim))
    total = _sum(deviation * deviation, dim, keepdim)
    freedom = context.tracer.terms(x, total) - (1 if correction is None else correction)
    return _cast(total / aten.clamp_min(freedom, 0), x.dtype)


def _norm(
    x: Tensor, order: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    wide = _wide(x if dtype is None else _cast(x, dtype))
    if order == 2:
        norm = _sum(wide * wide, dim, keepdim).sqrt()
    elif math.isinf(order):
        norm = _reduce(AMAX if order > 0 else AMIN, wide.abs(), dim, keepdim)
    elif order == 0:
        norm = _sum(wide != 0, dim, keepdim)
    else:
        norm = aten.pow(_sum(aten.pow(wide.abs(), order), dim, keepdim), 1 / order)
    return _cast(norm, dtype or x.dtype)


def _extreme(op: Any) -> Callable[..., Tensor]:
    def extreme(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        wide = _wide(x) if x.is_floating_point() else _cast(x, torch.int64)
        return _cast(_reduce(op, wide, dim, keepdim), x.dtype)

    return extreme


def _with_index(op: Any, index: Any) -> Callable[..., tuple[Tensor, Tensor]]:
    return lambda x, dim, keepdim=False: (_extreme(op)(x, [dim], keepdim), index(x, dim, keepdim))


def _transpose(x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return aten.permute(x, order)


RESPELLED: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.sum.default, SUM), _sum),
    **dict.fromkeys((aten.mean.default, aten.mean.dim), _mean),
    **dict.fromkeys((aten.max.default, AMAX), _extreme(AMAX)),
    **dict.fromkeys((aten.min.default, AMIN), _extreme(AMIN)),
    **dict.fromkeys((aten.t.default, aten.transpose.int), _transpose),
    **dict.fromkeys((aten.mm.default, aten.bmm.default), matmul),
    aten.max.dim: _with_index(AMAX, aten.argmax),
    aten.min.dim: _with_index(AMIN, aten.argmin),
    aten.var.correction: _variance,
    aten.std.correction: lambda *args, **kwargs: _variance(*args, **kwargs).sqrt(),
    aten.linalg_vector_norm.default: _norm,
    aten.dot.default: lambda left, right: _sum(left * right, [0]),
}
