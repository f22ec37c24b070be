"""Following a parameter that its module has replaced with a converted copy.

`to_empty`, `to("xla")`, `fully_shard` and `parallelize_module` put new Parameter objects in the
model and tell nobody. An optimizer is given no model, so it notes beforehand where each one lives.
"""

import gc
import sys
import warnings
import weakref
from collections.abc import Iterator, MutableMapping, Sequence
from itertools import chain, compress, starmap, tee
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from static_optim.distributed.layout import is_dtensor
from static_optim.torch_private import own_parameters

_REMEDY = (
    "Build the optimizer after that, or put the new parameters in place of the old in "
    'each group["params"]'
)


class Homes:
    """The modules that hold each parameter, and under which names."""

    def __init__(self) -> None:
        self._homes: dict[Tensor, list[tuple[weakref.ref[nn.Module], str]]] = {}
        self._has_warned = False

    def find(self, params: Sequence[Tensor]) -> None:
        """Note the homes of new parameters. That walks the heap, so only if they may be needed."""
        if not (self._homes or _may_be_replaced(params)):
            return
        new = {param for param in params if param not in self._homes}
        self._homes = {param: self._homes.get(param, []) for param in params}
        for module in _live_modules() if new else ():
            for name, param in own_parameters(module).items():
                if param in new:
                    self._homes[param].append((weakref.ref(module), name))

    def follow(
        self, groups: Sequence[Any], state: MutableMapping[Any, Any], strict: bool = False
    ) -> None:
        """Give each converted copy the place and the state of its original.

        With `strict`, any other replacement that is getting the gradient is an error.
        """
        for old, successors in self._vacated() if self._homes else ():
            listed = [param for group in groups for param in group["params"]]
            strangers = [new for new in successors if not any(new is p for p in listed)]
            if not (strangers and any(old is p for p in listed)):
                continue  # tied to another of ours, or seen to by a trainer
            if len(successors) == 1 and _is_conversion(old, new := successors[0]):
                for group in groups:
                    group["params"][:] = [new if p is old else p for p in group["params"]]
                if old in state:
                    state[new] = state.pop(old)
                self._homes[new] = self._homes.pop(old)
            elif strict and old.grad is None and any(new.grad is not None for new in strangers):
                raise RuntimeError(_orphaned(self._homes[old][0][1], len(successors)))

    def report_idle_step(self, params: Sequence[Tensor]) -> None:
        """No parameter has a gradient, which is all that shows of a replacement gone unseen."""
        if any(param.is_meta for param in params):
            raise RuntimeError(
                f"The parameters are on the meta device. Materialise the model. {_REMEDY}"
            )
        if not self._has_warned and not all(self._homes.get(param) for param in params):
            self._has_warned = True
            warnings.warn(
                "No parameter has a gradient, so this step trains nothing. If backward() did run, "
                f"the model has replaced its parameters, as sharding does. {_REMEDY}",
                stacklevel=6,
            )

    def _vacated(self) -> list[tuple[Tensor, list[Tensor]]]:
        """Each parameter that has left all its homes, with those that live there now."""
        vacated = []
        for param, homes in self._homes.items():
            occupants: dict[Tensor, None] = {}
            for reference, name in homes:
                occupant = own_parameters(reference()).get(name)
                if occupant is param:
                    break
                if isinstance(occupant, nn.Parameter):
                    occupants[occupant] = None
            else:
                if occupants:
                    vacated.append((param, list(occupants)))
        return vacated


def _orphaned(name: str, successors: int) -> str:
    if successors > 1:
        return (
            f"The tied parameter {name!r} has become {successors} separate ones. "
            "Tie them again before the forward pass"
        )
    return f"The model has replaced its parameter {name!r}, which would go untrained. {_REMEDY}"


def _is_conversion(old: Tensor, new: Tensor) -> bool:
    """Whether `new` is `old` moved or sharded further. FSDP's gathered copies are neither."""
    axes = [param.device_mesh.ndim if is_dtensor(param) else 0 for param in (old, new)]  # type: ignore[attr-defined]
    moved = axes[0] == axes[1] and old.device != new.device
    return old.shape == new.shape and (moved or axes[0] < axes[1])


def _may_be_replaced(params: Sequence[Tensor]) -> bool:
    distributed = dist.is_available() and (dist.is_initialized() or dist.is_torchelastic_launched())
    bound_for_xla = "torch_xla" in sys.modules and any(p.device.type != "xla" for p in params)
    return distributed or bound_for_xla or any(param.is_meta for param in params)


def _live_modules() -> list[nn.Module]:
    # No Python code runs while the list of all objects exists. Another thread could then be
    # resumed, and fail on finding a second reference to a tuple that it is still building.
    objects, again = tee(chain.from_iterable(starmap(gc.get_objects, [()])))
    is_module: Iterator[bool] = map(nn.Module.__subclasscheck__, map(type, again))
    collects = gc.isenabled()
    gc.disable()  # a collection now would free tensors that the list still refers to
    try:
        return list(compress(objects, is_module))
    finally:
        if collects:
            gc.enable()
