"""Finding the modules that hold a parameter, when no model has been named."""

import gc
import weakref
from collections.abc import Hashable, Sequence
from itertools import chain, compress, starmap, tee
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from static_optim.torch_private import own_parameters


class Attribute(NamedTuple):
    """Where a module holds a parameter."""

    module: "weakref.ref[nn.Module]"
    name: str

    def occupant(self) -> Any:
        return own_parameters(self.module()).get(self.name)

    def links(self) -> list[tuple[dict[str, Any], str]]:
        """The entries of tables that must stay as they are for the occupant to stay."""
        return [(own_parameters(self.module()), self.name)]


def identity(param: Tensor) -> Hashable:
    """A key for a parameter. A reference would keep it alive, and a weak one stops a swap."""
    return id(param) if is_lazy(param) else (id(param), param.shape)


class _Index:
    """Where parameters lived at the last walk of the heap, which all optimizers share."""

    def __init__(self) -> None:
        self._attributes: dict[int, list[Attribute]] = {}
        self._nowhere: set[Hashable] = set()

    def attributes_of(self, params: Sequence[Tensor]) -> list[list[Attribute]]:
        if not all(self._known(param) or identity(param) in self._nowhere for param in params):
            self._walk()
        return [self._known(param) for param in params]

    def _known(self, param: Tensor) -> list[Attribute]:
        return [each for each in self._attributes.get(id(param), ()) if each.occupant() is param]

    def _walk(self) -> None:
        found = _live_instances(nn.Module, nn.Parameter)
        held: dict[int, list[Attribute]] = {}
        for module in found:
            for name, param in own_parameters(module).items():
                held.setdefault(id(param), []).append(Attribute(weakref.ref(module), name))
        self._attributes = held
        self._nowhere = {identity(x) for x in found if isinstance(x, Tensor) and id(x) not in held}


attributes_of = _Index().attributes_of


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
