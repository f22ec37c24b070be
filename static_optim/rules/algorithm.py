"""What an algorithm supplies."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import Tensor

from static_optim.rules.ranges import Ranges, checked
from static_optim.rules.state import State

Group = Mapping[str, Any]
Hyperparameters = dict[str, Any]
"""What a rule reads: a 0-d tensor for each ranged setting, and the other settings as they are."""
Tensors = dict[str, Tensor]
Update = tuple[Tensor, Tensors]  # the new parameter, and the state that changes
Rule = Callable[[Tensor, Tensor, Tensors, Hyperparameters], Update]


class Algorithm:
    """The half of an optimizer that its author writes. Nothing in it belongs to an instance."""

    ranges: ClassVar[Ranges] = {}
    """The settings that may be scheduled, `lr` among them. The rule gets these as tensors."""

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        """The state of one parameter."""
        return {}

    @staticmethod
    def rule(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        """The new parameter and the state that changes, as a pure function.

        `hp` holds the group's settings. The step count, 1 on the first step, is the integer
        `state["step"]` and the float `hp["t"]`. Branch on shapes and on settings outside
        `ranges`; choose between values with `torch.where`.
        """
        raise NotImplementedError

    @staticmethod
    def check_group(group: Group) -> None:
        """Raise `ValueError` for settings that `ranges` cannot rule out."""

    @staticmethod
    def check_param(param: Tensor, group: Group) -> None:
        """Raise `ValueError` for a parameter that the rule cannot update."""

    @classmethod
    def adopt(cls, group: dict[str, Any], states: list[dict[str, Any]]) -> None:
        """Rewrite, in place, one group of another library's checkpoint, or raise `ValueError`."""

    @classmethod
    def checkpoint_name(cls) -> str:
        """The name in a checkpoint. A subclass that keeps our rule keeps our name."""
        for base in cls.__mro__:
            if "rule" in vars(base) or base.__module__.startswith("static_optim.algorithms."):
                break
        return base.__name__


def checked_settings(algorithm: type[Algorithm], group: Group, where: str) -> dict[str, Any]:
    """Validate a group, and return its ranged settings as plain floats."""
    try:
        numbers = {
            name: checked(name, group.get(name), allowed)
            for name, allowed in algorithm.ranges.items()
        }
        algorithm.check_group({**group, **numbers})
    except ValueError as error:
        raise ValueError(f"{algorithm.__name__}, {where}: {error}") from None
    return numbers
