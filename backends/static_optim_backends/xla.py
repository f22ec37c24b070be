"""What a step needs on torch_xla: state sharded like its parameter, and true float32 products.

Optimizers use this by themselves for parameters on an XLA device. It is the only module of the
backends that touches private names of torch_xla.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch_xla
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch_xla import runtime
from torch_xla.core import xla_builder, xla_model, xla_op_registry
from torch_xla.distributed.spmd import ShardingType

_XLAC = torch_xla._XLAC
is_spmd = runtime.is_spmd


def shard_like(param: Tensor, state: Iterable[Tensor]) -> None:
    """Under SPMD, give state of the parameter's shape its sharding, and replicate the rest.

    A tensor left unmarked leaves the first step with a sharding that it did not come in with, and
    so the second step compiles again. That goes for the parameter too.
    """
    replicate([param])
    spec = _XLAC._get_xla_sharding_spec(param)
    for tensor in state:
        if tensor.shape != param.shape:
            replicate([tensor])
        elif _XLAC._get_xla_sharding_spec(tensor) != spec:
            _XLAC._xla_clear_sharding(tensor)
            _XLAC._xla_mark_sharding(tensor, _XLAC._get_xla_op_sharding(param))


def is_marked(tensor: Tensor) -> bool:
    return bool(_XLAC._get_xla_sharding_spec(tensor))


def replicate(tensors: Iterable[Tensor]) -> None:
    """Under SPMD, mark each tensor that has no sharding yet as replicated."""
    for tensor in tensors:
        if not is_marked(tensor):
            _XLAC._xla_mark_sharding(tensor, _XLAC.OpSharding([], [], [], ShardingType.REPLICATED))


def replica_count() -> int:
    """How many copies of the model `torch_xla.launch` runs. Under SPMD there is one."""
    return runtime.world_size()


def sum_over_replicas(tensor: Tensor) -> Tensor:
    return xla_model.all_reduce(xla_model.REDUCE_SUM, tensor)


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
        return func(*args, **(kwargs or {}))


_PRODUCTS = {
    getattr(owner, name)
    for owner in (torch, Tensor, torch.ops.aten)
    for name in ("matmul", "mm", "bmm")
} | {Tensor.__matmul__, torch.ops.aten.matmul.default}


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
