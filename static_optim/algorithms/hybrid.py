"""Sinkhorn, Muon and AdamW as one optimizer: the recipe of DeepSeek V4.1 (arXiv 2609.19969)."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from static_optim.algorithms.adam import AdamW
from static_optim.algorithms.muon import Muon
from static_optim.algorithms.sinkhorn import Sinkhorn
from static_optim.authoring import NON_NEGATIVE, Group, Optimizer, Options, ParamsT, Unpack
from static_optim.engine.slots import Gradients
from static_optim.linalg.matrices import INTERLEAVED
from static_optim.routing import Choice, Route, Routing, route
from static_optim.runtime.groups import ParamGroup
from static_optim.runtime.plan import Plan

ALGORITHMS: dict[str, type[Optimizer]] = {"sinkhorn": Sinkhorn, "muon": Muon, "adamw": AdamW}

# A group that names no algorithm is split into these parts. Its own settings go to each.
_PARTS: dict[str, dict[str, Any]] = {
    "sinkhorn": dict(algorithm="sinkhorn"),
    "muon": dict(algorithm="muon", stacked=False),
    "stacks": dict(algorithm="muon", stacked=True),
    "adamw": dict(algorithm="adamw"),
    "undecayed": dict(algorithm="adamw", weight_decay=0.0),
}


class _HybridGroup(ParamGroup):
    """A scheduler writes one key to every group, whatever its algorithm.

    So AdamW's group takes `momentum` as its first beta, and Sinkhorn's ignores `weight_decay`.
    """

    def __init__(self, origin: dict[str, Any]) -> None:
        if origin["algorithm"] == "adamw":
            origin.pop("momentum", None)
        super().__init__(origin)

    def __setitem__(self, key: Any, value: Any) -> None:
        if key == "algorithm" and value != self["algorithm"]:
            raise ValueError("a group keeps its algorithm: build Hybrid with routing={...} instead")
        if key == "weight_decay" and self["algorithm"] == "sinkhorn":
            return
        if key == "momentum" and self["algorithm"] == "adamw":
            key, value = "betas", (value, self["betas"][1])
        super().__setitem__(key, value)


class Hybrid(Optimizer):
    """Sinkhorn for embeddings and the head, Muon for other matrices, AdamW for the rest.

    Each group names its `"algorithm"` and holds that algorithm's settings. All three take steps
    of about the same size per element, so one learning rate serves. `print(optimizer.routing())`
    shows what went where.

    Args:
        model: The model; or parameters or groups, followed by `attach(model)`; or groups that
            name their `"algorithm"`.
        weight_decay: For Muon and AdamW. Biases and gains get none unless their group asks.
        sinkhorn, muon, adamw: Arguments for that algorithm alone, such as `{"lr": 3e-4}`.
            Under a schedule, such a rate or decay keeps its ratio to Hybrid's own.
        routing: Globs of parameter names, each with the algorithm that its matches must get.
    """

    ranges = {"lr": NON_NEGATIVE, "weight_decay": NON_NEGATIVE}
    _group_type = _HybridGroup

    def __init__(
        self,
        model: nn.Module | ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        *,
        sinkhorn: dict[str, Any] | None = None,
        muon: dict[str, Any] | None = None,
        adamw: dict[str, Any] | None = None,
        routing: dict[str, str] | None = None,
        **options: Unpack[Options],
    ) -> None:
        shared = dict(lr=lr, weight_decay=weight_decay)
        arguments = {
            "sinkhorn": dict(lr=lr) | (sinkhorn or {}),
            "muon": shared | dict(adjust_lr_fn="match_rms_adamw") | (muon or {}),
            "adamw": shared | (adamw or {}),
        }
        self._settings = {
            name: _checked_settings(name, given, options.get("maximize", False))
            for name, given in arguments.items()
        }
        self._overrides = {glob: _checked_name(name) for glob, name in (routing or {}).items()}
        self._reasons: dict[str, str] = {}
        self._unrouted: list[dict[str, int]] = []  # for each split group, its parts' indices
        params = self._groups_for(model) if isinstance(model, nn.Module) else model
        # OneCycleLR and CyclicLR look in the defaults for what to cycle.
        momentum = self._settings["muon"]["momentum"]
        super().__init__(params, shared | dict(momentum=momentum), **options)

    def _groups_for(self, model: nn.Module) -> list[dict[str, Any]]:
        choices = route(model, self._overrides)
        groups = []
        for part, settings in _PARTS.items():
            if params := [param for param, choice in choices.items() if _part_for(choice) == part]:
                group = self._defaults_of(settings) | settings
                groups.append(_filled(group, params, choices))
        self._reasons = {choice.name: choice.reason for choice in choices.values()}
        return groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. If it names no algorithm and holds matrices, call `attach` afterwards."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, got {type(param_group).__name__}")
        count = len(self.param_groups)
        group = _named(param_group, count)
        if "algorithm" in group:
            super().add_param_group(group)
            return
        parts = {part: self._with_own_values(part, each) for part, each in _split(group).items()}
        try:
            for part in parts.values():
                super().add_param_group(part)
        except (TypeError, ValueError):
            del self.param_groups[count:]
            raise
        if len(parts) > 1:
            self._unrouted.append({part: count + index for index, part in enumerate(parts)})

    def _with_own_values(self, part: str, group: dict[str, Any]) -> dict[str, Any]:
        """ModelZoo copies Hybrid's decay into the groups, where it would hide an algorithm's."""
        own = {
            key: value
            for key, (value, whole) in self._proportions(group).items()
            if group.get(key) == whole and (whole or part != "undecayed")
        }
        return group | own

    def _proportions(self, group: Group) -> dict[str, tuple[float, float]]:
        keys = ["lr"] if group["algorithm"] == "sinkhorn" else ["lr", "weight_decay"]
        pairs = {key: (self._settings_of(group)[key], self._own_defaults[key]) for key in keys}
        return {
            key: (own, whole)
            for key, (own, whole) in pairs.items()
            if not any(isinstance(value, Tensor) for value in (own, whole)) and own != whole
        }

    def _admit(self, groups: Iterable[tuple[int, ParamGroup]]) -> None:
        for _, group in (groups := list(groups)):
            group.proportions = self._proportions(group)
        super()._admit(groups)

    def attach(self, model: nn.Module) -> None:
        """Route the parameters whose groups named no algorithm.

        They move between groups that already exist, so a scheduler may have been built before.
        """
        choices, groups = route(model, self._overrides), self.param_groups
        routed: dict[int, dict[str, Any]] = {}
        for parts in self._unrouted:
            waiting = [param for index in parts.values() for param in groups[index]["params"]]
            if strangers := [tuple(param.shape) for param in waiting if param not in choices]:
                raise ValueError(
                    f"the model lacks parameters of shapes {strangers}: attach a model that holds "
                    'them all, or put them in a group that names its "algorithm"'
                )
            members: dict[int, list[Tensor]] = {index: [] for index in parts.values()}
            for param in waiting:
                members[parts[_part_for(choices[param])]].append(param)
            routed |= {index: _filled(groups[index], members[index], choices) for index in members}

        for index, group in enumerate(groups):
            if index in routed:
                for param in set(routed[index]["params"]) - set(group["params"]):
                    self._state.pop(param, None)  # it was another algorithm's
                group.update({key: v for key, v in routed[index].items() if v is not group[key]})
                self._reasons.update({choices[p].name: choices[p].reason for p in group["params"]})
            else:
                named = zip(group["param_names"], group["params"], strict=True)
                group["param_names"] = [choices[p].name if p in choices else n for n, p in named]
        self._unrouted.clear()
        self._admit(enumerate(groups))

    def routing(self) -> Routing:
        """Each parameter's algorithm and group, and the reason. It prints as a table."""
        self._require_routed()
        return Routing(
            Route(name, tuple(p.shape), group["algorithm"], index, self._reasons.get(name, "given"))
            for index, group in enumerate(self.param_groups)
            for name, p in zip(group["param_names"], group["params"], strict=True)
        )

    # What the base class asks

    def _algorithm_of(self, group: Group) -> type[Optimizer]:
        return ALGORITHMS[group["algorithm"]]

    def _settings_of(self, group: Group) -> dict[str, Any]:
        return self._settings[_checked_name(group["algorithm"])]

    _defaults_of = _settings_of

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
        names = ("_settings", "_overrides", "_reasons", "_unrouted")
        return super().__getstate__() | {name: getattr(self, name) for name in names}


def _checked_name(algorithm: Any) -> str:
    if not isinstance(algorithm, str) or algorithm.lower() not in ALGORITHMS:
        raise ValueError(f"algorithm must be one of {list(ALGORITHMS)}, got {algorithm!r}")
    return algorithm.lower()


def _checked_settings(algorithm: str, arguments: dict[str, Any], maximize: bool) -> dict[str, Any]:
    """Have the algorithm's own constructor check the arguments and fill in the rest."""
    if misplaced := sorted(arguments.keys() & Options.__annotations__.keys()):
        raise ValueError(f"{misplaced} concern the whole optimizer: pass them to Hybrid itself")
    empty = ALGORITHMS[algorithm]([{"params": []}], maximize=maximize, **arguments)
    return empty.defaults


def _named(group: dict[str, Any], index: int) -> dict[str, Any]:
    """The group with its parameters in a list, and a name for each: torch wants all or none."""
    params = group["params"]
    if isinstance(params, set):
        raise TypeError("the order of a set changes between runs: give the parameters as a list")
    entries = [params] if isinstance(params, Tensor) else list(params)
    names = group.get("param_names") or [f"{index}.{place}" for place in range(len(entries))]
    pairs = [e if isinstance(e, tuple) else (n, e) for n, e in zip(names, entries, strict=True)]
    if strangers := [type(param).__name__ for _, param in pairs if not isinstance(param, Tensor)]:
        raise TypeError(f"Hybrid can only optimize tensors, got {strangers[0]}")
    group = group | dict(params=[p for _, p in pairs], param_names=[name for name, _ in pairs])
    if "algorithm" in group:
        group["algorithm"] = _checked_name(group["algorithm"])
    return group


def _split(group: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Every part that the group's shapes could call for. Matrices wait in AdamW's until routed."""
    rank = max((param.ndim for param in group["params"]), default=0)
    if rank < 2:
        return {"undecayed": _PARTS["undecayed"] | group}
    parts: dict[str, dict[str, Any]] = {
        part: settings | group | dict(params=[], param_names=[])
        for part, settings in _PARTS.items()
        if part != "stacks" or rank > 2
    }
    parts["sinkhorn"]["weight_decay"] = 0.0
    parts["adamw"].update(params=group["params"], param_names=group["param_names"])
    return parts


def _part_for(choice: Choice) -> str:
    if choice.algorithm == "muon" and choice.stacked:
        return "stacks"
    if choice.algorithm == "adamw" and not choice.decays:
        return "undecayed"
    return choice.algorithm


def _filled(group: Group, params: list[Tensor], choices: dict[Tensor, Choice]) -> dict[str, Any]:
    """A copy of the group that holds `params`, or an error if it cannot serve one of them."""
    algorithm = ALGORITHMS[group["algorithm"]]
    if algorithm is Muon and INTERLEAVED in (layouts := {choices[p].stacked for p in params}):
        if len(layouts) > 1:
            raise ValueError("stacks of experts with different layouts need groups of their own")
        group = {**group, "stacked": INTERLEAVED}
    for param in params:
        try:
            algorithm.check_param(param, group)
            if algorithm is Muon and choices[param].transposed:
                _require_symmetric(group)
        except ValueError as error:
            raise ValueError(
                f"{algorithm.__name__} cannot update parameter {choices[param].name!r}: {error}"
            ) from None
    return {**group, "params": params, "param_names": [choices[param].name for param in params]}


def _require_symmetric(muon: Group) -> None:
    if muon["adjust_lr_fn"] not in ("match_rms_adamw", "cerebras") or muon["heads"] != 1:
        raise ValueError(
            'it is stored as (in, out), so only adjust_lr_fn="match_rms_adamw" with heads=1, '
            "which treat a matrix and its transpose alike, give the right step"
        )
