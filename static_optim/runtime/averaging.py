"""The base of the algorithms that train one set of weights, and are evaluated with another."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from static_optim.backends.plain import part_of
from static_optim.program.slots import Gradients, Slot
from static_optim.program.update import narrow, widen
from static_optim.rules.algorithm import Hyperparameters, Tensors
from static_optim.rules.state import PARAM, RESIDUALS, STEP
from static_optim.runtime.members import hidden_sharder
from static_optim.runtime.optimizer import Optimizer
from static_optim.runtime.plan import RULE, Plan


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
            for slot in self._switch(False):
                live = _weight(slot)
                self._trained[slot.param] = {name: part.clone() for name, part in live.items()}
                for name, value in self._moved(slot, live, back=False).items():
                    live[name].copy_(value)

    def train(self) -> None:
        """Undo `eval()`. That is exact, but for weights that have been loaded or changed since."""
        with torch.no_grad():
            for slot in self._switch(True):
                live, held = _weight(slot), self._trained.pop(slot.param, {})
                values = self._moved(slot, live, back=True)
                if _outline(held) == _outline(live):
                    untouched = self._moved(slot, held, back=False)[PARAM] == live[PARAM]
                    values = {
                        name: torch.where(untouched, held[name], values[name]) for name in live
                    }
                for name, value in values.items():
                    live[name].copy_(value)

    def _switch(self, mode: bool) -> list[Slot]:
        """Set the groups' mode, and return the slots for which that is a change."""
        groups = [group for group in self.param_groups if group.get("train_mode", True) != mode]
        if not groups:  # a trainer calls train() before every step
            return []
        params = {param for group in groups for param in group["params"]}
        slots = [slot for slot in self._gather()[0].slots if slot.param in params]
        for param in (key for key in self._state if isinstance(key, Tensor)):
            if param.device.type == "lazy" or hidden_sharder(self, param) == "DeepSpeed":
                raise RuntimeError(
                    "Cerebras and DeepSpeed's ZeRO keep the model's weights out of the optimizer's "
                    "reach. Load a checkpoint of both into a plain model, and call eval() there."
                )
        for group in groups:
            group["train_mode"] = mode
        return slots

    def _moved(self, slot: Slot, stored: Tensors, back: bool) -> Tensors:
        state = {name: part_of(slot, name) for name in slot.state}
        hp = slot.settings.read(self.global_step.to(slot.param.device).reshape(()))
        target, share = self.average(state, hp)
        step, weight = state[STEP].reshape(()), widen(stored, ())[PARAM]
        share = torch.where(step > 0, share / (share - 1) if back else share, 0.0)
        moved = weight + share.to(weight.dtype) * (target - weight)
        return narrow({PARAM: moved}, stored, step, ())

    def _start(self) -> None:
        super()._start()
        self._trained: dict[Tensor, Tensors] = {}

    def _defaults_of(self, group: Any) -> dict[str, Any]:
        return super()._defaults_of(group) | {"train_mode": True}

    def _begin(self, job: str = RULE) -> tuple[Plan, Gradients]:
        # Compiled code comes here too, before each run.
        if not is_dynamo_compiling() and not all(g.get("train_mode", True) for g in self._groups):
            raise RuntimeError(f"{type(self).__name__} is in eval mode: call its train() first")
        return super()._begin(job)


def _weight(slot: Slot) -> Tensors:
    return {name: part_of(slot, name) for name in (PARAM, *(RESIDUALS & slot.state.keys()))}


def _outline(tensors: Tensors) -> dict[str, Any]:
    return {name: (each.shape, each.dtype, each.device) for name, each in tensors.items()}
