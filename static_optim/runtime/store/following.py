"""Noticing that a model has replaced a parameter.

`to_empty`, `to("xla")`, `fully_shard` and `parallelize_module` put new Parameter objects in the
model and tell nobody. So the optimizer notes beforehand where each one lives.
"""

import itertools
import warnings
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from static_optim.backends.dtensor.layout import is_dtensor
from static_optim.runtime.store import heap
from static_optim.runtime.store.groups import ParamGroup
from static_optim.runtime.store.heap import Attribute, identity
from static_optim.torch_private import own_modules, own_parameters

_REMEDY = (
    "Build the optimizer after that, call its follow(model) before, or put the new parameters "
    'in place of the old in each group["params"]'
)


class Path(NamedTuple):
    """A parameter's name in a model that `follow` was given."""

    model: "weakref.ref[nn.Module]"
    name: str
    attribute: Attribute  # for when a wrapper has since changed the names

    def occupant(self) -> Any:
        table, key = self.links()[-1]
        return table.get(key)

    def links(self) -> list[tuple[dict[str, Any], str]]:
        *children, leaf = self.name.split(".")
        module, links = self.model(), []
        for child in children:
            links.append((own_modules(module), child))
            module = own_modules(module).get(child)
        is_there = leaf in own_parameters(module)
        return links + ([(own_parameters(module), leaf)] if is_there else self.attribute.links())


Place = Attribute | Path


class _Links:
    """A test, in a few nanoseconds for each, that the places still hold these parameters."""

    def __init__(self, pairs: Iterable[tuple[Tensor, Place]]) -> None:
        links: dict[Any, tuple[dict[str, Any], str, int]] = {}
        for param, place in pairs:
            *above, last = place.links()
            for table, key in above:
                links[id(table), key] = table, key, id(table.get(key))
            links[id(last[0]), last[1]] = *last, id(param)
        self._tables, self._keys, self._ids = ([x[i] for x in links.values()] for i in range(3))
        self._in_turn = itertools.cycle(list(links.values()) or [({}, "", id(None))])

    def all_hold(self) -> bool:
        return list(map(id, map(dict.get, self._tables, self._keys))) == self._ids  # type: ignore[arg-type]

    def next_holds(self) -> bool:
        table, key, expected = next(self._in_turn)
        return id(table.get(key)) == expected


class Follower:
    """The places in modules where an optimizer's parameters live.

    Attributes:
        is_told: Whether `follow` has named a model. Otherwise the places come from the heap.
    """

    def __init__(self) -> None:
        self.is_told = False
        self._places: dict[int, tuple[Hashable, Sequence[Place]]] = {}  # by the parameter's id
        self._links: _Links | None = None
        self._has_warned = False

    @property
    def knows_places(self) -> bool:
        return bool(self._places)

    def search_heap(self, params: Sequence[Tensor]) -> None:
        new = [param for param in params if isinstance(param, nn.Parameter)]
        new = [param for param in new if self._of(param) is None]
        for param, attributes in zip(new, heap.attributes_of(new), strict=True):
            self._note(param, attributes)

    def search_model(self, model: nn.Module, groups: Sequence[ParamGroup]) -> None:
        """Note each parameter's names in the model. One that has left needs a name of its own."""
        named: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
        names_of: dict[Tensor, list[str]] = {}
        for name, param in named.items():
            names_of.setdefault(param, []).append(name)
        listed = dict.fromkeys(param for group in groups for param in group.params)
        for param, name in _earlier_names(model, groups).items():
            if param not in names_of and name in named and named[name] not in listed:
                names_of[param] = [name]
        if not (found := [param for param in listed if param in names_of]):
            raise ValueError(
                f"{type(model).__name__} has none of the optimizer's parameters. Call "
                "follow(model) before it replaces them, or build with model.named_parameters()"
            )
        for param in found:
            self._note(param, [_path(model, name) for name in names_of[param]])
        self.is_told = True

    def regroup(self) -> None:
        """The groups may hold other parameters now."""
        self._links = None

    def suspects(self, groups: Sequence[ParamGroup], thorough: bool) -> bool:
        """Whether a parameter may have been replaced. Unless `thorough`, it tests one in turn."""
        if not self._places:
            return False
        if self._links is None:
            params = (param for group in groups for param in group.params)
            self._links = _Links((p, place) for p in params for place in self._of(p) or ())
            thorough = True
        return not (self._links.all_hold if thorough or self.is_told else self._links.next_holds)()

    def has_left(self, param: Tensor) -> bool:
        places = self._of(param)
        return bool(places) and not any(place.occupant() is param for place in places or ())

    def replacements(self, groups: Sequence[ParamGroup], strict: bool) -> dict[Tensor, Tensor]:
        """For each parameter that the model has replaced, the one that is to take its place.

        With `strict`, a replacement that cannot be followed and is getting gradients is an error.
        """
        listed = dict.fromkeys(param for group in groups for param in group.params)
        found: dict[Tensor, Tensor] = {}
        for old in list(filter(self.has_left, listed)):
            places = self._places[id(old)][1]
            occupants = [place.occupant() for place in places]
            successors = list(dict.fromkeys(x for x in occupants if isinstance(x, nn.Parameter)))
            # Any other is tied to one of ours, or has been seen to by a trainer.
            if not (strangers := [new for new in successors if new not in listed]):
                continue
            if len(successors) == 1 and _succeeds(old, strangers[0], isinstance(places[0], Path)):
                found[old] = strangers[0]
                listed[strangers[0]] = None
            elif strict and old.grad is None and any(new.grad is not None for new in strangers):
                raise RuntimeError(_orphaned(places[0].name, len(successors)))
        for old, new in found.items():
            self._note(new, self._places.pop(id(old))[1])
        self.regroup()
        return found

    def report_idle_step(self, params: Sequence[Tensor]) -> None:
        """Say that no parameter has a gradient, which may be all that shows of a replacement."""
        if any(param.is_meta for param in params):
            raise RuntimeError(
                f"The parameters are on the meta device. Materialise the model. {_REMEDY}"
            )
        if not self._has_warned and not all(map(self._of, params)):
            self._has_warned = True
            warnings.warn(
                "No parameter has a gradient, so this step trains nothing. If backward() did run, "
                f"the model has replaced its parameters, as sharding does. {_REMEDY}",
                stacklevel=8,
            )

    def _note(self, param: Tensor, places: Sequence[Place]) -> None:
        self._places[id(param)], self._links = (identity(param), places), None

    def _of(self, param: Tensor) -> Sequence[Place] | None:
        known, places = self._places.get(id(param), (None, None))
        return places if known in (identity(param), id(param)) else None


def _path(model: nn.Module, name: str) -> Path:
    owner, _, leaf = name.rpartition(".")
    return Path(weakref.ref(model), name, Attribute(weakref.ref(model.get_submodule(owner)), leaf))


def _earlier_names(model: nn.Module, groups: Sequence[ParamGroup]) -> dict[Tensor, str]:
    """The names that the groups give, or else the model's if one group is its like, in order."""
    if "param_names" in groups[0] or len(groups) > 1:
        pairs = (zip(group.params, group.get("param_names", ()), strict=False) for group in groups)
        return dict(itertools.chain.from_iterable(pairs))
    named, params = dict(model.named_parameters()), groups[0].params
    shapes = [[is_lazy(p) or p.shape for p in each] for each in (named.values(), params)]
    return dict(zip(params, named, strict=True)) if shapes[0] == shapes[1] else {}


def _succeeds(old: Tensor, new: Tensor, is_told: bool) -> bool:
    """Whether `new` takes the place of `old`. FSDP's gathered copies, with fewer axes, never do.

    Unless the model was named, it must be `old` moved or sharded further.
    """
    axes = [param.device_mesh.ndim if is_dtensor(param) else 0 for param in (old, new)]  # type: ignore[attr-defined]
    if is_told or axes[0] > axes[1]:
        return axes[0] <= axes[1]
    return old.shape == new.shape and (old.device != new.device or axes[0] < axes[1])


def _orphaned(name: str, successors: int) -> str:
    if successors > 1:
        return (
            f"The tied parameter {name!r} has become {successors} separate ones. "
            "Tie them again before the forward pass"
        )
    return f"The model has replaced its parameter {name!r}, which would go untrained. {_REMEDY}"
