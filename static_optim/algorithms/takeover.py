"""Step counts for checkpoints of other libraries that keep none."""

import math
from typing import Any

import torch


def assume_started(states: list[dict[str, Any]]) -> None:
    """For a rule that treats no step but the first differently, any count will do."""
    for state in filter(None, states):
        state.setdefault("step", 1)


def count_from_powers(group: dict[str, Any], states: list[dict[str, Any]]) -> None:
    """Cerebras's Adam and Adamax keep `beta^(t + 1)`, in float32, in place of the count `t`."""
    float32 = torch.finfo(torch.float32)
    for state in states:
        counts = []
        for index, beta in enumerate(group.get("betas", ()), start=1):
            if (power := state.pop(f"beta{index}_power", None)) is not None:
                beta = torch.tensor(float(beta), dtype=torch.float32).item()
                # A power that has underflowed gives a lower bound, past which nothing changes.
                power = max(float(power), float32.tiny)
                counts.append(round(math.log(power, beta)) - 1 if 0 < beta < 1 else 0)
        if counts:
            state.setdefault("step", max(counts))
