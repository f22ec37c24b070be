"""Name everything that a run carries from step to step, wherever the optimizer keeps it."""

import numbers
import re
import sys
from collections import deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import static_optim

from . import blame

Snapshot = dict[str, Tensor]


def named_values(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """Each tensor, once, and each Python number.

    A weight is "0.weight", and its state "exp_avg of 0.weight". The rest have names such as
    "self.count", "self.buffers[p] of 0.weight" and, on a parameter, "p.buffer of 0.weight".
    """
    values: dict[str, Any] = dict(model.named_parameters())
    owners = {id(param): f" of {name}" for name, param in values.items()}
    seen = set(owners)

    def visit(path: str, owner: str, value: Any) -> None:
        if isinstance(value, numbers.Real):
            values[path + owner] = value
        elif id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, Tensor):
                values[path + owner] = value
            for suffix, inner_owner, part in _parts(value, owners):
                visit(path + suffix, inner_owner or owner, part)

    for param in model.parameters():
        if isinstance(state := optimizer.state.get(param), dict):
            seen.add(id(state))
            for key, value in state.items():
                visit(str(key), owners[id(param)], value)
    visit("self.param_groups", "", optimizer.param_groups)  # Ahead of its alias in `defaults`.
    visit("self", "", optimizer)
    for param in model.parameters():
        for key, value in vars(param).items():
            visit(f"p.{key}", owners[id(param)], value)
    return values


def _parts(value: Any, owners: dict[int, str]) -> Iterator[tuple[str, str | None, Any]]:
    if isinstance(value, dict):
        for key, part in list(value.items()):
            owner = owners.get(key if isinstance(key, int) else id(key))
            yield "[p]" if owner else f"[{key!r}]", owner, part
    elif isinstance(value, list | tuple | deque):
        yield from ((f"[{index}]", None, part) for index, part in enumerate(value))
    elif isinstance(value, Optimizer | SimpleNamespace) or _is_authors(type(value)):
        yield from ((f".{key}", None, part) for key, part in getattr(value, "__dict__", {}).items())
    if isinstance(value, static_optim.Optimizer):  # its counters are properties
        yield ".global_step", None, value.global_step
        yield ".skipped_steps", None, value.skipped_steps
        yield from [(".grad_norm", None, value.grad_norm)] * value.options.measures_norm


def _is_authors(kind: type) -> bool:
    """Not so for torch's objects, or for static_optim's plans, which are only caches."""
    module = sys.modules.get(kind.__module__)
    if file := getattr(module, "__file__", None):
        return not (blame.is_machinery(file) or kind.__module__.startswith("static_optim"))
    return kind.__module__ == "__main__"


def tensors_among(values: dict[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def copied(values: dict[str, Any]) -> Snapshot:
    """A copy of every value, as a tensor on the CPU."""
    return {
        name: value.detach().to_dense().cpu().clone()
        if isinstance(value, Tensor)
        else torch.tensor(float(value), dtype=torch.float64)
        for name, value in values.items()
    }


def is_state(name: str) -> bool:
    """Whether a value that is no weight lies in `state`, or in a wrapped optimizer's."""
    return ".state[" in name or not name.startswith(("self.", "p."))


def as_written(name: str) -> str:
    """A value that is no weight, as the optimizer's source would spell it for any parameter."""
    path = re.sub(r"\[\d+\]", "[i]", name.partition(" of ")[0])
    if path.startswith(("self.", "p.")):
        return path
    key = path.partition("[")[0].partition(".")[0]
    return f"state[{key!r}]{path.removeprefix(key)}"
