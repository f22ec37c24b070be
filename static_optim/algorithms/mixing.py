"""Hybrid's mixture: the algorithms that its groups may name, each with its arguments."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from static_optim.algorithms.hadron import Hadron
from static_optim.algorithms.matrix_views import INTERLEAVED
from static_optim.algorithms.muon import Muon
from static_optim.authoring import *
from static_optim.curvature.attachment import LayerOptimizer, ModelOptimizer
from static_optim.options import PER_GROUP
from static_optim.program.slots import Task
from static_optim.rules.algorithm import Algorithm
from static_optim.rules.curve import Curve
from static_optim.rules.direction import MASKS
from static_optim.runtime.store.groups import ParamGroup
from static_optim.runtime.store.protocols import Mixture

BY_NAME: dict[str, Any] = {}  # the library's own algorithms, in lower case
# The arguments under which an algorithm's steps have about the size of AdamW's
_LIKE_ADAMW: dict[type, dict[str, Any]] = {
    Muon: {"adjust_lr_fn": "match_rms_adamw"},
    Hadron: {"adjust_lr_fn": "match_rms_adamw", "kl_clip": None},
}
RATE_OF = "rate_of"  # in a group: which of Hybrid's `rates` it has
_OF_THE_WHOLE = Options.__annotations__.keys() - {"maximize", *MASKS, *PER_GROUP}


class HybridGroup(ParamGroup):
    """A scheduler writes one key to every group, whatever its algorithm.

    So a group with `betas` takes `momentum` as the first, and one that has no decay ignores it.

    Attributes:
        proportions: For a setting of the algorithm's own: its value and Hybrid's, as given.
    """

    has_betas = ignores_decay = False
    proportions: dict[str, tuple[float, float]] = {}

    def __setitem__(self, key: Any, value: Any) -> None:
        if key == "algorithm" and value != dict.get(self, key):
            raise ValueError("a group keeps its algorithm: build Hybrid with routing={...} instead")
        if key == "momentum" and self.has_betas:
            key, value = "betas", (value, *self["betas"][1:])
        if not (key == "weight_decay" and self.ignores_decay):
            super().__setitem__(key, value)

    def share_of(self, key: str, scheduled: Any) -> Any:
        if key not in self.proportions:
            return scheduled
        own, whole = self.proportions[key]
        return scheduled * (own / whole) if whole else own


class Algorithms(Mixture):
    """The algorithms of one Hybrid, by the names under which groups know them.

    Attributes:
        shared: Hybrid's own rate, decay and `maximize`, which an algorithm gets by default.
        rates: The rates that parameters get for their purpose, whatever their algorithm.
        settings: What each algorithm reads, with the values that it was given.
        optional: What else its groups start with: masks, storage and optional flags.
        unrouted: For each group that waits for `attach`, the index of each of its parts.
        retired: The groups that `attach` has left empty, by their places in a checkpoint.
        wrapper: A subclass of Hybrid that puts its own rule around each algorithm's, if any.
    """

    def __init__(self, shared: dict[str, Any], masks: list[str]) -> None:
        self.shared, self.masks = shared, masks
        self.rates: dict[str, Any] = {}
        self.classes: dict[str, Any] = {}
        self.settings: dict[str, dict[str, Any]] = {}
        self.optional: dict[str, dict[str, Any]] = {}
        self.unrouted: list[dict[Any, int]] = []
        self.retired: dict[int, dict[str, Any]] = {}
        self.wrapper: type[Algorithm] | None = None

    def enlist(self, wanted: Any, given: Mapping[str, Any], group: Group | None = None) -> str:
        """Take on an algorithm, whose constructor checks the arguments. Returns its name.

        Without arguments, one that is known stays as it is. A `group` may supply required ones.
        """
        name, algorithm = self._named(wanted)
        if name in self.settings and not given:
            return name
        if name in self.settings:
            raise ValueError(f"{algorithm.__name__} is given arguments twice: give them once")
        if misplaced := sorted(given.keys() & _OF_THE_WHOLE):
            raise ValueError(f"{misplaced} concern the whole optimizer: pass them to Hybrid itself")
        built = algorithm([{"params": []}], **self._usual_arguments(algorithm, group) | dict(given))
        settings = built._engine.mixture.settings_of(built.param_groups[0])
        others = {key: value for key, value in built.defaults.items() if key not in settings}
        self.classes[name], self.settings[name] = algorithm, settings
        self.optional[name] = others | {key: given[key] for key in PER_GROUP if key in given}
        for key in ("lr", "weight_decay"):
            self.warn_if_left_behind(key, given.get(key), f"{algorithm.__name__}'s own {key}")
        return name

    def warn_if_left_behind(self, key: str, own: Any, what: str) -> None:
        if isinstance(self.shared[key], Curve) and isinstance(own, int | float) and own:
            warnings.warn(
                f"{what} stays at {own} while Hybrid's follows a curve. Give it a curve too, or "
                "give both numbers and use a Scheduler.",
                stacklevel=5,
            )

    def _named(self, wanted: Any) -> tuple[str, Any]:
        known = BY_NAME | self.classes
        if isinstance(wanted, str):
            wanted = known.get(wanted.lower(), wanted)
        if not (isinstance(wanted, type) and issubclass(wanted, Optimizer)):
            choices = f"one of {list(known)} or a subclass of static_optim.Optimizer"
            raise ValueError(f"algorithm must be {choices}, got {wanted!r}")
        is_mixed = issubclass(wanted, ModelOptimizer) and not issubclass(wanted, LayerOptimizer)
        if is_mixed or issubclass(wanted, AveragingOptimizer) or wanted.step is not Optimizer.step:
            raise ValueError(
                f"Hybrid runs only the rule of {wanted.__name__}, which has more to it"
            )
        if known.get(name := wanted.__name__.lower(), wanted) is not wanted:
            raise ValueError(f"two algorithms are called {wanted.__name__}: rename one")
        return name, wanted

    def _usual_arguments(self, algorithm: Any, group: Group | None) -> dict[str, Any]:
        takes = inspect.signature(algorithm).parameters
        required = [key for key in list(takes)[1:] if takes[key].default is takes[key].empty]
        usual = {key: value for key, value in self.shared.items() if key in (*takes, "maximize")}
        usual |= {key: group[key] for key in required if group and key in group}
        for kind, own in _LIKE_ADAMW.items():
            usual |= own if issubclass(algorithm, kind) else {}
        decays = _has_decay(algorithm)
        return usual | {key: True for key in self.masks if decays or key != "cautious_decay"}

    def decays(self, name: str) -> bool:
        return _has_decay(self.classes[name])

    def reads_layers(self, name: str) -> bool:
        return issubclass(self.classes[name], LayerOptimizer)

    def proportions(self, group: Group) -> dict[str, tuple[float, float]]:
        """The rate and decay that the group was given, each with Hybrid's, where the two differ."""
        given = self.settings[name := self._name_in(group)]
        if group.get(RATE_OF) in self.rates:
            given = given | {"lr": self.rates[group[RATE_OF]]}
        keys = ["lr", "weight_decay"] if self.decays(name) else ["lr"]
        pairs = {key: (given[key], self.shared[key]) for key in keys}
        return {
            key: (own, whole)
            for key, (own, whole) in pairs.items()
            if all(isinstance(value, int | float) for value in (own, whole)) and own != whole
        }

    def retire(self, groups: list[Any], indices: list[int]) -> None:
        """Take these out of `groups`. A checkpoint keeps their places, as earlier releases' do."""
        places = {id(group): place for place, group in enumerate(self.saved_groups(groups))}
        for group in [groups.pop(index) for index in sorted(indices, reverse=True)]:
            self.retired[places[id(group)]] = {k: v for k, v in group.items() if k != "initial_lr"}

    def _name_in(self, group: Group) -> str:
        named = group["algorithm"]
        return named if named in self.classes else self._named(named)[0]

    # The protocol

    def algorithm_of(self, group: Group) -> type[Optimizer]:
        return self.classes.get(group["algorithm"]) or self._named(group["algorithm"])[1]

    def settings_of(self, group: Group) -> dict[str, Any]:
        return self.settings[self._name_in(group)]

    def defaults_of(self, group: Group) -> dict[str, Any]:
        return self.settings_of(group) | self.optional.get(self._name_in(group), {})

    def configure(self, group: Any) -> None:
        name = self.enlist(group["algorithm"], {}, group)
        group.proportions, group.ignores_decay = self.proportions(group), not self.decays(name)
        group.has_betas = self.settings[name].keys() & {"betas", "momentum"} == {"betas"}
        if group.has_betas:
            group.pop("momentum", None)

    def declare(self, param: Tensor, group: Group) -> dict[str, State]:
        (algorithm := self.algorithm_of(group))._check_as_role(group)
        return (self.wrapper or algorithm).declare(param, {**group, "algorithm": algorithm})

    def task_for(self, algorithm: type[Algorithm]) -> Task:
        if self.wrapper is None:
            return Task(algorithm.rule)
        return Task(self.wrapper.rule, facts=(("algorithm", algorithm),))

    def check_ready(self) -> None:
        if self.unrouted:
            raise RuntimeError(
                "Hybrid cannot tell embeddings from other matrices without the model: build it "
                'as Hybrid(model), call attach(model) first, or name each group\'s "algorithm"'
            )

    def amend_saved(self, group: Group, settings: dict[str, Any]) -> None:
        if (saved := settings.get("algorithm", group["algorithm"])) != group["algorithm"]:
            raise ValueError(f"it has a group of {saved!r} in place of {group['algorithm']!r}")
        if group.get("stacked") == INTERLEAVED:  # a fact of the model, which older ones have wrong
            settings["stacked"] = INTERLEAVED

    def saved_groups(self, groups: list[ParamGroup]) -> list[ParamGroup]:
        saved = list(groups)
        for place in sorted(self.retired):
            saved.insert(place, ParamGroup(self.retired[place]))
        return saved

    def pickled(self) -> dict[str, Any]:
        return {
            "_shared": self.shared,
            "_masks": self.masks,
            "_rates": self.rates,
            "_retired": self.retired,
            "_classes": self.classes,
            "_settings": self.settings,
            "_optional": self.optional,
            "_unrouted": self.unrouted,
        }

    @classmethod
    def unpickled(cls, state: dict[str, Any]) -> "Algorithms":
        """Takes its keys out of `state`. The first release had only `_settings` and `_unrouted`."""
        mixture = cls(state.pop("_shared", state["defaults"]), state.pop("_masks", []))
        mixture.settings, mixture.unrouted = state.pop("_settings"), state.pop("_unrouted")
        mixture.classes = state.pop("_classes", None) or {n: BY_NAME[n] for n in mixture.settings}
        mixture.optional, mixture.rates = state.pop("_optional", {}), state.pop("_rates", {})
        mixture.retired = state.pop("_retired", {})
        return mixture


def _has_decay(algorithm: type[Algorithm]) -> bool:
    allowed = algorithm.ranges.get("weight_decay")
    return isinstance(allowed, Range) and allowed.low < allowed.high
