"""What an algorithm supplies."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import Tensor

from static_optim.rules.curve import at_start
from static_optim.rules.direction import MASKED, MASKS, Direction, Tensors, Update, masked
from static_optim.rules.ranges import Ranges, check_flag, checked
from static_optim.rules.state import State

Group = Mapping[str, Any]
Hyperparameters = dict[str, Any]
"""What a rule reads: a 0-d tensor for each ranged setting, and the other settings as they are."""
Rule = Callable[[Tensor, Tensor, Tensors, Hyperparameters], Update]
Translator = Callable[[type["Algorithm"], dict[str, Any], list[dict[str, Any]]], None]

translators: dict[type, Translator] = {}
"""For each algorithm, what reads other libraries' checkpoints. `static_optim.interop` fills it."""


class Algorithm:
    """The half of an optimizer that its author writes. Nothing in it belongs to an instance."""

    ranges: ClassVar[Ranges] = {}
    """The settings that may be scheduled, `lr` among them. The rule gets these as tensors."""
    optional: ClassVar[tuple[str, ...]] = ()
    """Flags that a group and `hp` hold only if they are not None. Older checkpoints then load."""

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        """The state of one parameter."""
        return {}

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        """Where to move and how far, as a pure function. Supply either this or `rule`.

        `hp` holds the group's settings. The step count, 1 on the first step, is the integer
        `state["step"]` and the float `hp["t"]`. Branch on shapes and on settings outside
        `ranges`; choose between values with `torch.where`.
        """
        raise NotImplementedError

    @classmethod
    def rule(cls, param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        """The new parameter and the state that changes."""
        direction = cls.direction(param, grad, state, hp)
        return masked(direction, param, grad, hp.get(MASKED, ())).applied_to(param)

    @staticmethod
    def check_group(group: Group) -> None:
        """Raise `ValueError` for settings that `ranges` cannot rule out."""

    @staticmethod
    def check_param(param: Tensor, group: Group) -> None:
        """Raise `ValueError` for a parameter that the rule cannot update."""

    @classmethod
    def adopt(cls, group: dict[str, Any], states: list[dict[str, Any]]) -> None:
        """Rewrite, in place, one group of another library's checkpoint, or raise `ValueError`."""
        if known := [base for base in cls.__mro__ if base in translators]:
            translators[known[0]](cls, group, states)

    @classmethod
    def checkpoint_name(cls) -> str:
        """The name in a checkpoint. A subclass that keeps our arithmetic keeps our name."""
        for base in cls.__mro__:
            ours = base.__module__.startswith("static_optim.algorithms.")
            if ours or not {"rule", "direction"}.isdisjoint(vars(base)):
                break
        return base.__name__

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "direction" in vars(cls) and "rule" not in vars(cls) and not follows_direction(cls):
            raise TypeError(
                f"{cls.__name__}.direction would have no effect, since the rule that it inherits "
                "does not call it. Override rule, or use static_optim.authoring.wrap"
            )


def follows_direction(algorithm: type[Algorithm]) -> bool:
    return getattr(algorithm.rule, "__self__", None) is algorithm  # a static one sees no subclass


def direction_of(
    algorithm: type[Algorithm], param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters
) -> Direction:
    """An algorithm that has only a `rule` gives its whole step, with a rate of 1."""
    if follows_direction(algorithm):
        return algorithm.direction(param, grad, state, hp)
    new, changed = algorithm.rule(param, grad, state, hp)
    return Direction(param - new, 1.0, changed)


def checked_settings(algorithm: type[Algorithm], group: Group, where: str) -> dict[str, Any]:
    """Validate a group, and return its ranged settings as plain floats."""
    try:
        numbers = {
            name: checked(name, group.get(name), allowed)
            for name, allowed in algorithm.ranges.items()
        }
        for name in flags_of(algorithm):  # type: ignore[arg-type]
            check_flag(name, group.get(name))
        algorithm.check_group({**group, **{name: at_start(x) for name, x in numbers.items()}})
    except ValueError as error:
        raise ValueError(f"{algorithm.__name__}, {where}: {error}") from None
    return numbers


@functools.lru_cache(maxsize=256)
def flags_of(algorithm: type[Algorithm]) -> tuple[str, ...]:
    """The settings that are true or false, as the constructors' signatures say."""
    taken: dict[str, inspect.Parameter] = {}
    for base in algorithm.__mro__[: algorithm.__mro__.index(Algorithm)]:
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            taken = dict(inspect.signature(constructor).parameters) | taken
    flags = [
        name
        for name, argument in taken.items()
        if argument.annotation in (bool, bool | None, "bool", "bool | None")
        or (argument.annotation is argument.empty and isinstance(argument.default, bool))
    ]
    masks = MASKS if follows_direction(algorithm) else ()  # a rule may have its own use for them
    return "maximize", *flags, *masks


def arguments(local_names: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's settings, from its `locals()`: all but the parameters and shared options."""
    others = ("self", "__class__", "params", "model", "options")
    return {name: value for name, value in local_names.items() if name not in others}
