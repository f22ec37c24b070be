"""For each algorithm: rewriting, in place, a group that torch.optim or cerebras.pytorch saved."""

import math
from collections.abc import Callable
from typing import Any

import torch

from static_optim import algorithms as a
from static_optim.rules.algorithm import Translator, translators

Settings = dict[str, Any]
States = list[dict[str, Any]]

# The settings that give `cerebras.pytorch.optim.Lamb`, and those that its `adam=True` adds.
CEREBRAS_LAMB: Settings = {
    "bias_correction": False,
    "eps_inside_sqrt": False,
    "max_coeff": None,
    "min_coeff": 0.0,
    "max_weight_norm": 10.0,
}
NO_TRUST_RATIO = {"max_coeff": 1.0, "min_coeff": 1.0}


def _translates(*algorithms: type) -> Callable[[Translator], Translator]:
    def register(translator: Translator) -> Translator:
        translators.update(dict.fromkeys(algorithms, translator))
        return translator

    return register


@_translates(a.Adadelta, a.Lion, a.RMSprop, a.Rprop)
def _assume_started(algorithm: type, group: Settings, states: States) -> None:
    """For a rule that treats no step but the first differently, any count will do."""
    for state in filter(None, states):
        state.setdefault("step", 1)


@_translates(a.Adamax)
def _count_from_powers(algorithm: type, group: Settings, states: States) -> None:
    """Cerebras's Adam and Adamax keep `beta^(t + 1)`, in float32, in place of the count `t`."""
    for state in states:
        counts = []
        for index, beta in enumerate(group.get("betas", ()), start=1):
            if (power := state.pop(f"beta{index}_power", None)) is not None:
                beta = torch.tensor(float(beta), dtype=torch.float32).item()
                # A power that has underflowed gives a lower bound, past which nothing changes.
                power = max(float(power), torch.finfo(torch.float32).tiny)
                counts.append(round(math.log(power, beta)) - 1 if 0 < beta < 1 else 0)
        if counts:
            state.setdefault("step", max(counts))


@_translates(a.Adam)
def _adam(algorithm: type, group: Settings, states: States) -> None:
    cerebras, is_adamw = "l2_regularization_rate" in group, issubclass(algorithm, a.AdamW)
    if cerebras:
        # There `weight_decay` is always decoupled, and the other kind has a key of its own.
        coupled, decoupled = group.pop("l2_regularization_rate"), group.get("weight_decay")
        if coupled and decoupled:
            raise ValueError("it has both coupled and decoupled weight decay")
        if coupled or decoupled:
            group.update(weight_decay=coupled or decoupled, decoupled_weight_decay=bool(decoupled))
        _count_from_powers(algorithm, group, states)
        _assume_started(algorithm, group, states)  # without `correct_bias` it keeps no powers
    group.setdefault("correct_bias", True)
    group.setdefault("eps_before_correction", cerebras)
    if not group.setdefault("decoupled_weight_decay", is_adamw) and is_adamw:  # new in torch 2.6
        raise ValueError("it was saved by Adam, whose weight decay is not decoupled")


@_translates(a.NAdam, a.RAdam)
def _adam_variant(algorithm: type, group: Settings, states: States) -> None:
    if "amsgrad" in group and issubclass(algorithm, a.RAdam):
        raise ValueError("it was saved by Adam or AdamW")
    group.setdefault("decoupled_weight_decay", False)


@_translates(a.Adafactor)
def _adafactor(algorithm: type, group: Settings, states: States) -> None:
    if "decay_rate" not in group:
        group.update(scale_parameter=True, variant="torch")
        return
    if group.pop("beta1", None) is not None or group.pop("relative_step", False):
        raise ValueError("it uses beta1 or relative_step, which Adafactor here does not have")
    group.update(variant="cerebras", beta2_decay=group.pop("decay_rate"))
    group.update(d=group.pop("clip_threshold", 1.0))
    for state in states:
        if "exp_avg_sq" in state:
            state["variance"] = state.pop("exp_avg_sq")
        elif {"exp_avg_sq_row", "exp_avg_sq_col"} <= state.keys():
            # A view of a deferred tensor is unreliable, so copy first.
            state["row_var"] = state.pop("exp_avg_sq_row").clone().unsqueeze(-1)
            state["col_var"] = state.pop("exp_avg_sq_col").clone().unsqueeze(-2)


@_translates(a.Lamb)
def _lamb(algorithm: type, group: Settings, states: States) -> None:
    if "adam" not in group:
        raise ValueError("it was saved by neither this Lamb nor Cerebras's")
    group.update(CEREBRAS_LAMB | (NO_TRUST_RATIO if group.pop("adam") else {}))
    _assume_started(algorithm, group, states)
    for state in filter(None, states):
        state["trust_ratio"] = 1.0


@_translates(a.Muon)
def _muon(algorithm: type, group: Settings, states: States) -> None:
    group.update({"stacked": None, "heads": 1} | group)
    _assume_started(algorithm, group, states)


@_translates(a.SGD)
def _sgd(algorithm: type, group: Settings, states: States) -> None:
    group.setdefault("dampen_first_step", False)
    _assume_started(algorithm, group, [state for state in states if "momentum_buffer" in state])
