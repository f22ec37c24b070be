"""Between the pure function's state and the class's `state_dict()`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from static_optim.options import CLIP, RECENT_NORMS, SPIKES
from static_optim.program.settings import DeviceSettings
from static_optim.pure.building import Recipe
from static_optim.pure.layout import Layout, Tree, settings_of
from static_optim.rules.algorithm import Tensors
from static_optim.rules.keyword_parts import NORMS
from static_optim.runtime import counters


def to_state_dict(layout: Layout, state: Tree) -> dict[str, Any]:
    optimizer = layout.optimizer
    groups = optimizer.state_dict()["param_groups"]
    listed = optimizer._engine.mixture.saved_groups(optimizer.param_groups)
    by_group = dict(zip(map(id, optimizer.param_groups), state["groups"], strict=True))
    for saved, group in zip(groups, listed, strict=True):
        numbers = by_group.get(id(group), {})
        saved |= {name: _as_floats(numbers[name], saved[name]) for name in numbers}
        saved |= {name: state[name] for name in counters.SAVED}
        if RECENT_NORMS in state:
            saved[SPIKES] = {RECENT_NORMS: state[RECENT_NORMS]}
        built = optimizer.options.max_grad_norm
        if CLIP in state and (limit := _as_floats(state[CLIP], built)) is not built:
            saved[CLIP] = limit
    params = [param for group in optimizer.param_groups for param in group["params"]]
    keys = dict(zip(params, (key for saved in groups for key in saved["params"]), strict=True))
    pairs = zip(layout.params, layout.names, strict=True)
    entries = {keys[param]: dict(state["params"][name]) for param, name in pairs}
    return {"state": entries, "param_groups": groups}


def _as_floats(cell: Any, built: Any) -> Any:
    if isinstance(cell, tuple | list):
        return tuple(map(_as_floats, cell, built))
    if cell is None:
        return built
    is_unchanged = float(cell) == float(torch.as_tensor(built, dtype=cell.dtype, device="cpu"))
    return built if is_unchanged else float(cell)  # a device without float64 has rounded it


def from_state_dict(
    recipe: Recipe, layout: Layout, state_dict: Mapping[str, Any], params: Tensors
) -> Tree:
    """The class loads it, and so checks it, translates it and converts its storage."""
    device = next(iter(params.values())).device
    host = device if device.type in ("cpu", "cuda") else torch.device("cpu")
    optimizer, names = recipe.build({name: params[name].to(host) for name in layout.form})
    built = _flags(optimizer, host)
    optimizer.load_state_dict(dict(state_dict))
    for index, (ours, theirs) in enumerate(zip(built, _flags(optimizer, host), strict=True)):
        if different := sorted(
            k for k in ours.keys() | theirs.keys() if ours.get(k) != theirs.get(k)
        ):
            raise ValueError(
                f"group {index} of the checkpoint differs in {different}, which a pure function "
                "cannot change: give functional() the arguments of the run that saved it"
            )
    state = layout.initial(params) | layout.numbers_of(optimizer, device)
    for key, counter in optimizer._engine.counters.saved().items():
        state[key] = counter.to(device)
    for param, name in names.items():
        own, loaded = state["params"][name], optimizer.state[param]
        for key in own:
            if not (key in NORMS and layout.has_statistics and loaded[key].isnan().all()):
                own[key] = loaded[key].to(own[key].dtype).to(device)
    return state


def _flags(optimizer: Any, device: torch.device) -> list[dict[str, Any]]:
    """For each group, all that decides its program and its state."""
    options = optimizer.options
    common = {CLIP: options.max_grad_norm is None, "skip_nonfinite": options.skip_nonfinite}
    flags = [common | _form(settings) for settings in settings_of(optimizer, device)]
    for own, group in zip(flags, optimizer.param_groups, strict=True):
        own["state"] = [sorted(_declared(optimizer, param, group)) for param in group["params"]]
    return flags


def _declared(optimizer: Any, param: Tensor, group: Any) -> Any:
    return optimizer._engine.mixture.declare(param, group)


def _form(settings: DeviceSettings) -> dict[str, Any]:
    return settings.constants | settings.positions
