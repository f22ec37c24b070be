"""What ModelZoo's Trainer needs: callbacks, and strict YAML."""

import re
from typing import Any

import cerebras.pytorch as cstorch
from cerebras.modelzoo.trainer import validate
from cerebras.modelzoo.trainer.callbacks import Callback
from cerebras.pytorch.optim.scheduler import ScalePerParamScheduler, Scheduler

from static_optim import Optimizer, Statistics
from static_optim.algorithms.mup import convert_adams_scales
from static_optim.callbacks import watching
from static_optim.rules.widths import ADAMS_SCALE
from static_optim_backends.cerebras import averages

_warn = validate.warn


def _refuse_unknown_arguments(message: Any, *args: Any, **kwargs: Any) -> None:
    """ModelZoo only warns of an unknown key, and drops it before the class can object."""
    if found := re.match(r"(Static\w+) got \d+ unexpected[^[]*(\[.*\])", str(message)):
        raise ValueError(f"{found[1]} has no arguments {found[2]}")
    _warn(message, *args, **kwargs)


validate.warn = _refuse_unknown_arguments


class _Stateless:
    """`autorestart` requires both of these of a callback, and ours have nothing to save."""

    def on_save_trainer_state(self, trainer: Any, state_dict: dict[str, Any]) -> None:
        pass

    def on_load_trainer_state(self, trainer: Any, state_dict: dict[str, Any]) -> None:
        pass


class AttachModel(_Stateless, Callback):
    """Does for our optimizers all that takes the model, before a checkpoint is loaded.

    It calls `attach(model)`, gives each algorithm its own muP scale, and notes in checkpoints
    which weight each average belongs to.
    """

    def setup(self, trainer: Any) -> None:
        optimizer = trainer.optimizer
        if not isinstance(optimizer, Optimizer):
            return
        if hasattr(optimizer, "attach"):
            optimizer.attach(trainer.model)
        if convert_adams_scales(optimizer, trainer.model):
            for scheduler in trainer.schedulers:
                _rescale(
                    scheduler, [group.get(ADAMS_SCALE, 1.0) for group in optimizer.param_groups]
                )
                if not cstorch.use_cs():  # a wafer works its rates out in the graph
                    scheduler.update_last_value()

    def on_save_checkpoint(self, trainer: Any, state_dict: dict[str, Any]) -> None:
        optimizer = trainer.optimizer
        if isinstance(optimizer, Optimizer) and (
            found := averages.places(optimizer, trainer.model)
        ):
            state_dict[averages.PLACES] = found


def _rescale(held: Any, scales: list[float]) -> None:
    """Replace the copies of the scales that these schedulers took when they were built."""
    if isinstance(held, ScalePerParamScheduler) and held.param_group_key == "lr":
        held.adjustment_scalars = scales
    inner = list(vars(held).values()) if isinstance(held, Scheduler) else held
    for each in inner if isinstance(inner, list | tuple) else ():
        _rescale(each, scales)


class LogStatistics(_Stateless, Callback):
    """Logs `statistics()` at the Trainer's logging steps, and warns of a run of skipped steps.

    It does nothing unless the optimizer has `statistics`, `skip_spikes` or `skip_nonfinite`.

    Args:
        patience: How many skipped steps in a row make a warning.
    """

    def __init__(self, patience: int = watching.PATIENCE) -> None:
        self._stalls = watching.Stalls(patience)

    def on_after_optimizer_step(self, trainer: Any, model: Any, optimizer: Any) -> None:
        if not isinstance(optimizer, Optimizer):
            return
        if not (optimizer.options.statistics or optimizer.options.skips_nonfinite):
            return
        found = watching.statistics_of(optimizer, model)

        @cstorch.step_closure
        def report(taken: Any, skipped: Any, vectors: dict[str, Any]) -> None:
            statistics = None if found is None else Statistics(vectors, found.names)
            if self._stalls.is_due(trainer.global_step):
                self._stalls.note(trainer.global_step, taken, statistics)
            if trainer.is_log_step:
                trainer.log_metrics_dict(watching.scalars(skipped, statistics))

        report(optimizer.global_step, optimizer.skipped_steps, dict(found or {}))


class LoadAverage(_Stateless, Callback):
    """Has validation load the average of the weights from a checkpoint, in place of the weights."""

    def on_enter_fit(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        raise ValueError("LoadAverage is for validation: training must go on from its own weights")

    def on_before_load_checkpoint(self, trainer: Any, ckpt_path: str | None) -> None:
        if ckpt_path is None:
            raise ValueError("LoadAverage needs a checkpoint to take the average from")

    def preprocess_checkpoint(self, trainer: Any, state_dict: dict[str, Any]) -> None:
        state_dict["model"] = averages.averaged_weights(state_dict)
