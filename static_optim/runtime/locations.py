"""Following a parameter that its module has replaced with a converted copy.

`to_empty`, `to("xla")`, `fully_shard` and `parallelize_module` put new Parameter objects in the
model and tell nobody. An optimizer is given no model, so it notes beforehand where each one lives.
"""

import gc
import os
import sys
import warnings
import weakref
from collections.abc import Hashable, MutableMapping, Sequence
from itertools import chain, compress, starmap, tee
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from static_optim.backends.dtensor.layout import is_dtensor, is_flat_parameter
from static_optim.runtime.dispatch import awaits_marking
from static_optim.torch_private import own_parameters

_REMEDY = (
    "Build the optimizer after that, or put the new parameters in place of the old in "
    'each group["params"]'
)


class Location(NamedTuple):
    module: "weakref.ref[nn.Module]"
    name: str

    def occupant(self) -> Any:
        return own_parameters(self.module()).get(self.name)


class Locations:
    """The modules that hold an optimizer's parameters, and under which names."""

    def __init__(self) -> None:
        self._places: dict[int, tuple[Hashable, list[Location]]] = {}  # by the parameter's id
        self._has_warned = False

    def find(self, params: Sequence[Tensor]) -> None:
        """Note the places of new parameters. That may walk the heap, so only if they are needed."""
        if self._places or _may_be_replaced(params):
            new = [p for p in params if isinstance(p, nn.Parameter) and self._of(p) is None]
            for param, places in zip(new, _census.places_of(new), strict=True):
                self._places[id(param)] = _identity(param), places

    def follow(
        self, groups: Sequence[Any], state: MutableMapping[Any, Any], strict: bool = False
    ) -> None:
        """Give each converted copy the place and the state of its original.

        With `strict`, any other replacement that is getting the gradient is an error.
        """
        if not self._places:
            return
        params = [param for group in groups for param in group["params"]]
        if not (vacated := self._vacated(params)):
            return
        listed, copies = set(params), {}
        for old, (places, successors) in vacated.items():
            # Any other is tied to one of ours, or has been seen to by a trainer.
            if not (strangers := [new for new in successors if new not in listed]):
                continue
            if len(successors) == 1 and _is_conversion(old, new := successors[0]):
                copies[old] = new
                listed.add(new)
            elif strict and old.grad is None and any(new.grad is not None for new in strangers):
                raise RuntimeError(_orphaned(places[0].name, len(successors)))
        for old, new in copies.items():
            self._places[id(new)] = _identity(new), self._places.pop(id(old))[1]
            if old in state:
                state[new] = state.pop(old)
        for group in groups if copies else ():
            group["params"][:] = [copies.get(param, param) for param in group["params"]]

    def report_idle_step(self, params: Sequence[Tensor]) -> None:
        """No parameter has a gradient, which is all that shows of a replacement gone unseen."""
        if any(param.is_meta for param in params):
            raise RuntimeError(
                f"The parameters are on the meta device. Materialise the model. {_REMEDY}"
            )
        if not self._has_warned and not all(map(self._of, params)):
            self._has_warned = True
            warnings.warn(
                "No parameter has a gradient, so this step trains nothing. If backward() did run, "
                f"the model has replaced its parameters, as sharding does. {_REMEDY}",
                stacklevel=6,
            )

    def _of(self, param: Tensor) -> list[Location] | None:
        identity, places = self._places.get(id(param), (None, None))
        return places if identity == _identity(param) else None

    def _vacated(self, params: list[Tensor]) -> dict[Tensor, tuple[list[Location], list[Any]]]:
        """Each parameter that has left all its places, with them and those that live there now."""
        vacated = {}
        for param in params:
            _, places = self._places.get(id(param), (None, ()))
            for place in places:
                if place.occupant() is param:
                    break
            else:
                occupants = [place.occupant() for place in self._of(param) or ()]
                if successors := [new for new in occupants if isinstance(new, nn.Parameter)]:
                    vacated[param] = list(places), list(dict.fromkeys(successors))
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


def may_be_sharded_later(params: Sequence[Tensor]) -> bool:
    """Whether a job of many devices has yet to spread these parameters, if it ever does."""
    if any(is_dtensor(param) or is_flat_parameter(param) for param in params):
        return False
    if params and all(param.device.type == "xla" for param in params):
        return awaits_marking(params)
    return _is_distributed() or "torch_xla" in sys.modules


def _may_be_replaced(params: Sequence[Tensor]) -> bool:
    bound_for_xla = "torch_xla" in sys.modules and not all(
        param.device.type == "xla" for param in params
    )
    return _is_distributed() or bound_for_xla or any(param.is_meta for param in params)


def _is_distributed() -> bool:
    return (dist.is_available() and dist.is_initialized()) or "LOCAL_RANK" in os.environ


def _identity(param: Tensor) -> Hashable:
    """A reference would keep whole weights alive through sharding, and a weak one stops a swap."""
    return id(param) if is_lazy(param) else (id(param), param.shape)


class _Census:
    """Where parameters lived at the last walk of the heap, which all optimizers share."""

    def __init__(self) -> None:
        self._places: dict[int, list[Location]] = {}
        self._nowhere: set[Hashable] = set()

    def places_of(self, params: Sequence[Tensor]) -> list[list[Location]]:
        if not all(self._known(param) or _identity(param) in self._nowhere for param in params):
            self._walk()
        return [self._known(param) for param in params]

    def _known(self, param: Tensor) -> list[Location]:
        return [place for place in self._places.get(id(param), ()) if place.occupant() is param]

    def _walk(self) -> None:
        found = _live_instances(nn.Module, nn.Parameter)
        places: dict[int, list[Location]] = {}
        for module in found:
            for name, param in own_parameters(module).items():
                places.setdefault(id(param), []).append(Location(weakref.ref(module), name))
        self._places = places
        self._nowhere = {
            _identity(each) for each in found if isinstance(each, Tensor) and id(each) not in places
        }


_census = _Census()


def _live_instances(*kinds: type) -> list[Any]:
    wanted, unseen = set(), list(kinds)
    while unseen:
        wanted.add(kind := unseen.pop())
        unseen += type.__subclasses__(kind)
    # No Python code runs while the list of all objects exists. Another thread could then be
    # resumed, and fail on finding a second reference to a tuple that it is still building.
    objects, again = tee(chain.from_iterable(starmap(gc.get_objects, [()])))
    is_wanted = map(set(map(id, wanted)).__contains__, map(id, map(type, again)))
    collects = gc.isenabled()
    gc.disable()  # a collection now would free tensors that the list still refers to
    try:
        return list(compress(objects, is_wanted))
    finally:
        if collects:
            gc.enable()
