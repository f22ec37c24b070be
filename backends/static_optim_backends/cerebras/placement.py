"""The primitives' matrix products on the wafer. Without this they carry no placement.

The left operand stays on the host and is streamed. The right one is cut by columns and sent over.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cerebras.pytorch as cstorch
import torch
from torch import Tensor

from static_optim.rules.matrices import newton_schulz
from static_optim.rules.primitives import lowered, matmul


@contextmanager
def products_on_the_wafer() -> Iterator[None]:
    with lowered({matmul: _product, newton_schulz: _newton_schulz}):
        yield


def _newton_schulz(*args: Any, **kwargs: Any) -> Tensor:
    """Newton-Schulz tolerates bfloat16 products. An eigenbasis does not, and keeps float32."""

    def narrow_product(left: Tensor, right: Tensor) -> Tensor:
        return _product(left.bfloat16(), right.bfloat16()).to(left.dtype)

    with lowered({matmul: narrow_product}):
        return newton_schulz(*args, **kwargs)


def _product(left: Tensor, right: Tensor, approximate: bool = False) -> Tensor:
    if min(left.ndim, right.ndim) < 2 or left.device.type != "lazy":
        return torch.ops.aten.matmul(left, right)
    stack = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    count = math.prod(stack)
    lefts, rights = (
        x.expand(*stack, *x.shape[-2:]).reshape(count, *x.shape[-2:]) for x in (left, right)
    )
    products = [_placed(lefts[index], rights[index]) for index in range(count)]
    whole = products[0] if count == 1 else torch.stack(products)
    return whole.reshape(*stack, left.shape[-2], right.shape[-1])


def _placed(left: Tensor, right: Tensor) -> Tensor:
    mesh = cstorch.mesh
    whole = mesh.sharding_spec([mesh.replicate(), mesh.replicate()], mesh=mesh.Mesh(0, []))
    left, right = (mesh.distribute_tensor(each, whole, names=[]) for each in (left, right))
    columns = mesh.all_slice(right, [mesh.replicate(), mesh.shard(0)], names=["InnerDimension"])
    product = torch.ops.aten.matmul(left, mesh.d2d_transfer(columns, "WSE"))
    return mesh.all_gather(mesh.d2d_transfer(product, "GlobalHost"), [1])
