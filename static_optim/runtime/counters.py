"""The numbers that belong to a whole optimizer."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from static_optim.backends.platform import Platform
from static_optim.options import RECENT_NORMS, Configuration
from static_optim.program.clock import Clock, HostClock
from static_optim.runtime import spikes
from static_optim.runtime.store.allocation import assign

SAVED = ("global_step", "skipped_steps")


class Counters:
    """The steps taken and skipped, the last gradient norm, and the clock that reads the count.

    Each is stored like a scalar of state. The norm is NaN unless it has been measured.

    Attributes:
        recent_norms: Under `skip_spikes`, the last gradient norms, with the newest at the end.
    """

    def __init__(self, options: Configuration, saved: Mapping[str, Tensor]) -> None:
        self.global_step, self.skipped_steps = (
            saved[name] if name in saved else torch.zeros(1, dtype=torch.int32, device="cpu")
            for name in SAVED
        )
        self.grad_norm = torch.full((1,), math.nan, dtype=torch.float32, device="cpu")
        self.recent_norms: Tensor | None = None
        if options.skip_spikes is not None:
            empty = torch.full((spikes.WINDOW,), spikes.EMPTY, dtype=torch.float32, device="cpu")
            self.recent_norms = saved.get(RECENT_NORMS, empty)
        self.clock = (HostClock if options.specialize else Clock)(self.global_step)
        self.restart_clock(saved)
        self._measures = False

    def saved(self) -> dict[str, Tensor]:
        """Those that a checkpoint keeps."""
        counts = dict(zip(SAVED, (self.global_step, self.skipped_steps), strict=True))
        return counts if self.recent_norms is None else counts | {RECENT_NORMS: self.recent_norms}

    def place(self, device: torch.device, platform: Platform) -> None:
        """Move them to the device, unless they are there."""
        with platform.allocating():
            self.global_step = platform.kept(_on(device, self.global_step, 0), None)
            self.skipped_steps = platform.kept(_on(device, self.skipped_steps, 0), None)
            self.grad_norm = _on(device, self.grad_norm, math.nan)
            if self.recent_norms is not None:
                recent = _on(device, self.recent_norms, spikes.EMPTY)
                self.recent_norms = platform.kept(recent, None)
        platform.place(None, [*self.saved().values(), self.grad_norm])
        self.clock.follow(self.global_step)

    def count_step(self, skip: Tensor | None) -> None:
        if skip is None:
            self.global_step.add_(1)
        else:
            skipped = skip.to(self.global_step.device, torch.int32)
            self.global_step.add_(1 - skipped)
            self.skipped_steps.add_(skipped)

    def set_measuring(self, measures: bool) -> None:
        """Drop the last norm if later steps will not replace it."""
        if self._measures and not measures:
            assign(self.grad_norm, math.nan)
        self._measures = measures

    def restart_clock(self, counts: Mapping[str, Any]) -> None:
        """Tell the clock that the counts have been set to these."""
        self.clock.follow(self.global_step)
        if isinstance(self.clock, HostClock):
            tensors = [torch.as_tensor(counts[name]) for name in SAVED if name in counts]
            self.clock.restart(sum(int(count) for count in tensors if not count.is_meta))


def _on(device: torch.device, held: Tensor, unknown: float) -> Tensor:
    if held.device == device and not held.is_inference():
        return held
    on_host = torch.empty(held.shape, dtype=held.dtype, device="cpu")
    return assign(on_host, unknown if held.is_meta else held).to(device)
