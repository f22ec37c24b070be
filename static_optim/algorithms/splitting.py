"""Dividing parameters among Hybrid's groups, by their roles."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from static_optim.algorithms import routing
from static_optim.algorithms.matrix_views import INTERLEAVED
from static_optim.algorithms.mixing import RATE_OF, Algorithms
from static_optim.algorithms.muon import Muon
from static_optim.algorithms.routing import EMBEDDINGS, MATRICES, OTHERS, Assignment
from static_optim.authoring import NON_NEGATIVE, Group
from static_optim.curvature.geometry import geometry_of
from static_optim.curvature.layers import Layer, find_layers
from static_optim.options import PER_GROUP
from static_optim.rules.ranges import checked

_WITHOUT_LAYER = "muon"  # takes the matrices that K-FAC and Hadron have no statistics of

Label = str  # an algorithm's name, and after a space the storage that a role has asked for
# A label; "stacks", "transposed", "undecayed" or nothing; and the purpose, if that has its own rate
Part = tuple[str, ...]
Assignments = dict[Tensor, Assignment]


class Splitter:
    """Knows what each role and each glob has been given, and makes groups to match.

    Attributes:
        storages: For a label that has one, the options of its groups.
        reasons: By a parameter's name, why it went where it did.
    """

    def __init__(self, algorithms: Algorithms) -> None:
        self.algorithms = algorithms
        self.roles: dict[str, Label] = {}
        self.overrides: dict[str, Label] = {}
        self.storages: dict[Label, dict[str, Any]] = {}
        self.reasons: dict[str, str] = {}

    def choose(self, roles: dict[str, Any], overrides: Mapping[str, Any]) -> None:
        """Enlist the algorithm of each role and each glob, with its arguments."""
        # Those with arguments come first, so that a bare name means the same arguments.
        wanted = list(enumerate([*roles.values(), *overrides.values()]))
        wanted.sort(key=lambda pair: split_choice(pair[1])[1].keys() <= set(PER_GROUP))
        labels = [label for _, label in sorted((place, self._enlist(x)) for place, x in wanted)]
        self.roles = dict(zip(roles, labels, strict=False))
        self.overrides = dict(zip(overrides, labels[len(roles) :], strict=True))
        for label in self._without_layer():
            self.algorithms.enlist(_WITHOUT_LAYER, {})
            self.storages[label] = self.storages.get(self.roles[MATRICES], {})

    def give_rates(self, rates: Any) -> None:
        if not isinstance(rates, Mapping) or not rates.keys() <= set(routing.PURPOSES):
            raise ValueError(f"rates must be a dict with keys from {routing.PURPOSES}, got {rates}")
        for purpose, rate in rates.items():
            name = f"rates[{purpose!r}]"
            self.algorithms.rates[purpose] = checked(name, rate, NON_NEGATIVE)
            self.algorithms.warn_if_left_behind("lr", rate, name)

    def _enlist(self, wanted: Any) -> Label:
        algorithm, given = split_choice(wanted)
        storage = {key: given.pop(key) for key in PER_GROUP if key in given}
        label = " ".join([self.algorithms.enlist(algorithm, given), *map(str, storage.items())])
        self.storages[label] = storage
        return label

    def _without_layer(self) -> list[Label]:
        """The label of the matrices outside layers, if the others' algorithm needs layers."""
        name, space, storage = self.roles[MATRICES].partition(" ")
        return [_WITHOUT_LAYER + space + storage] if self.algorithms.reads_layers(name) else []

    def _parts(self) -> dict[Part, dict[str, Any]]:
        """What a group that names no algorithm is split into, and what each part starts with."""
        parts: dict[Part, dict[str, Any]] = {}
        routed = [label for label in self.overrides.values() if label not in self.roles.values()]
        for label in (*self.roles.values(), *routed, *self._without_layer()):
            name = name_of(label)
            start = dict(algorithm=name, **self.storages.get(label, {}))
            parts[label, ""] = start
            if "stacked" in self.algorithms.settings[name]:
                parts[label, ""] = start | dict(stacked=False)
                parts[label, "stacks"] = start | dict(stacked=True)
            if "transposed" in self.algorithms.settings[name]:
                parts[label, "transposed"] = start | dict(transposed=True)
            if label in (self.roles[OTHERS], *routed) and self.algorithms.decays(name):
                parts[label, "undecayed"] = start | dict(weight_decay=0.0)
        return parts | {
            (*part, purpose): start | {"lr": rate, RATE_OF: purpose}
            for purpose, rate in self.algorithms.rates.items()
            for part, start in parts.items()
            if part[0] in self._labels_for(purpose)
        }

    def _labels_for(self, purpose: str) -> list[Label]:
        """Those that a parameter of this purpose may get."""
        roles = {
            MATRICES: [MATRICES],
            routing.EMBEDDING: [EMBEDDINGS],
            routing.HEAD: [EMBEDDINGS, OTHERS],
            routing.GAINS: [OTHERS],
        }[purpose]
        beside = self._without_layer() if purpose == MATRICES else []
        return [*(self.roles[role] for role in roles), *beside, *self.overrides.values()]

    def _part_for(self, assignment: Assignment, parts: Iterable[Part]) -> Part:
        label = self.roles.get(assignment.role, assignment.role)
        kinds = ["undecayed"] * (not assignment.decays) + ["stacks"] * bool(assignment.stacked)
        kinds += ["transposed"] * assignment.transposed
        part = next(((label, kind) for kind in kinds if (label, kind) in parts), (label, ""))
        return (*part, assignment.purpose) if (*part, assignment.purpose) in parts else part

    def assign(self, model: nn.Module) -> Assignments:
        """Each parameter's role. An algorithm for layers gets their biases, and nothing else."""
        assignments = routing.route(model, self.overrides)
        for label in self._without_layer():
            found = find_layers(model, assignments).values()
            weights = {layer.weight for layer in found if isinstance(layer, Layer)}
            for param, each in assignments.items():
                if each.role == MATRICES and param not in weights:
                    reason = f"{each.reason}, outside a Linear or Conv2d"
                    assignments[param] = each._replace(role=label, reason=reason)
        if name_of(self.roles[EMBEDDINGS]) == "sinkhorn":
            routing.warn_of_position_biases(assignments)
        layers: Any = filter(geometry_of, model.modules())
        for layer in layers:
            weight, bias = assignments.get(layer.weight), assignments.get(layer.bias)
            if weight and bias and bias.role == OTHERS:
                label = self.roles.get(weight.role, weight.role)
                if self.algorithms.reads_layers(name_of(label)):
                    assignments[layer.bias] = bias._replace(
                        role=label, reason="with its weight", purpose=weight.purpose
                    )
        unused = self.algorithms.rates.keys() - {x.purpose for x in assignments.values()}
        for purpose in () if isinstance(model, routing.Parts) else unused:
            warnings.warn(
                f"rates[{purpose!r}] has no effect, since Hybrid finds no such parameter. A head "
                "that is tied to the embedding has the embedding's rate.",
                stacklevel=4,
            )
        return assignments

    def groups_for(self, model: nn.Module) -> list[dict[str, Any]]:
        """The groups for a whole model. None is empty."""
        assignments, parts, groups = self.assign(model), self._parts(), []
        for part, start in parts.items():
            if own := [p for p, each in assignments.items() if self._part_for(each, parts) == part]:
                settings = self.algorithms.defaults_of(start) | start
                groups.append(self._filled(settings, own, assignments))
        self.reasons = {each.name: each.reason for each in assignments.values()}
        return groups

    def split(self, group: dict[str, Any]) -> dict[Part, dict[str, Any]]:
        """Every part that the group's shapes could call for. They wait in `others` until routed."""
        rank, others = max((p.ndim for p in group["params"]), default=0), self.roles[OTHERS]
        parts = {
            part: own for part, own in self._parts().items() if part[1] != "stacks" or rank > 2
        }
        waiting: Part = (others, "undecayed" if rank < 2 and (others, "undecayed") in parts else "")
        if rank < 2 and routing.GAINS in self.algorithms.rates:
            waiting += (routing.GAINS,)
        layered = any(self.algorithms.reads_layers(name_of(part[0])) for part in parts)
        split: dict[Part, dict[str, Any]] = {}
        for part in parts if rank > 1 or (layered and group["params"]) else [waiting]:
            own, name = parts[part] | group, name_of(part[0])
            own |= {} if part == waiting else {"params": [], "param_names": []}
            # ModelZoo copies Hybrid's decay into the groups, where it would hide an algorithm's.
            for key, (value, whole) in self.algorithms.proportions(own).items():
                if own.get(key) == whole and (whole or part[1] != "undecayed"):
                    own[key] = value
            split[part] = own if self.algorithms.decays(name) else own | {"weight_decay": 0.0}
        return split

    def route(self, groups: list[Any], assignments: Assignments) -> dict[int, dict[str, Any]]:
        """By index, what each part of a split group is to hold. It changes none of them."""
        routed: dict[int, dict[str, Any]] = {}
        for parts in self.algorithms.unrouted:
            waiting = [param for index in parts.values() for param in groups[index].params]
            if strangers := [tuple(param.shape) for param in waiting if param not in assignments]:
                raise ValueError(
                    f"the model lacks parameters of shapes {strangers}: attach a model that holds "
                    'them all, or put them in a group that names its "algorithm"'
                )
            for part, index in parts.items():
                own = [p for p in waiting if self._part_for(assignments[p], parts) == part]
                routed[index] = self._filled(groups[index].origin, own, assignments)
        return routed

    def _filled(
        self, group: Group, params: list[Tensor], assignments: Assignments
    ) -> dict[str, Any]:
        """A copy of the group that holds `params`, or an error if it cannot serve one of them."""
        algorithm = self.algorithms.algorithm_of(group)
        layouts = {assignments[param].stacked for param in params}
        if "stacked" in group and INTERLEAVED in layouts:
            if len(layouts) > 1:
                raise ValueError(
                    "stacks of experts with different layouts need groups of their own"
                )
            group = {**group, "stacked": INTERLEAVED}
        for param in params:
            is_misread = assignments[param].transposed and not group.get("transposed")
            try:
                algorithm.check_param(param, group)
                if issubclass(algorithm, Muon) and is_misread:
                    _require_symmetric(group)
            except ValueError as error:
                name = f"parameter {assignments[param].name!r}"
                raise ValueError(f"{algorithm.__name__} cannot update {name}: {error}") from None
        return {**group, "params": params, "param_names": [assignments[p].name for p in params]}

    def pickled(self) -> dict[str, Any]:
        return {
            "_roles": self.roles,
            "_overrides": self.overrides,
            "_storages": self.storages,
            "_reasons": self.reasons,
        }

    @classmethod
    def unpickled(cls, state: dict[str, Any]) -> "Splitter":
        """Takes its keys and its algorithms' out of `state`. Earlier releases had fewer."""
        splitter = cls(Algorithms.unpickled(state))
        splitter.roles = state.pop(
            "_roles", {EMBEDDINGS: "sinkhorn", MATRICES: "muon", OTHERS: "adamw"}
        )
        splitter.overrides, splitter.reasons = state.pop("_overrides"), state.pop("_reasons")
        splitter.storages = state.pop("_storages", {})
        return splitter


def name_of(label: Label) -> str:
    return label.partition(" ")[0]


def split_choice(wanted: Any) -> tuple[Any, dict[str, Any]]:
    """An algorithm, and a copy of the arguments that `{algorithm: arguments}` gives it."""
    if isinstance(wanted, Mapping) and len(wanted) == 1:
        ((algorithm, given),) = wanted.items()
        return algorithm, dict(given or {})
    return wanted, {}


def _require_symmetric(muon: Group) -> None:
    if (
        muon["adjust_lr_fn"] not in ("match_rms_adamw", "cerebras")
        or muon["heads"] != 1
        or muon.get("row_blocks")
    ):
        raise ValueError(
            'it is stored as (in, out), so only adjust_lr_fn="match_rms_adamw" with heads=1 and '
            "no row_blocks, which treat a matrix and its transpose alike, give the right step"
        )
