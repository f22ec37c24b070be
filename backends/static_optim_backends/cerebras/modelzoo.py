"""What ModelZoo's Trainer needs: a callback that gives an optimizer the model, and strict YAML."""

import re
from typing import Any

from cerebras.modelzoo.trainer import validate
from cerebras.modelzoo.trainer.callbacks import Callback

from static_optim import Optimizer

_warn = validate.warn


def _refuse_unknown_arguments(message: Any, *args: Any, **kwargs: Any) -> None:
    """ModelZoo only warns of an unknown key, and drops it before the class can object."""
    if found := re.match(r"(Static\w+) got \d+ unexpected[^[]*(\[.*\])", str(message)):
        raise ValueError(f"{found[1]} has no arguments {found[2]}")
    _warn(message, *args, **kwargs)


validate.warn = _refuse_unknown_arguments


class AttachModel(Callback):
    """Calls `optimizer.attach(model)`, which K-FAC, Hadron and Hybrid need.

    It does so before a checkpoint is loaded, and leaves every other optimizer alone.
    """

    def setup(self, trainer: Any) -> None:
        optimizer = trainer.optimizer
        if not isinstance(optimizer, Optimizer):
            return
        if hasattr(optimizer, "attach"):
            optimizer.attach(trainer.model)

    # `autorestart` requires both of these, and there is nothing to save.

    def on_save_trainer_state(self, trainer: Any, state_dict: dict[str, Any]) -> None:
        pass

    def on_load_trainer_state(self, trainer: Any, state_dict: dict[str, Any]) -> None:
        pass
