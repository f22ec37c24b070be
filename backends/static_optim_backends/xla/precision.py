"""What torch_xla would lower worse: float32 products, and the bits of a float."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch_xla.core import xla_builder, xla_op_registry


class Float32Products(TorchFunctionMode):
    """Inside this context, products of float32 matrices ask XLA for its highest precision.

    By default a TPU rounds their inputs to bfloat16, which an eigenbasis does not survive.
    torch_xla's own setting is global and is read at compile time, so it would slow the model too.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _PRODUCTS and not kwargs and all(map(_is_float32_matrix, args)):
            return _precise_product(*args)
        if func is Tensor.view and _reinterprets(*args):  # which would fall back to the CPU
            return _BITCAST(args[0], to_type=xla_builder.Op.from_torch_type(args[1]))
        return func(*args, **(kwargs or {}))


_PRODUCTS = {
    getattr(owner, name)
    for owner in (torch, Tensor, torch.ops.aten)
    for name in ("matmul", "mm", "bmm")
} | {Tensor.__matmul__, torch.ops.aten.matmul.default}


def _reinterprets(tensor: Tensor, dtype: Any = None, *sizes: Any) -> bool:
    is_as_wide = isinstance(dtype, torch.dtype) and dtype.itemsize == tensor.dtype.itemsize
    return is_as_wide and tensor.device.type == "xla"


def _is_float32_matrix(tensor: Any) -> bool:
    return (
        isinstance(tensor, Tensor)
        and tensor.device.type == "xla"
        and tensor.dtype == torch.float32
        and tensor.ndim >= 2
        and tensor.numel() > 0
        # The precise product has no derivative, and a closure's forward pass needs one.
        and not (tensor.requires_grad and torch.is_grad_enabled())
    )


def _precise_product(left: Tensor, right: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    count, rows, inner, columns = math.prod(batch), *left.shape[-2:], right.shape[-1]
    if count == 1:
        product = _DOT(left.reshape(rows, inner), right.reshape(right.shape[-2:]))
    else:
        # The builder has no batched dot. A pointwise convolution with a group each is the same sum.
        features = left.expand(*batch, -1, -1).mT.reshape(1, count * inner, rows)
        kernel = right.expand(*batch, -1, -1).mT.reshape(count * columns, inner, 1)
        product = _GROUPED_DOT(features, kernel, groups=count).reshape(count, columns, rows).mT
    return product.reshape(*batch, rows, columns)


_BITCAST = xla_op_registry.register("bitcast", lambda value, to_type: value.bitcast(to_type))
_DOT = xla_op_registry.register(
    "precise_dot",
    lambda left, right: xla_builder.mkop("Dot", (left.op, right.op), precision_config="highest"),
)
_GROUPED_DOT = xla_op_registry.register(
    "precise_grouped_dot",
    lambda features, kernel, groups: features.conv(
        kernel, (1,), feature_group_count=groups, precision_config="highest"
    ),
)
