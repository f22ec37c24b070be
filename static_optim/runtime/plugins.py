"""What an optimizer class hands to its engine: a mixture, extensions and a platform."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from static_optim.options import Configuration, Options
from static_optim.program.clock import Clock
from static_optim.program.slots import Control, Gradients, Slot, Task
from static_optim.rules.algorithm import Algorithm, Group
from static_optim.rules.direction import MASKS
from static_optim.rules.state import State
from static_optim.runtime import platforms
from static_optim.runtime.planning.jobs import Job
from static_optim.runtime.planning.plan import Plan
from static_optim.runtime.store.groups import ParamGroup
from static_optim.runtime.store.protocols import Mixture, StateExtension

# Options whose names a subclass from before their time may have for settings of its own
_MAY_BE_ITS_OWN = (*MASKS, "ema", "statistics", "skip_spikes")


class Extension(StateExtension):
    """Work that an algorithm needs beside its rule. Every method has a default that does nothing.

    Compiled code traces `update` and `zero_grad`. All the others run on the host.
    """

    jobs: tuple[Job, ...] = ()  # the rules that it has plans run

    def admitted(self) -> None:
        """Called when groups have been added or loaded."""

    def planning(self, slots: list[Slot], clock: Clock) -> bool:
        """Complete a new plan's slots. Returns whether earlier plans can no longer be used."""
        return False

    def prepared(self) -> None:
        """Called whenever a plan has been found to hold."""

    def check_step(self, groups: list[ParamGroup]) -> None:
        """Raise `RuntimeError` if no rule may run now."""

    def update(
        self, proceed: Callable[[], None], plan: Plan, gradients: Gradients, control: Control
    ) -> None:
        """Do its own part of a step, around `proceed`, which applies the rule."""
        proceed()

    def zero_grad(self) -> None:
        """Drop what it has gathered beside the gradients."""

    def meet_scaler(self, scaler: "torch.amp.GradScaler") -> None:
        """Called when a scaler is about to step the optimizer."""

    def loaded(self) -> None:
        """Called after a checkpoint has been loaded."""


@dataclass
class Plugins:
    """Each class of an optimizer fills in its part of this, in `_plug_in`."""

    mixture: Mixture
    extensions: list[Extension] = field(default_factory=list)
    platform_of: platforms.PlatformOf = platforms.platform_of
    group_bases: tuple[type[ParamGroup], ...] = ()

    @property
    def group_type(self) -> type[ParamGroup]:
        return _combined(self.group_bases)


@functools.cache
def _combined(bases: tuple[type[ParamGroup], ...]) -> type[ParamGroup]:
    if len(bases) > 1:
        return type("ParamGroup", bases, {})
    return bases[0] if bases else ParamGroup


class OneAlgorithm(Mixture):
    """The mixture of an optimizer whose class is the algorithm of all its groups."""

    def __init__(
        self,
        algorithm: Any,
        settings: dict[str, Any],
        options: Configuration,
        defaults: Callable[[], dict[str, Any]],
    ) -> None:
        self._algorithm, self._defaults = algorithm, defaults
        self._settings = settings  # `defaults` also has options, and the keys of wrappers
        # A subclass may add a setting of its own to `defaults` after our constructor.
        taken = {*Options.__annotations__, *algorithm.optional}
        taken -= {key for key in _MAY_BE_ITS_OWN if not getattr(options, key)}
        self._later = sorted(_arguments_of(algorithm.__init__) - taken - settings.keys())

    def algorithm_of(self, group: Group) -> type[Algorithm]:
        return self._algorithm

    def settings_of(self, group: Group) -> dict[str, Any]:
        defaults = self.defaults_of(group)
        return self._settings | {key: defaults[key] for key in self._later if key in defaults}

    def defaults_of(self, group: Group) -> dict[str, Any]:
        return self._defaults()

    def configure(self, group: ParamGroup) -> None:
        pass

    def declare(self, param: Tensor, group: Group) -> dict[str, State]:
        return self.algorithm_of(group).declare(param, group)

    def task_for(self, algorithm: type[Algorithm]) -> Task:
        return Task(algorithm.rule)

    def check_ready(self) -> None:
        pass

    def amend_saved(self, group: Group, settings: dict[str, Any]) -> None:
        pass

    def saved_groups(self, groups: list[ParamGroup]) -> list[ParamGroup]:
        return groups

    def pickled(self) -> dict[str, Any]:
        return {"_own_defaults": self._settings}


@functools.lru_cache(maxsize=256)
def _arguments_of(constructor: Callable[..., None]) -> set[str]:
    return set(inspect.signature(constructor).parameters)
