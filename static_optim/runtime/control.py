"""Deciding how a step scales its gradients and whether it is skipped, without reading any value."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from static_optim.options import CLIP
from static_optim.program.clock import is_recorded
from static_optim.program.settings import DeviceSettings
from static_optim.program.slots import Control, Gradients
from static_optim.runtime import spikes, statistics
from static_optim.runtime.counters import Counters
from static_optim.runtime.planning.plan import Plan


class LossScale(NamedTuple):
    """What `torch.amp.GradScaler` hands to a step."""

    scale: Tensor | None
    found_inf: Tensor | None


def decide(plan: Plan, gradients: Gradients, counters: Counters, scaling: LossScale) -> Control:
    """The step's control. If that takes the gradients' norm, it goes into the counters."""
    clock, device = counters.clock, counters.global_step.device
    unscale = skip = None
    if scaling.scale is not None:
        unscale = scaling.scale.to(device).reshape(()).reciprocal()
    if scaling.found_inf is not None:
        skip = plan.on_any_rank(scaling.found_inf.to(device).reshape(()) != 0)
    if not plan.measures_norm:
        return Control(clock, unscale, skip, unscale)

    unclipped = Control(clock, unscale, None, unscale)
    if plan.has_statistics:
        squares = statistics.sum_of_squares(plan, gradients, unclipped)
    else:
        squares = plan.sum_of_squares(gradients, unclipped)
    if squares is None:
        counters.grad_norm.zero_()
        return Control(clock, unscale, skip, unscale)
    norm, multiplier = squares.sqrt().to(device), unscale
    counters.grad_norm.copy_(norm.reshape(1))
    if plan.clip is not None:
        factor = clipping_factor(norm, _limit(norm, plan.clip, counters.global_step))
        multiplier = factor if unscale is None else unscale * factor
    if plan.skips_nonfinite:
        skip = ~norm.isfinite() if skip is None else skip | ~norm.isfinite()
        if plan.spike_deviations is not None:
            recent: Any = counters.recent_norms
            skip = skip | spikes.is_spike(norm, recent, plan.spike_deviations)
            recent.copy_(spikes.remembered(norm, recent))
    return Control(clock, multiplier, skip, unscale)


def _limit(norm: Tensor, clip: DeviceSettings, steps_taken: Tensor) -> Tensor | float:
    if is_recorded(norm) or clip.tensors or clip.has_curves:
        return clip.read(steps_taken.reshape(()))[CLIP].to(norm.dtype)
    return clip.numbers[0]  # which spares an eager step three launches


def clipping_factor(norm: Tensor, limit: Tensor | float) -> Tensor:
    factor = (limit / (norm + 1e-6)).clamp(max=1.0)
    # Without a limit, a norm that is not finite must leave the other gradients alone.
    if isinstance(limit, Tensor):
        return torch.where(limit < math.inf, factor, 1.0)
    return factor if limit < math.inf else torch.ones_like(factor)
