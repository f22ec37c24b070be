"""Pooling statistics over data-parallel ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from static_optim.program.streams import on_device


class Replicas:
    """The ranks of `group`, or all ranks if it is None. Outside torch.distributed there is one.

    XLA counts its own replicas, which exist with or without torch.distributed.
    """

    is_named = False  # by the user, or by DistributedDataParallel
    is_alone = False  # all other ranks hold other parts of the model

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        self.group = None if group is None or group is dist.group.WORLD else group
        self.is_named = group is not None

    def count(self, like: Tensor) -> int:
        if self._left_to_xla(like):
            from static_optim_backends import xla

            return xla.replica_count()
        distributed = dist.is_available() and dist.is_initialized() and not self.is_alone
        return dist.get_world_size(self.group) if distributed else 1

    def require_alike(self, weights: dict[str, Tensor]) -> None:
        """Raise `ValueError` unless all the ranks hold these layers. They must all call this.

        Stages of a pipeline can have equal names and shapes, so unnamed ranks compare values too.
        """
        first = next(iter(weights.values()))
        if first.device.type not in ("cpu", "cuda") or self.count(first) == 1:
            return
        own = [(name, tuple(weight.shape)) for name, weight in weights.items()]
        samples = (
            [] if self.is_named else [x.detach().flatten()[:8].tolist() for x in weights.values()]
        )
        found: list[Any] = [None] * self.count(first)
        with on_device(first.device):
            dist.all_gather_object(found, repr((own, samples)), self.group)
        if len(set(found)) > 1:
            raise ValueError(
                "the ranks that would pool their statistics hold different layers or weights. Give "
                "attach() the process_group of this rank's replicas, which may be this rank alone"
            )

    def add_up(self, tensors: list[Tensor]) -> list[Tensor]:
        """Each tensor summed over the ranks, all in one collective."""
        if self.count(tensors[0]) == 1:
            return tensors
        flat = torch.cat([tensor.reshape(-1).to(tensors[0].device) for tensor in tensors])
        if self._left_to_xla(flat):
            from static_optim_backends import xla

            flat = xla.sum_over_replicas(flat)
        else:
            dist.all_reduce(flat, group=self.group)
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [parts[i].view(tensor.shape).to(tensor) for i, tensor in enumerate(tensors)]

    def _left_to_xla(self, tensor: Tensor) -> bool:
        return tensor.device.type == "xla" and self.group is None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Replicas":
        return self  # a process group cannot be copied
