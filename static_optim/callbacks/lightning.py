"""The callback for Lightning."""

from collections import defaultdict
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from static_optim import Optimizer
from static_optim.callbacks import watching
from static_optim.rules.ranges import check_count


class LogStatistics(Callback):
    """Logs `statistics()` every `log_every_n_steps`, and warns of a run of skipped steps.

    Args:
        patience: How many skipped steps in a row make a warning.
    """

    def __init__(self, patience: int = watching.PATIENCE) -> None:
        check_count("patience", patience)
        self._stalls: dict[int, watching.Stalls] = defaultdict(partial(watching.Stalls, patience))
        self._calls: dict[int, int] = defaultdict(int)  # Lightning counts all optimizers together
        self._stepped: set[int] = set()

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not any(isinstance(optimizer, Optimizer) for optimizer in trainer.optimizers):
            raise TypeError("LogStatistics needs an optimizer of static_optim")

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Any) -> None:
        if isinstance(optimizer, Optimizer):
            self._stepped.add(index := trainer.optimizers.index(optimizer))
            self._calls[index] += 1

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        while self._stepped:
            index = self._stepped.pop()
            optimizer, calls = watching.ours(trainer.optimizers[index]), self._calls[index]
            if self._stalls[index].is_due(calls):
                statistics = watching.statistics_of(optimizer, module)
                self._stalls[index].note(calls, optimizer.global_step, statistics)
            if trainer.log_every_n_steps and calls % trainer.log_every_n_steps == 0:
                prefix = f"optimizer_{index}/" * (len(trainer.optimizers) > 1)
                statistics = watching.statistics_of(optimizer, module)
                scalars = watching.scalars(optimizer.skipped_steps, statistics).items()
                for logger in trainer.loggers:
                    logger.log_metrics({prefix + k: x for k, x in scalars}, trainer.global_step)
