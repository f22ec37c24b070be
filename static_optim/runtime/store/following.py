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
_EARLIER = "Call follow(model) before it replaces any, or build with model.named_parameters()"


class QualifiedName(NamedTuple):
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


Place = Attribute | QualifiedName


class _Links:
    """A quick test that the places still hold these parameters."""

    def __init__(self, pairs: Iterable[tuple[Tensor, Place]]) -> None:
        # By ids, since a reference would keep whole weights alive while they are being sharded
        links: dict[Any, tuple[dict[str, Any], str, int]] = {}
        for param, place in pairs:
            *above, last = place.links()
            for table, key in above:
                links[id(table), key] = table, key, id(table.get(key))
            links[id(last[0]), last[1], id(param)] = *last, id(param)
        self._tables, self._keys, self._ids = ([x[i] for x in links.values()] for i in range(3))
        self._in_turn = itertools.cycle(list(links.values()) or [({}, "", id(None))])

    def all_hold(self) -> bool:
        return list(map(id, map(dict.get, self._tables, self._keys))) == self._ids  # type: ignore[arg-type]

    def next_holds(self) -> bool:
        table, key, expected = next(self._in_turn)
        return id(table.get(key)) == expected


class Follower:
    """The places in modules where an optimizer's parameters live.

    They come from the models that `follow` has named, and otherwise from a walk of the heap.
    """

    def __init__(self) -> None:
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._places: dict[int, tuple[Hashable, Sequence[Place]]] = {}  # by the parameter's id
        self._links: dict[int | None, _Links] = {}  # by a group's id, and of all under None
        self.knows_places = self.has_model = self._has_warned = False

    def locate(self, params: Sequence[Tensor]) -> None:
        """Note the places of those of these parameters that have none yet."""
        new = [p for p in params if isinstance(p, nn.Parameter) and self._of(p) is None]
        for model in self._models if new else ():
            names = _names_in(model)
            for param in (param for param in new if param in names):
                self._note_names(param, model, names[param])
        new = [param for param in new if self._of(param) is None]
        for param, attributes in zip(new, heap.attributes_of(new), strict=True):
            self._note(param, attributes)

    def add_model(self, model: nn.Module, groups: Sequence[ParamGroup]) -> None:
        """Note each parameter's names in the model, or its earlier name if it has been replaced."""
        names, listed = _names_in(model), dict.fromkeys(p for g in groups for p in g.params)
        spare = {own[0]: p for p, own in names.items() if p not in listed and p.requires_grad}
        lost = [p for p in listed if p not in names and not _is_named(self._of(p) or ())]
        earlier = _earlier_names(model, groups)
        names |= {p: [earlier[p]] for p in lost if spare.pop(earlier.get(p, ""), None) is not None}
        if not (found := [param for param in listed if param in names]):
            raise ValueError(
                f"{type(model).__name__} has none of the optimizer's parameters. {_EARLIER}"
            )
        if _shapes(p for p in lost if p not in names) & _shapes(spare.values()):
            warnings.warn(
                f"Some parameters may have been replaced already. {_EARLIER}", stacklevel=4
            )
        for param in found:
            self._note_names(param, model, names[param])
        self._models.add(model)
        self.has_model = True

    def forget_links(self) -> None:
        """Have the fast tests built again, since the groups may hold other parameters now."""
        self._links.clear()

    def has_change(self, groups: Sequence[ParamGroup], thorough: bool) -> bool:
        """Whether some place has lost its parameter. Unless `thorough`, it tests one in turn."""
        if None not in self._links:
            self._links[None], thorough = self._links_of(groups), True
        links = self._links[None]
        return not (links.all_hold() if thorough else links.next_holds())

    def has_change_in(self, group: ParamGroup) -> bool:
        if id(group) not in self._links:
            self._links[id(group)] = self._links_of([group])
        return not self._links[id(group)].all_hold()

    def _links_of(self, groups: Sequence[ParamGroup]) -> _Links:
        # A dict that the caller has just appended to the list has no stand-in yet.
        params = (p for group in groups for p in getattr(group, "origin", group)["params"])
        return _Links((param, place) for param in params for place in self._of(param) or ())

    def replacements(self, groups: Sequence[ParamGroup], strict: bool) -> dict[Tensor, Tensor]:
        """For each parameter that the model has replaced, the one that is to take its place.

        With `strict`, a replacement that cannot be followed and is getting gradients is an error.
        """
        listed = dict.fromkeys(param for group in groups for param in group.params)
        in_models = {p: (m, names) for m in self._models for p, names in _names_in(m).items()}
        found: dict[Tensor, Tensor] = {}
        for old in list(listed):
            places = self._of(old) or ()
            occupants = [place.occupant() for place in places]
            successors = list(dict.fromkeys(x for x in occupants if isinstance(x, nn.Parameter)))
            # Any other is tied to one of ours, or has been seen to by a trainer.
            strangers = [new for new in successors if new not in listed]
            is_named, is_trained = _is_named(places), any(x.grad is not None for x in strangers)
            if old in in_models and (len(in_models[old][1]) >= len(places) or not strangers):
                if any(occupant is not old for occupant in occupants):  # it has only been renamed
                    self._note_names(old, *in_models[old])
            elif not is_named and any(occupant is old for occupant in occupants):
                continue
            elif (
                len(successors) == 1
                and strangers
                and old not in in_models
                and _succeeds(old, strangers[0], is_named)
            ):
                found[old] = strangers[0]
                listed[strangers[0]] = None
            elif strict and is_trained and (is_named or old.grad is None):
                raise RuntimeError(_orphaned(places[0].name, len(successors)))
            elif strict and is_named and all(occupant is None for occupant in occupants):
                del self._places[id(old)]
                warnings.warn(
                    f"The model no longer has a parameter {places[0].name!r}. Whatever has taken "
                    "over its work is not trained, unless you add it to a group.",
                    stacklevel=1,
                )
        for old, new in found.items():
            self._note(new, self._places.pop(id(old))[1])
        self.forget_links()
        return found

    def gathered_copies(self, param: Tensor) -> list[Tensor]:
        """What FSDP has left in a shard's place, as it does after a forward pass alone."""
        occupants = dict.fromkeys(place.occupant() for place in self._of(param) or ())
        copies = [x for x in occupants if isinstance(x, Tensor) and x is not param]
        return [each for each in copies if is_dtensor(param) and each.shape == param.shape]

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
        self._places[id(param)] = identity(param), places
        self.knows_places = True
        self.forget_links()

    def _note_names(self, param: Tensor, model: nn.Module, names: list[str]) -> None:
        places = []
        for name in names:
            owner, _, leaf = name.rpartition(".")
            attribute = Attribute(weakref.ref(model.get_submodule(owner)), leaf)
            places.append(QualifiedName(weakref.ref(model), name, attribute))
        self._note(param, places)

    def _of(self, param: Tensor) -> Sequence[Place] | None:
        known, places = self._places.get(id(param), (None, None))
        return places if known in (identity(param), id(param)) else None


def _names_in(model: nn.Module) -> dict[Tensor, list[str]]:
    names: dict[Tensor, list[str]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        names.setdefault(param, []).append(name)
    return names


def _is_named(places: Sequence[Place]) -> bool:
    return any(isinstance(place, QualifiedName) for place in places)


def _shapes(params: Iterable[Tensor]) -> set[Any]:
    return {param.shape for param in params if not is_lazy(param)}


def _earlier_names(model: nn.Module, groups: Sequence[ParamGroup]) -> dict[Tensor, str]:
    """Each parameter's name in its group. A lone group with the model's shapes has its names."""
    if "param_names" in groups[0] or len(groups) > 1:
        pairs = (zip(group.params, group.get("param_names", ()), strict=False) for group in groups)
        return dict(itertools.chain.from_iterable(pairs))
    named, params = dict(model.named_parameters()), groups[0].params
    shapes = [[is_lazy(p) or p.shape for p in each] for each in (named.values(), params)]
    return dict(zip(params, named, strict=True)) if shapes[0] == shapes[1] else {}


def _succeeds(old: Tensor, new: Tensor, is_named: bool) -> bool:
    """Whether `new` takes the place of `old`. FSDP's gathered copies, with fewer axes, never do.

    Unless the model was named, it must be `old` moved or sharded further.
    """
    axes = [param.device_mesh.ndim if is_dtensor(param) else 0 for param in (old, new)]  # type: ignore[attr-defined]
    if is_named or axes[0] > axes[1]:
        return axes[0] <= axes[1]
    return old.shape == new.shape and (old.device != new.device or axes[0] < axes[1])


def _orphaned(name: str, successors: int) -> str:
    if successors > 1:
        return (
            f"The tied parameter {name!r} has become {successors} separate ones. "
            "Tie them again before the forward pass"
        )
    return f"The model has replaced its parameter {name!r}, which would go untrained. {_REMEDY}"
