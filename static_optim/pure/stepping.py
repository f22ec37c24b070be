"""One step, from tensors to tensors. Compilers trace all of this."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from static_optim.backends.pure import Held
from static_optim.options import CLIP, RECENT_NORMS
from static_optim.program.clock import Clock
from static_optim.program.meetings import sum_of
from static_optim.program.slots import Control, Gradients
from static_optim.pure.layout import Layout, Tree, forms_in, numbers_from
from static_optim.rules.algorithm import Tensors
from static_optim.rules.keyword_parts import GRAD_NORM
from static_optim.runtime import spikes, statistics
from static_optim.runtime.control import clipping_factor


def step(
    layout: Layout, grads: Mapping[str, Tensor | None], state: Tree, params: Tensors
) -> tuple[Tensors, Tree]:
    _check_gradients(grads, params)
    holdings, new = held_in(layout, state, params), dict(state)
    pairs: list[Any] = [(holdings[i], grads.get(name)) for i, name in enumerate(layout.names)]
    if layout.has_statistics:
        _clear_statistics(pairs)
    control = Control(Clock(state["global_step"]), None, None, None)
    if layout.measures_norm:
        control = _decide(layout, pairs, control, new)
    layout.step.run(Gradients(pairs), control)
    _copy_shared_to_idle(layout, pairs)

    skipped = 0 if control.skip is None else control.skip.to(torch.int32)
    new["global_step"] = state["global_step"] + (1 - skipped)
    new["skipped_steps"] = state["skipped_steps"] + skipped
    by_name = {name: holdings[index] for index, name in enumerate(layout.names)}
    new["params"] = {name: by_name[name].state for name in state["params"]}
    return {name: by_name[name].param for name in params}, new


def held_in(layout: Layout, state: Tree, params: Tensors) -> list[Held]:
    for index, name in enumerate(layout.names):
        if forms_in(state["params"].get(name, {})) != layout.state_forms[index]:
            raise ValueError(f"the state of {name!r} is not what init() makes for it")
    like = state["global_step"]
    numbers = [numbers_from(x, state["groups"][i], like) for i, x in enumerate(layout.settings)]
    return [
        Held(layout.slots[i], params[name], state["params"][name], numbers[layout.group_of[i]])
        for i, name in enumerate(layout.names)
    ]


def _decide(layout: Layout, pairs: list[Any], control: Control, state: Tree) -> Control:
    """Measure the gradients, and put their norm in `state`."""
    if layout.has_statistics:
        layout.measure.run(Gradients(pairs), control)
        terms = [held.state[GRAD_NORM].square().sum() for held, _ in pairs]
    else:
        terms = layout.measure.sums(Gradients(pairs), control)
    if len(terms) == 0:
        state["grad_norm"] = torch.zeros_like(state["grad_norm"])
        return control
    size, multiplier, skip = sum_of(terms).sqrt(), None, None
    state["grad_norm"] = size.reshape(1).float()
    if layout.clip is not None:
        count = state["global_step"]
        limit = numbers_from(layout.clip, state, count).read(count.reshape(()))[CLIP]
        multiplier = clipping_factor(size, limit.to(size.dtype))
    if layout.skips_nonfinite:
        skip = ~size.isfinite()
        if layout.spike_deviations is not None:
            skip = skip | spikes.is_spike(size, state[RECENT_NORMS], layout.spike_deviations)
            state[RECENT_NORMS] = spikes.remembered(size, state[RECENT_NORMS])
    return Control(control.clock, multiplier, skip, None)


def _clear_statistics(pairs: list[Any]) -> None:
    for held, grad in pairs:
        for key in statistics.OF_THIS_STEP if grad is None else ():
            held.put(key, torch.zeros_like(held.state[key]), None)


def _copy_shared_to_idle(layout: Layout, pairs: list[Any]) -> None:
    for index, slot in enumerate(layout.slots):
        if pairs[index][1] is None and len(slot.shared) > 0:
            alike = [i for i, other in enumerate(layout.slots) if other.algorithm is slot.algorithm]
            for source in [pairs[i][0] for i in alike if pairs[i][1] is not None][:1]:
                for name in slot.shared:
                    pairs[index][0].put(name, source.state[name].clone(), None)


def _check_gradients(grads: Mapping[str, Tensor | None], params: Tensors) -> None:
    for name, grad in grads.items():
        if name not in params:
            raise ValueError(f"there is a gradient for {name!r}, and no such parameter")
        if grad is not None and (grad.is_sparse or grad.shape != params[name].shape):
            raise ValueError(f"the gradient of {name!r} must be dense, and of its shape")
