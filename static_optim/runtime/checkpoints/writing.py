"""The checkpoint format: torch's, with a stamp in each group.

The stamp is in the groups because torch.distributed.checkpoint drops other top-level keys.
"""

import functools
import warnings
from numbers import Real
from typing import Any

from torch import Tensor

from static_optim.options import ADJUSTABLE, IN_GROUPS, RECENT_NORMS, SPIKES, is_same
from static_optim.rules.curve import Curve
from static_optim.rules.keyword_parts import EMA
from static_optim.rules.state import STEP
from static_optim.runtime import counters
from static_optim.runtime.store.loading import is_live_number
from static_optim.runtime.store.members import Terms
from static_optim.runtime.store.store import Store
from static_optim.runtime.store.table import is_initial

FORMAT_VERSION = 1
STAMP = ("saved_by", "format_version", "stateless", *counters.SAVED)
CURVE = "the curve "  # before the description that a checkpoint has in place of one


def state_dict(store: Store, counts: dict[str, Tensor]) -> dict[str, Any]:
    """The checkpoint. Settings go unchecked: a bad one must not stand in the way of saving."""
    store.catch_up()
    stateful = [member.param for member in store.survey().members]
    waits = store.is_deferred and not store.state and store.platform.may_shard_later(stateful)
    state = store.aliases.lazy(functools.partial(_state, store)) if waits else _state(store)
    return {"state": state, "param_groups": _groups(store, set(stateful), counts)}


def _positions(store: Store) -> dict[Tensor, int]:
    """The key of each parameter in a checkpoint, as torch numbers them."""
    keys: dict[Tensor, int] = {}
    for key, param in enumerate(store.params()):
        keys.setdefault(param, key)
    return keys


def _state(store: Store) -> dict[Any, Any]:
    store.catch_up()
    store.provide_all(store.survey(), moves=False)
    keys, aliases, saved = _positions(store), store.aliases, {}
    aliases.forget_dropped()
    for key, held in store.state.items():
        if not isinstance(key, Tensor):
            saved[key] = held
        elif held and key in keys:
            initial = is_initial(held)
            saved[keys[key]] = {name: aliases.new(value, initial) for name, value in held.items()}
        elif held:
            warnings.warn(
                "A parameter has state but is in no group, so the checkpoint leaves that state "
                "out. Put the parameter back before saving, or delete optimizer.state[parameter].",
                stacklevel=4,
            )
    return saved


def _groups(store: Store, stateful: set[Tensor], counts: dict[str, Tensor]) -> list[dict[str, Any]]:
    keys, aliases, saved = _positions(store), store.aliases, []
    entries = [held for key, held in store.state.items() if isinstance(key, Tensor)]
    initial = all(is_initial(held) or STEP not in held for held in entries)
    for index, group in enumerate(store.surveyor.mixture.saved_groups(store.groups)):
        terms = store.surveyor.terms(index, group)
        # Tells a frozen parameter from one whose state has been lost. It is text because
        # torch.distributed.checkpoint takes sequences apart, and so loses an empty one.
        stateless = [place for place, param in enumerate(group.params) if param not in stateful]
        saved.append(
            {key: aliases.new(v) if is_live_number(v) else _as_data(v) for key, v in group.items()}
            | _options(store, terms)
            | _counters({name: aliases.new(counter, initial) for name, counter in counts.items()})
            | {
                "params": [keys[param] for param in group.params],
                "saved_by": terms.algorithm.checkpoint_name(),
                "format_version": FORMAT_VERSION,
                "stateless": " ".join(map(str, stateless)),
            }
        )
    return saved


def _counters(counts: dict[str, Tensor]) -> dict[str, Any]:
    """The recent norms go under their option's key, where a flattened checkpoint keeps them."""
    recent = counts.pop(RECENT_NORMS, None)
    return counts if recent is None else counts | {SPIKES: {RECENT_NORMS: recent}}


def _options(store: Store, terms: Terms) -> dict[str, Any]:
    """Each option that has been adjusted, and `{}` for the others that the group holds.

    Leaving those out would break `flatten_optimizer_state_dict`, which wants every key of a live
    group. With their values, `dcp.load` would look for them in checkpoints of earlier releases.
    `ema` has state that those lack anyway, and is saved like a setting.
    """
    group, built = terms.group, store.surveyor.options
    saved: dict[str, Any] = {
        key: {} for key in IN_GROUPS if key in group and key not in (*terms.names, EMA)
    }
    for key in saved.keys() & ADJUSTABLE:
        if not is_same(value := group[key], getattr(built, key)):
            is_number = isinstance(value, Real | Tensor) and not isinstance(value, bool)
            saved[key] = float(value) if is_number else _as_data(value)
    return saved


def _as_data(setting: Any) -> Any:
    """The setting, with a description in place of a curve. That comes from the constructor."""
    if type(setting) is tuple:
        return tuple(map(_as_data, setting))
    return f"{CURVE}{setting!r}" if isinstance(setting, Curve) else setting
