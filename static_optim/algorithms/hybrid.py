"""Several algorithms as one optimizer. The defaults are DeepSeek V4.1's (arXiv 2609.19969)."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from static_optim.algorithms import routing as roles
from static_optim.algorithms.hadron import Hadron
from static_optim.algorithms.matrix_views import INTERLEAVED
from static_optim.algorithms.muon import Muon
from static_optim.algorithms.routing import Assignment, Route, Routing
from static_optim.authoring import *
from static_optim.curvature.attachment import LayerOptimizer, ModelOptimizer
from static_optim.curvature.geometry import geometry_of
from static_optim.curvature.layers import Layer, find_layers
from static_optim.program.settings import DeviceSettings
from static_optim.program.slots import Gradients, Slot
from static_optim.rules.algorithm import Algorithm, direction_of, follows_direction
from static_optim.rules.direction import MASKS
from static_optim.runtime.groups import ParamGroup
from static_optim.runtime.plan import Plan

BY_NAME: dict[str, Any] = {}  # the library's own algorithms, in lower case
_DEFAULT_ROLES = {roles.EMBEDDINGS: "sinkhorn", roles.MATRICES: "muon", roles.OTHERS: "adamw"}
_WITHOUT_LAYER = "muon"  # takes the matrices that K-FAC and Hadron have no statistics of
# The arguments under which an algorithm's steps have about the size of AdamW's
_LIKE_ADAMW: dict[type, dict[str, Any]] = {
    Muon: {"adjust_lr_fn": "match_rms_adamw"},
    Hadron: {"adjust_lr_fn": "match_rms_adamw", "kl_clip": None},
}

Part = tuple[str, str]  # an algorithm, and "stacks", "transposed", "undecayed" or nothing


class _HybridGroup(ParamGroup):
    """A scheduler writes one key to every group, whatever its algorithm.

    So a group with `betas` takes `momentum` as the first, and one that has no decay ignores it.
    """

    has_betas = ignores_decay = False

    def __setitem__(self, key: Any, value: Any) -> None:
        if key == "algorithm" and value != self["algorithm"]:
            raise ValueError("a group keeps its algorithm: build Hybrid with routing={...} instead")
        if key == "momentum" and self.has_betas:
            key, value = "betas", (value, *self["betas"][1:])
        if not (key == "weight_decay" and self.ignores_decay):
            super().__setitem__(key, value)


class Hybrid(ModelOptimizer):
    """An algorithm for embeddings and the head, one for other matrices, and one for the rest.

    Each group names its `"algorithm"` and holds that algorithm's settings. The default three take
    steps of about the same size per element, so one learning rate serves.
    `print(optimizer.routing())` shows what went where.

    Args:
        model: The model; or parameters or groups, followed by `attach(model)`; or groups that
            name their `"algorithm"`.
        weight_decay: For each algorithm that has one. Biases and gains get none unless their
            group asks.
        embeddings, matrices, others: An algorithm's name or class, or `{that: its arguments}`.
        sinkhorn, muon, adamw: Arguments for that algorithm alone, such as `{"lr": 3e-4}`.
            Under a schedule, an algorithm's own rate or decay keeps its ratio to Hybrid's.
        routing: Globs of parameter names, each with the algorithm that its matches must get.
            `"routers"`, `"adapters"`, `"position_biases"` and `"decay_rates"` match by kind.

    >>> import torch, static_optim
    >>> model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 4))
    >>> optimizer = static_optim.Hybrid(model, lr=3e-3, matrices="normuon")
    >>> [route.algorithm for route in optimizer.routing()]
    ['sinkhorn', 'normuon', 'adamw']
    """

    ranges = {"lr": NON_NEGATIVE, "weight_decay": NON_NEGATIVE}
    _group_type = _HybridGroup

    def __init__(
        self,
        model: nn.Module | ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        *,
        embeddings: Any = "sinkhorn",
        matrices: Any = "muon",
        others: Any = "adamw",
        sinkhorn: dict[str, Any] | None = None,
        muon: dict[str, Any] | None = None,
        adamw: dict[str, Any] | None = None,
        routing: dict[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        maximize = options.get("maximize", False)
        self._shared: dict[str, Any] = dict(lr=lr, weight_decay=weight_decay, maximize=maximize)
        self._masks = [key for key in MASKS if options.pop(key, False)]  # type: ignore[misc]
        self._classes: dict[str, Any] = {}
        self._settings: dict[str, dict[str, Any]] = {}
        self._optional: dict[str, dict[str, Any]] = {}  # what only some checkpoints hold
        blocks = {"sinkhorn": sinkhorn, "muon": muon, "adamw": adamw}
        given = {roles.EMBEDDINGS: embeddings, roles.MATRICES: matrices, roles.OTHERS: others}
        for name in filter(blocks.get, blocks):
            self._enlist({name: blocks[name]})
        # Those with arguments come first, so that a bare name means the same arguments.
        in_order = sorted(given, key=lambda role: not isinstance(given[role], Mapping))
        self._roles = given | {role: self._enlist(given[role]) for role in in_order}
        self._overrides = {glob: self._enlist(wanted) for glob, wanted in (routing or {}).items()}
        if issubclass(self._classes[self._roles[roles.MATRICES]], LayerOptimizer):
            self._enlist(_WITHOUT_LAYER)
        self._reasons: dict[str, str] = {}
        self._unrouted: list[dict[Part, int]] = []  # for each split group, its parts' indices
        params = self._groups_for(model) if isinstance(model, nn.Module) else model
        # OneCycleLR and CyclicLR look in the defaults for what to cycle.
        momentum = self._settings[self._roles[roles.MATRICES]].get("momentum", 0.95)
        super().__init__(params, self._shared | dict(momentum=momentum), **options)
        if isinstance(model, nn.Module) and self._watched():
            self._hook(model, None)

    # A subclass may wrap these two. `"algorithm"` is then the class that the parameter has.

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return group["algorithm"].declare(param, group)

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        return direction_of(_algorithm_in(hp), param, grad, state, hp)

    @classmethod
    def rule(cls, param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        algorithm = _algorithm_in(hp)
        if cls.direction is Hybrid.direction:
            return algorithm.rule(param, grad, state, hp)
        if follows_direction(algorithm) and algorithm.rule.__func__ is not Algorithm.rule.__func__:  # type: ignore[attr-defined]
            raise TypeError(f"wrap {algorithm.__name__} itself, and give the result to Hybrid")
        return super().rule(param, grad, state, hp)

    # Algorithms

    def _enlist(self, wanted: Any, group: Group | None = None) -> str:
        """The name under which groups know an algorithm. Its constructor checks the arguments."""
        given: dict[str, Any] = {}
        if isinstance(wanted, Mapping) and len(wanted) == 1:
            ((wanted, given),) = ((key, dict(value or {})) for key, value in wanted.items())
        name, algorithm = self._named(wanted)
        if name in self._settings and not given:
            return name
        if misplaced := sorted(given.keys() & Options.__annotations__.keys() - MASKS.keys()):
            raise ValueError(f"{misplaced} concern the whole optimizer: pass them to Hybrid itself")
        takes = inspect.signature(algorithm).parameters
        required = [key for key in list(takes)[1:] if takes[key].default is takes[key].empty]
        usual = {key: value for key, value in self._shared.items() if key in (*takes, "maximize")}
        usual |= {key: group[key] for key in required if group and key in group}
        for kind, own in _LIKE_ADAMW.items():
            usual |= own if issubclass(algorithm, kind) else {}
        decays = _has_decay(algorithm)
        usual |= {key: True for key in self._masks if decays or key != "cautious_decay"}
        built = algorithm([{"params": []}], **usual | given)
        settings = {
            k: v
            for k, v in built.defaults.items()
            if k not in (*MASKS, *built.optional) or k in built._own_defaults
        }
        if self._settings.setdefault(name, settings) is not settings:
            raise ValueError(f"{algorithm.__name__} is given arguments twice: give them once")
        self._classes[name] = algorithm
        self._optional[name] = {k: v for k, v in built.defaults.items() if k not in settings}
        return name

    def _named(self, wanted: Any) -> tuple[str, Any]:
        known = BY_NAME | self._classes
        if isinstance(wanted, str):
            wanted = known.get(wanted.lower(), wanted)
        if not (isinstance(wanted, type) and issubclass(wanted, Optimizer)):
            choices = f"one of {list(known)} or a subclass of static_optim.Optimizer"
            raise ValueError(f"algorithm must be {choices}, got {wanted!r}")
        if issubclass(wanted, Hybrid | AveragingOptimizer) or wanted.step is not Optimizer.step:
            raise ValueError(
                f"Hybrid runs only the rule of {wanted.__name__}, which has more to it"
            )
        if known.get(name := wanted.__name__.lower(), wanted) is not wanted:
            raise ValueError(f"two algorithms are called {wanted.__name__}: rename one")
        return name, wanted

    def _algorithm_of(self, group: Group) -> type[Optimizer]:
        return self._classes[self._enlist(group["algorithm"], group)]

    def _settings_of(self, group: Group) -> dict[str, Any]:
        return self._settings[self._enlist(group["algorithm"], group)]

    def _defaults_of(self, group: Group) -> dict[str, Any]:
        return self._settings_of(group) | self._optional.get(group["algorithm"], {})

    def _declared(self, param: Tensor, group: Group) -> dict[str, State]:
        if group.get("hessian_interval", 1) is None:
            raise ValueError("Hybrid has no update_hessian(), so SophiaG needs hessian_interval")
        return type(self).declare(param, {**group, "algorithm": self._algorithm_of(group)})

    def _complete(self, slot: Slot) -> None:
        slot.task = slot.task._replace(rule=type(self).rule, facts=(("algorithm", slot.algorithm),))
        super()._complete(slot)

    def _decays(self, name: str) -> bool:
        return _has_decay(self._classes[name])

    # Groups

    def _parts(self) -> dict[Part, dict[str, Any]]:
        """What a group that names no algorithm is split into, and what each part starts with."""
        parts: dict[Part, dict[str, Any]] = {}
        routed = [name for name in self._overrides.values() if name not in self._roles.values()]
        layered = issubclass(self._classes[self._roles[roles.MATRICES]], LayerOptimizer)
        for name in (*self._roles.values(), *routed, *[_WITHOUT_LAYER] * layered):
            parts[name, ""] = dict(algorithm=name)
            if "stacked" in self._settings[name]:
                parts[name, ""]["stacked"] = False
                parts[name, "stacks"] = dict(algorithm=name, stacked=True)
            if "transposed" in self._settings[name]:
                parts[name, "transposed"] = dict(algorithm=name, transposed=True)
            if name in (self._roles[roles.OTHERS], *routed) and self._decays(name):
                parts[name, "undecayed"] = dict(algorithm=name, weight_decay=0.0)
        return parts

    def _part_for(self, assignment: Assignment, parts: Iterable[Part]) -> Part:
        name = self._roles.get(assignment.role, assignment.role)
        kinds = ["undecayed"] * (not assignment.decays) + ["stacks"] * bool(assignment.stacked)
        kinds += ["transposed"] * assignment.transposed
        return next(((name, kind) for kind in kinds if (name, kind) in parts), (name, ""))

    def _assign(self, model: nn.Module) -> dict[Tensor, Assignment]:
        """An algorithm that takes whole layers gets their biases, and no matrix outside one."""
        assignments = roles.route(model, self._overrides)
        if issubclass(self._classes[self._roles[roles.MATRICES]], LayerOptimizer):
            found = find_layers(model, assignments).values()
            weights = {layer.weight for layer in found if isinstance(layer, Layer)}
            for param, each in assignments.items():
                if each.role == roles.MATRICES and param not in weights:
                    reason = f"{each.reason}, outside a Linear or Conv2d"
                    assignments[param] = each._replace(role=_WITHOUT_LAYER, reason=reason)
        if self._roles[roles.EMBEDDINGS] == "sinkhorn":
            roles.warn_of_position_biases(assignments)
        layers: Any = filter(geometry_of, model.modules())
        for layer in layers:
            weight, bias = assignments.get(layer.weight), assignments.get(layer.bias)
            if weight and bias and bias.role == roles.OTHERS:
                name = self._roles.get(weight.role, weight.role)
                if issubclass(self._classes[name], LayerOptimizer):
                    assignments[layer.bias] = bias._replace(role=name, reason="with its weight")
        return assignments

    def _groups_for(self, model: nn.Module) -> list[dict[str, Any]]:
        assignments, parts, groups = self._assign(model), self._parts(), []
        for part, settings in parts.items():
            if params := [
                p for p, each in assignments.items() if self._part_for(each, parts) == part
            ]:
                groups.append(
                    self._filled(self._defaults_of(settings) | settings, params, assignments)
                )
        self._reasons = {each.name: each.reason for each in assignments.values()}
        return groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. If it names no algorithm and holds matrices, call `attach` afterwards."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, got {type(param_group).__name__}")
        count = len(self.param_groups)
        group = _with_names(param_group, count)
        if "algorithm" in group:
            super().add_param_group(group | {"algorithm": self._enlist(group["algorithm"], group)})
            return
        parts = self._split(group)
        try:
            for part in parts.values():
                super().add_param_group(part)
        except (TypeError, ValueError):
            del self.param_groups[count:]
            raise
        if len(parts) > 1:
            self._unrouted.append({part: count + index for index, part in enumerate(parts)})

    def _split(self, group: dict[str, Any]) -> dict[Part, dict[str, Any]]:
        """Every part that the group's shapes could call for. They wait in `others` until routed."""
        rank, others = max((p.ndim for p in group["params"]), default=0), self._roles[roles.OTHERS]
        parts = {
            part: own for part, own in self._parts().items() if part[1] != "stacks" or rank > 2
        }
        waiting = (others, "undecayed" if rank < 2 and (others, "undecayed") in parts else "")
        layered = any(issubclass(self._classes[name], LayerOptimizer) for name, _ in parts)
        split: dict[Part, dict[str, Any]] = {}
        for part in parts if rank > 1 or (layered and group["params"]) else [waiting]:
            own = parts[part] | group
            own |= {} if part == waiting else {"params": [], "param_names": []}
            # ModelZoo copies Hybrid's decay into the groups, where it would hide an algorithm's.
            for key, (value, whole) in self._proportions(part[0]).items():
                if own.get(key) == whole and (whole or part[1] != "undecayed"):
                    own[key] = value
            split[part] = own if self._decays(part[0]) else own | {"weight_decay": 0.0}
        return split

    def _proportions(self, name: str) -> dict[str, tuple[float, float]]:
        keys = ["lr", "weight_decay"] if self._decays(name) else ["lr"]
        pairs = {key: (self._settings[name][key], self._shared[key]) for key in keys}
        return {
            key: (own, whole)
            for key, (own, whole) in pairs.items()
            if all(isinstance(value, int | float) for value in (own, whole)) and own != whole
        }

    def _send_settings(self, group: Any) -> DeviceSettings:
        name = self._enlist(group["algorithm"], group)
        group.proportions, group.ignores_decay = self._proportions(name), not self._decays(name)
        group.has_betas = self._settings[name].keys() & {"betas", "momentum"} == {"betas"}
        if group.has_betas:
            group.pop("momentum", None)
        return super()._send_settings(group)

    def _filled(
        self, group: Group, params: list[Tensor], assignments: dict[Tensor, Assignment]
    ) -> dict[str, Any]:
        """A copy of the group that holds `params`, or an error if it cannot serve one of them."""
        algorithm = self._algorithm_of(group)
        if "stacked" in group and INTERLEAVED in (
            layouts := {assignments[p].stacked for p in params}
        ):
            if len(layouts) > 1:
                raise ValueError(
                    "stacks of experts with different layouts need groups of their own"
                )
            group = {**group, "stacked": INTERLEAVED}
        for param in params:
            try:
                algorithm.check_param(param, group)
                if (
                    issubclass(algorithm, Muon)
                    and assignments[param].transposed
                    and not group.get("transposed")
                ):
                    _require_symmetric(group)
            except ValueError as error:
                name = f"parameter {assignments[param].name!r}"
                raise ValueError(f"{algorithm.__name__} cannot update {name}: {error}") from None
        return {**group, "params": params, "param_names": [assignments[p].name for p in params]}

    def attach(self, model: nn.Module, process_group: "dist.ProcessGroup | None" = None) -> None:
        """Route the parameters whose groups named no algorithm, and hook layers if one needs it.

        They move between groups that already exist, so a scheduler may have been built before.
        """
        assignments, groups = self._assign(model), self.param_groups
        routed: dict[int, dict[str, Any]] = {}
        for parts in self._unrouted:
            waiting = [param for index in parts.values() for param in groups[index]["params"]]
            if strangers := [tuple(param.shape) for param in waiting if param not in assignments]:
                raise ValueError(
                    f"the model lacks parameters of shapes {strangers}: attach a model that holds "
                    'them all, or put them in a group that names its "algorithm"'
                )
            for part, index in parts.items():
                own = [p for p in waiting if self._part_for(assignments[p], parts) == part]
                routed[index] = self._filled(groups[index], own, assignments)

        for index, group in enumerate(groups):
            if index in routed:
                for param in set(routed[index]["params"]) - set(group["params"]):
                    self._state.pop(param, None)  # it was another algorithm's
                group.update({key: v for key, v in routed[index].items() if v is not group[key]})
                self._reasons.update(
                    {assignments[p].name: assignments[p].reason for p in group["params"]}
                )
            else:
                named = zip(group["param_names"], group["params"], strict=True)
                group["param_names"] = [
                    assignments[p].name if p in assignments else n for n, p in named
                ]
        self._unrouted.clear()
        self._admit(enumerate(groups))
        if self._watched():
            self._hook(model, process_group)

    def routing(self) -> Routing:
        """Each parameter's algorithm and group, and the reason. It prints as a table."""
        self._require_routed()
        return Routing(
            Route(name, tuple(p.shape), group["algorithm"], index, self._reasons.get(name, "given"))
            for index, group in enumerate(self.param_groups)
            for name, p in zip(group["param_names"], group["params"], strict=True)
        )

    def _gather(self) -> tuple[Plan, Gradients]:
        self._require_routed()
        return super()._gather()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._require_routed()
        interleaved = [g for g in self.param_groups if g.get("stacked") == INTERLEAVED]
        super().load_state_dict(state_dict)
        for group in interleaved:  # a fact of the model, which older checkpoints have wrong
            group["stacked"] = INTERLEAVED

    def _require_routed(self) -> None:
        if len(self._unrouted) > 0:
            raise RuntimeError(
                "Hybrid cannot tell embeddings from other matrices without the model: build it "
                'as Hybrid(model), call attach(model) first, or name each group\'s "algorithm"'
            )

    def __getstate__(self) -> dict[str, Any]:
        names = ["shared", "masks", "classes", "settings", "optional", "roles", "overrides"]
        names += ["reasons", "unrouted"]
        return super().__getstate__() | {f"_{name}": getattr(self, f"_{name}") for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_settings" in state and "_roles" not in state:  # pickled when there were just three
            classes = {name: BY_NAME[name] for name in state["_settings"]}
            state = state | dict(_roles=_DEFAULT_ROLES, _classes=classes, _shared=state["defaults"])
            state |= dict(_masks=[], _optional={})
        super().__setstate__(state)


def _has_decay(algorithm: type[Algorithm]) -> bool:
    allowed = algorithm.ranges.get("weight_decay")
    return isinstance(allowed, Range) and allowed.low < allowed.high


def _algorithm_in(hp: Hyperparameters) -> type[Algorithm]:
    if "algorithm" not in hp:
        raise TypeError(
            "Hybrid's rule is that of each group's algorithm: subclass or wrap() Hybrid"
        )
    return hp["algorithm"]


def _with_names(group: dict[str, Any], index: int) -> dict[str, Any]:
    """The group with its parameters in a list, and a name for each: torch wants all or none."""
    params = group["params"]
    if isinstance(params, set):
        raise TypeError("the order of a set changes between runs: give the parameters as a list")
    entries = [params] if isinstance(params, Tensor) else list(params)
    names = group.get("param_names") or [f"{index}.{place}" for place in range(len(entries))]
    pairs = [e if isinstance(e, tuple) else (n, e) for n, e in zip(names, entries, strict=True)]
    if strangers := [type(param).__name__ for _, param in pairs if not isinstance(param, Tensor)]:
        raise TypeError(f"Hybrid can only optimize tensors, got {strangers[0]}")
    return group | dict(params=[p for _, p in pairs], param_names=[name for name, _ in pairs])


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
