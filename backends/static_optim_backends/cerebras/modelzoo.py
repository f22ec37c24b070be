"""The callback that gives an optimizer the model of ModelZoo's Trainer."""

from typing import Any

import torch
from cerebras.modelzoo.trainer.callbacks import Callback

from static_optim import Optimizer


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
        # On a GPU the Trainer uses torch's scaler, which hides its scale from the step.
        scaler = getattr(trainer.precision, "scaler", None)
        if isinstance(scaler, torch.amp.GradScaler) and hasattr(optimizer, "grad_scaler"):
            optimizer.grad_scaler = scaler

    # `autorestart` requires both of these, and there is nothing to save.

    def on_save_trainer_state(self, trainer: Any, state_dict: dict[str, Any]) -> None:
        pass

    def on_load_trainer_state(self, trainer: Any, state_dict: dict[str, Any]) -> None:
        pass
