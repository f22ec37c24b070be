"""What an algorithm supplies."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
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
    width_exponent: ClassVar[Any] = None
    """For muP: a hidden matrix that is `w` times as wide needs the rate over `w` to this power.

    It may be a static method of the group. None says that no rule is known, and so does a class
    that overrides `rule` or `direction` without stating it again.
    """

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
        update = masked(direction, param, grad, hp.get(MASKED, ())).applied_to(param)
        return finished(finishers_of(cls), update, param, grad, state, hp)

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


class Part:
    """A change to any algorithm, with state and settings of its own. `wrap` puts it around one.

    >>> import torch, static_optim, static_optim.authoring as authoring
    >>> class Box(authoring.Part):
    ...     ranges, defaults = {"limit": authoring.POSITIVE}, {"limit": 1.0}
    ...     @staticmethod
    ...     def finish(new, param, grad, state, hp): return new.clamp(-hp["limit"], hp["limit"]), {}
    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.sum().backward(); authoring.wrap(static_optim.SGD, Box)([weight], limit=0.5).step()
    >>> weight.data
    tensor([0.5000])
    """

    defaults: ClassVar[dict[str, Any]] = {}
    """Its settings. Each becomes a keyword of the constructor, and a key of every group."""
    ranges: ClassVar[Ranges] = {}
    """Those of its settings that may be scheduled. It gets these as tensors."""

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        """Its state for one parameter."""
        return {}

    @staticmethod
    def direction(
        direction: Direction, param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters
    ) -> Direction:
        """The algorithm's direction, changed. Its `state` need hold only what this part changes."""
        return direction

    @staticmethod
    def finish(
        new: Tensor, param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters
    ) -> Update:
        """The `new` parameter, changed, and the state that changes. `state` is up to date."""
        return new, {}


def parts_of(algorithm: type[Algorithm]) -> list[type[Part]]:
    """The parts that have been put around it, the innermost first."""
    wrapped = [vars(base)["_wrapped"][1] for base in algorithm.__mro__ if "_wrapped" in vars(base)]
    return [part for part in reversed(wrapped) if isinstance(part, type)]


def finishers_of(algorithm: Any) -> list[type[Part]]:
    """The parts that come after its direction. Any others are inside a rule that it has wrapped."""
    if not (follows_direction(algorithm) and hasattr(algorithm, "_wrapped")):
        return []
    inner, part = algorithm._wrapped
    return [*finishers_of(inner), part] if isinstance(part, type) else finishers_of(inner)


def finished(
    parts: Sequence[type[Part]],
    update: Update,
    param: Tensor,
    grad: Tensor,
    state: Tensors,
    hp: Hyperparameters,
) -> Update:
    """The update of `param`, after each part's `finish`."""
    new, changed = update
    for part in parts:
        new, own = part.finish(new, param, grad, {**state, **changed}, hp)
        changed = {**changed, **own}
    return new, changed


def declared_with(
    part: type[Part], declared: dict[str, State], param: Tensor, group: Group
) -> dict[str, State]:
    """The declarations with the part's added."""
    own = part.declare(param, group)
    for name in own.keys() & declared.keys():
        raise ValueError(f"the part {part.__name__} needs the name {name!r}: rename that state")
    return declared | own


def width_exponent_of(algorithm: type[Algorithm], group: Group) -> float | None:
    """What was said of one rule does not hold for another."""
    for base in algorithm.__mro__:
        if "width_exponent" in vars(base):
            exponent = algorithm.width_exponent
            return exponent(group) if callable(exponent) else exponent
        if not {"rule", "direction"}.isdisjoint(vars(base)):
            break
    return None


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
        if "lr" not in algorithm.ranges:
            raise ValueError('the class must give "lr" a range in its `ranges`')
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
    flags += [k for p in parts_of(algorithm) for k, x in p.defaults.items() if isinstance(x, bool)]
    masks = MASKS if follows_direction(algorithm) else ()  # a rule may have its own use for them
    return "maximize", *flags, *masks


def arguments(local_names: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's settings, from its `locals()`: all but the parameters and shared options."""
    others = ("self", "__class__", "params", "model", "options")
    return {name: value for name, value in local_names.items() if name not in others}
