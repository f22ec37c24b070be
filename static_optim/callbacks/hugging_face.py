"""The callback for Hugging Face's Trainer."""

from typing import Any

from transformers import Trainer, TrainerCallback

from static_optim.callbacks import watching


class LogStatistics(TrainerCallback):
    """Logs `statistics()` at the Trainer's logging steps, and warns of a run of skipped steps.

    Add it with `trainer.add_callback(LogStatistics(trainer))`.

    Args:
        trainer: A callback has no other way to reach its loggers.
        patience: How many skipped steps in a row make a warning.
    """

    def __init__(self, trainer: Trainer, patience: int = watching.PATIENCE) -> None:
        self._trainer, self._stalls = trainer, watching.Stalls(patience)

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        optimizer, step = watching.ours(self._trainer.optimizer), state.global_step
        if not (control.should_log or self._stalls.is_due(step)):
            return
        statistics = watching.statistics_of(optimizer, others["model"])
        if self._stalls.is_due(step):
            self._stalls.note(step, optimizer.global_step, statistics)
        if control.should_log:
            self._trainer.log(watching.scalars(optimizer.skipped_steps, statistics))
            control.should_log = True  # the Trainer has yet to log its loss
