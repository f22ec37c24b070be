"""What the store asks of those who decide each parameter's algorithm and state."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from static_optim.program.slots import Slot, Task
from static_optim.rules.algorithm import Algorithm, Group
from static_optim.rules.state import State
from static_optim.runtime.store.groups import ParamGroup


class Mixture(Protocol):
    """Says which algorithm serves each group. Hybrid has several, and the others one."""

    def algorithm_of(self, group: Group) -> type[Algorithm]: ...

    def settings_of(self, group: Group) -> dict[str, Any]:
        """The settings that the group's algorithm reads, with the values that it was built with."""

    def defaults_of(self, group: Group) -> dict[str, Any]:
        """What a new group gets wherever it has no value of its own."""

    def configure(self, group: ParamGroup) -> None:
        """Make a group ready to be served, when it joins and after a load."""

    def declare(self, param: Tensor, group: Group) -> dict[str, State]:
        """The state that the parameter's rule keeps."""

    def task_for(self, algorithm: type[Algorithm]) -> Task:
        """The rule that a step applies in that algorithm's groups."""

    def check_ready(self) -> None:
        """Raise `RuntimeError` if a step or a load must wait for something."""

    def amend_saved(self, group: Group, settings: dict[str, Any]) -> None:
        """Correct the settings that a group is about to load, or raise `ValueError`."""

    def saved_groups(self, groups: list[ParamGroup]) -> list[ParamGroup]:
        """The groups that a checkpoint lists, which may include empty ones that have left."""

    def pickled(self) -> dict[str, Any]:
        """What a copy of the optimizer needs to build the mixture again."""


class StateExtension:
    """Adds to groups, state and slots. Every method has a default that adds nothing."""

    def group_defaults(self) -> dict[str, Any]:
        """Keys that each new group gets."""
        return {}

    def before_survey(self) -> None:
        """Catch up with a model whose parameters may have been replaced."""

    def replaced(self, old: Tensor, new: Tensor) -> None:
        """Called when a parameter that the model has replaced has been followed."""

    def declare(self, param: Tensor, group: Group, algorithm: type[Algorithm]) -> dict[str, State]:
        """State beyond the rule's own."""
        return {}

    def describe(self, slot: Slot, state: Mapping[Any, Any]) -> None:
        """Add to a new slot's task. It may be only a trial, so change nothing else."""
