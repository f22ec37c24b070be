"""The base of the algorithms that train one set of weights, and are evaluated with another."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from static_optim.backends.plain import part_of
from static_optim.program.slots import Slot
from static_optim.program.update import narrow, widen
from static_optim.rules.algorithm import Hyperparameters, Tensors
from static_optim.rules.state import PARAM, RESIDUALS, STEP
from static_optim.runtime import swapping
from static_optim.runtime.engine import Engine
from static_optim.runtime.optimizer import Optimizer
from static_optim.runtime.plugins import Extension, Plugins
from static_optim.runtime.store.groups import ParamGroup


class AveragingOptimizer(Optimizer):
    """Adds `eval()` and `train()`. It starts in training mode, and a checkpoint keeps the mode.

    >>> import torch, static_optim
    >>> optimizer = static_optim.ScheduleFreeAdamW(torch.nn.Linear(4, 2).parameters())
    >>> optimizer.eval()
    >>> optimizer.state_dict()["param_groups"][0]["train_mode"]
    False
    """

    @staticmethod
    def average(state: Tensors, hp: Hyperparameters) -> tuple[Tensor, Tensor]:
        """A tensor `z` and a number `w` other than 1, such that the average is `p + w (z - p)`."""
        raise NotImplementedError

    def eval(self) -> None:
        """Put the averages in place of the weights. A copy of those is held until `train()`."""
        with torch.no_grad():
            for slot in self._modes.switch(self._engine, training=False):
                live = _weight(slot)
                self._modes.trained[slot.param] = {name: x.clone() for name, x in live.items()}
                for name, value in _moved(self, slot, live, back=False).items():
                    live[name].copy_(value)
                swapping.renew_gathered_copies(self._engine, [slot.param])

    def train(self) -> None:
        """Undo `eval()`. That is exact, but for weights that have been loaded or changed since."""
        with torch.no_grad():
            for slot in self._modes.switch(self._engine, training=True):
                live, held = _weight(slot), self._modes.trained.pop(slot.param, {})
                values = _moved(self, slot, live, back=True)
                if _outline(held) == _outline(live):
                    untouched = _moved(self, slot, held, back=False)[PARAM] == live[PARAM]
                    values = {
                        name: torch.where(untouched, held[name], values[name]) for name in live
                    }
                for name, value in values.items():
                    live[name].copy_(value)
                swapping.renew_gathered_copies(self._engine, [slot.param])

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """`eval()` for the length of a `with` block. Under `ema`, that average is used instead."""
        was_training = all(group.get("train_mode", True) for group in self.param_groups)
        self.eval()
        try:
            with swapping.swapped_in(self._engine, swapping.averages_in(self._engine)):
                yield
        finally:
            if was_training:
                self.train()

    def _plug_in(self, plugins: Plugins) -> None:
        super()._plug_in(plugins)
        self._modes = Modes(type(self).__name__)
        plugins.extensions.append(self._modes)


class Modes(Extension):
    """Keeps each group's mode, and refuses a step while the averages stand in for the weights.

    Attributes:
        trained: The weights that `eval()` has taken out, by their parameters.
    """

    def __init__(self, optimizer_name: str) -> None:
        self._name = optimizer_name
        self.trained: dict[Tensor, Tensors] = {}

    def group_defaults(self) -> dict[str, Any]:
        return {"train_mode": True}

    def check_step(self, groups: list[ParamGroup]) -> None:
        if not all(group.get("train_mode", True) for group in groups):
            raise RuntimeError(f"{self._name} is in eval mode: call its train() first")

    def switch(self, engine: Engine, training: bool) -> list[Slot]:
        """Set the groups' mode, and return the slots for which that is a change."""
        if training and engine.swaps:
            raise RuntimeError("the weights are averages until `with averaged():` ends")
        if all(group.get("train_mode", True) == training for group in engine.store.groups):
            return []  # a trainer calls train() before every step
        plan = engine.prepare()[0]
        swapping.require_reachable_weights(engine)
        groups = [group for group in plan.groups if group.get("train_mode", True) != training]
        for group in groups:
            group["train_mode"] = training
        params = {param for group in groups for param in group.params}
        return [slot for slot in plan.slots if slot.param in params]


def average_of(
    algorithm: Any, weight: Tensor, state: Tensors, hp: Any, kept: tuple[str, str] | None
) -> Tensor:
    """What `averaged()` puts in a weight's place. `kept` names an average and its count, if any."""
    if issubclass(algorithm, AveragingOptimizer):
        stored = {PARAM: weight, **{name: state[name] for name in RESIDUALS & state.keys()}}
        weight = _moved_by(algorithm, stored, state, hp, back=False)[PARAM]
    return weight if kept is None else swapping.kept_average(weight, state, kept)


def _moved(optimizer: AveragingOptimizer, slot: Slot, stored: Tensors, back: bool) -> Tensors:
    state = {name: part_of(slot, name) for name in slot.state}
    hp = slot.settings.read(optimizer.global_step.to(slot.param.device).reshape(()))
    return _moved_by(optimizer, stored, state, hp, back)


def _moved_by(algorithm: Any, stored: Tensors, state: Tensors, hp: Any, back: bool) -> Tensors:
    """The stored weight, moved to the average or `back` from it."""
    target, share = algorithm.average(state, hp)
    step, weight = state[STEP].reshape(()), widen(stored, ())[PARAM]
    share = torch.where(step > 0, share / (share - 1) if back else share, 0.0)
    moved = weight + share.to(weight.dtype) * (target - weight)
    return narrow({PARAM: moved}, stored, step, ())


def _weight(slot: Slot) -> Tensors:
    return {name: part_of(slot, name) for name in (PARAM, *(RESIDUALS & slot.state.keys()))}


def _outline(tensors: Tensors) -> dict[str, Any]:
    return {name: (each.shape, each.dtype, each.device) for name, each in tensors.items()}
