"""Saving, loading and copying an optimizer."""

from typing import Any

import torch
from torch.nn.parameter import is_lazy

from static_optim.runtime import checkpoint, members, reading
from static_optim.runtime.keeper import Keeper


class Saving(Keeper):
    """The part of `Optimizer` that checkpoints and pickles call."""

    def state_dict(self) -> dict[str, Any]:
        before_hooks, after_hooks = self._save_hooks()
        for hook in before_hooks:
            hook(self)
        # Settings go unchecked: a bad one must not stand in the way of saving.
        groups = self.param_groups
        stateful = {member.param for member in members.survey(self, enumerate(groups))[0]}
        deferred = self._owes_state and not self._state and self._may_defer(list(stateful))
        saved = {
            "state": self._loans.promise(self._saved_state) if deferred else self._saved_state(),
            "param_groups": checkpoint.saved_groups(
                self, groups, stateful, self._counters(), self._loans
            ),
        }
        for hook in after_hooks:
            saved = hook(self, saved) or saved
        return saved

    def _saved_state(self) -> dict[Any, Any]:
        self._state.pull()
        self._follow_parameters(moves=False)
        return checkpoint.saved_state(self._state, self._groups, self._loans)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our checkpoint, or torch's of the same algorithm. A refusal changes nothing."""
        before_hooks, after_hooks = self._load_hooks()
        for hook in before_hooks:
            state_dict = dict(state_dict)
            state_dict = hook(self, state_dict) or state_dict
        self._side_stream.join()
        self._state.pull()
        groups = self.param_groups
        try:
            loaded = reading.read(self, groups, state_dict)
        except ValueError as error:
            raise ValueError(self._refusal(error)) from None
        self._plans.clear()
        self._copy(loaded, groups)
        self._admit(enumerate(groups))
        for hook in after_hooks:
            hook(self)

    def _refusal(self, error: ValueError) -> str:
        return f"{type(self).__name__} cannot load this checkpoint: {error}"

    def _copy(self, loaded: checkpoint.Checkpoint, groups: list[Any]) -> None:
        with torch.inference_mode(False):
            self._place_counters()
            loaded.copy_into(groups, self._state, self._counters(), self._loans)
        self._restart_clock(loaded.counters)

    def _restart_clock(self, counters: dict[str, Any]) -> None:
        if self.options.specialize and "global_step" in counters:
            counts = [torch.as_tensor(counters[name]) for name in checkpoint.COUNTERS]
            self._clock.restart(sum(int(count) for count in counts if not count.is_meta))

    def __getstate__(self) -> dict[str, Any]:
        names = ("options", "_own_defaults", *checkpoint.COUNTERS)
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        watched = {name: state.pop(name) for name in ("param_groups", "state") if name in state}
        if "_token" not in vars(self):
            state.setdefault("_own_defaults", dict(state["defaults"]))
            self.options = state["options"]
            self._start()
        vars(self).update(state)
        self._restart_clock(state)
        for name, value in watched.items():
            setattr(self, name, value)
        defaults = dict(self.defaults)
        super().__setstate__({})
        if "differentiable" not in defaults:
            del self.defaults["differentiable"]  # torch has just added it; it is an option here
        self._constructing = False
        groups = self.param_groups
        self._given_shapes.update(p.shape for g in groups for p in g["params"] if not is_lazy(p))
        self._admit(enumerate(groups))
