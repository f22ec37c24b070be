"""`functional`, and the object that it gives."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from static_optim.options import CLIP, checked_clip
from static_optim.pure import converting, stepping
from static_optim.pure.building import Recipe
from static_optim.pure.layout import Layout, Tree, cells_of, form_of
from static_optim.rules.algorithm import Tensors
from static_optim.rules.keyword_parts import NORMS
from static_optim.rules.ranges import checked
from static_optim.runtime import averaging, swapping
from static_optim.runtime.optimizer import Optimizer
from static_optim.runtime.statistics import Statistics


def functional(
    algorithm: type[Optimizer],
    *,
    groups: Sequence[Mapping[str, Any]] = (),
    model: nn.Module | None = None,
    **arguments: Any,
) -> "Functional":
    """The step of an optimizer's class as a pure function of dicts from names to tensors.

    Args:
        groups: As for the class, but with a glob of names, or a list of them, as each one's
            `"params"`. The first match wins, and what none matches is in a last group.
        model: Hybrid routes by it. It also gives any class's groups the order of its parameters,
            which is otherwise that of the dict. Its weights are not read.
        arguments: The class's own.
    """
    return Functional(Recipe(algorithm, arguments, groups, model))


class Functional:
    """What `functional` returns. No method changes its arguments.

    >>> import torch, static_optim
    >>> sgd, params = static_optim.functional(static_optim.SGD, lr=0.25), {"w": torch.ones(1)}
    >>> params, state = sgd.update({"w": torch.ones(1)}, sgd.init(params), params)
    >>> params
    {'w': tensor([0.7500])}
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._layouts: list[Layout] = []

    def init(self, params: Tensors) -> Tree:
        """The state before the first step: dicts, lists and tuples of tensors.

        Call it outside a compiler, since it also traces the rule.
        """
        return self._layout_for(params).initial(params)

    def update(
        self, grads: Mapping[str, Any], state: Tree, params: Tensors
    ) -> tuple[Tensors, Tree]:
        """The parameters and the state after a step. One that has no gradient sits it out."""
        return stepping.step(self._layout_for(params), grads, state, params)

    def with_settings(self, state: Tree, group: int | None = None, **settings: Any) -> Tree:
        """The state with these numbers, such as `lr`, in one group or in all that have them.

        A rate that Hybrid was given for one role keeps its ratio to Hybrid's own.
        """
        layout, groups = self._layout_of(state), list(state["groups"])
        new = {**state, "groups": groups}
        chosen = range(len(groups)) if group is None else [range(len(groups))[group]]
        for name, value in settings.items():
            if name == CLIP and CLIP in state and layout.clip is not None:
                new |= cells_of(layout.clip, {CLIP: checked_clip(value)}, layout.device)
                continue
            if not (indices := [i for i in chosen if name in groups[i] and layout.varies(i, name)]):
                raise ValueError(f"the state has no number {name!r}: it is a flag, a curve or None")
            for index in indices:
                own, live = layout.settings[index], layout.optimizer.param_groups[index]
                number = checked(name, value, own.ranges[name])
                number = live.share_of(name, number) if group is None else number
                groups[index] = groups[index] | cells_of(own, {name: number}, layout.device)
        return new

    def averaged(self, state: Tree, params: Tensors) -> Tensors:
        """The parameters that the class's `averaged()` would put in the model."""
        layout = self._layout_for(params)
        kept, optimizer = swapping.averages_in(layout.optimizer._engine), layout.optimizer
        if not (kept or isinstance(optimizer, averaging.AveragingOptimizer)):
            raise RuntimeError(f"{type(optimizer).__name__} keeps no average: give it ema=0.999")
        averages = {}
        for index, held in enumerate(stepping.held_in(layout, state, params)):
            hp = held.settings.read(state["global_step"].reshape(()))
            place = kept.get(layout.params[index])
            average = averaging.average_of(type(optimizer), held.param, held.state, hp, place)
            averages[layout.names[index]] = average
        return {name: averages[name] for name in params}

    def statistics(self, state: Tree) -> Statistics:
        """The norms of the last step, as the class's `statistics()` gives them."""
        if not (layout := self._layout_of(state)).has_statistics:
            raise RuntimeError("statistics() needs the argument statistics=True")
        own = [state["params"][name] for name in layout.names]
        return Statistics({key: torch.cat([x[key] for x in own]) for key in NORMS}, layout.names)

    def to_state_dict(self, state: Tree) -> dict[str, Any]:
        """The `state_dict()` of the class with the same groups. It shares the state's memory."""
        return converting.to_state_dict(self._layout_of(state), state)

    def from_state_dict(self, state_dict: Mapping[str, Any], params: Tensors) -> Tree:
        """The state in anything that the class with the same groups could load."""
        layout = self._layout_for(params)
        return converting.from_state_dict(self._recipe, layout, state_dict, params)

    def _layout_for(self, params: Tensors) -> Layout:
        for layout in self._layouts:
            if layout.form == form_of(params):
                return layout
        if is_dynamo_compiling():
            raise RuntimeError("call init() on parameters like these before compiling update()")
        self._layouts.append(Layout(self._recipe, params))
        return self._layouts[-1]

    def _layout_of(self, state: Tree) -> Layout:
        device = state["global_step"].device
        for layout in self._layouts:
            if layout.device == device and layout.describes(state):
                return layout
        raise ValueError("this state is not of parameters that init() or update() has seen")
