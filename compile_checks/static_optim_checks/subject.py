"""The optimizer under test, with all that a backend needs to train with it."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import blame
from .findings import Finding, Kind, Location
from .workload import Workload

Device = torch.device | str
Snapshot = dict[str, Tensor]


@dataclass(frozen=True)
class Subject:
    """`factory(params, **arguments)` trained on a workload for some steps."""

    factory: Callable[..., Optimizer]
    arguments: Mapping[str, Any]
    workload: Workload
    steps: int

    @property
    def takes_model(self) -> bool:
        """Whether the factory's first argument is named `model` or annotated as a `Module`."""
        first = next(iter(inspect.signature(self.factory).parameters.values()), None)
        return first is not None and (first.name == "model" or "Module" in str(first.annotation))

    @property
    def location(self) -> Location:
        """The line to report when no better one is known."""
        return blame.definition(self.factory)

    def new_model(self, device: Device = "cpu") -> nn.Module:
        # The parameters are moved first, since `to` would untie shared weights on XLA.
        moved = {
            id(param): nn.Parameter(_copy_to(param, device), param.requires_grad)
            for param in self.workload.model.parameters()
        }
        return copy.deepcopy(self.workload.model, moved).to(device)

    def new_batch(self, device: Device = "cpu") -> Any:
        return _copy_to(self.workload.batch, device)

    def new_optimizer(self, model: nn.Module) -> Optimizer:
        target = model if self.takes_model else list(model.parameters())
        # Copied, since a schedule changes a tensor `lr` in place.
        optimizer = self.factory(target, **_copy_to(self.arguments, "cpu"))
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"It returned a {type(optimizer).__name__}, not an optimizer.")
        return optimizer

    def lr_factor(self, step: int) -> float:
        """The schedule, for steps counted from 0: up from zero, then down, never twice the same."""
        return step / 2 if step <= 2 else 0.8 ** (step - 2)

    def schedule(self, optimizer: Optimizer, step: int) -> None:
        """Set the learning rates for a step, in the way torch's schedulers do."""
        for group in optimizer.param_groups:
            lr = group.get("lr")
            if lr is None:
                continue
            if "initial_lr" not in group:
                group["initial_lr"] = float(lr)
            value = float(group["initial_lr"]) * self.lr_factor(step)
            if isinstance(lr, Tensor):
                lr.fill_(value)
            else:
                group["lr"] = value

    def failure(self, error: Exception) -> Finding:
        """An exception that training raised, as a finding."""
        summary = str(error).strip().partition("\n")[0]
        location = blame.raised_at(error) or self.location
        return Finding(Kind.ERROR, location, f"{type(error).__name__}: {summary}")


class Training:
    """A fresh model and optimizer on one device. A probe may swap `loss` and `step` for its own."""

    def __init__(self, subject: Subject, device: Device = "cpu") -> None:
        self.subject = subject
        self.model = subject.new_model(device)
        self.batch = subject.new_batch(device)
        self.optimizer = subject.new_optimizer(self.model)
        self.loss = subject.workload.loss
        self.step: Callable[..., Any] = self.optimizer.step
        closure = inspect.signature(self.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty

    def iterate(self, step: int) -> None:
        """One pass of the training loop."""
        self.subject.schedule(self.optimizer, step)
        if self._needs_closure:
            self.step(self._differentiate)
        else:
            self._differentiate()
            self.step()

    def _differentiate(self) -> Tensor:
        self.optimizer.zero_grad()
        with torch.enable_grad():
            loss = self.loss(self.model, self.batch)
            loss.backward()
        return loss


@dataclass
class Observation:
    """What a backend's `probe(subject)` returns."""

    findings: list[Finding] = field(default_factory=list)
    compiles: int = 0
    #: The text of each graph, under a file name such as "step-1.cirh.mlir".
    graphs: dict[str, str] = field(default_factory=dict)
    #: `snapshot()` after any of the steps, counted from 0. These are compared with eager mode.
    snapshots: dict[int, Snapshot] = field(default_factory=dict)


def named_tensors(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    """Every parameter, as "0.weight", and every state tensor, as "exp_avg of 0.weight"."""
    tensors: dict[str, Tensor] = {}
    for name, param in model.named_parameters():
        tensors[name] = param
        for key, value in optimizer.state.get(param, {}).items():
            if isinstance(value, Tensor):
                tensors[f"{key} of {name}"] = value
    return tensors


def snapshot(model: nn.Module, optimizer: Optimizer) -> Snapshot:
    """A copy of the parameters and state on the CPU."""
    tensors = named_tensors(model, optimizer)
    return {name: tensor.detach().cpu().clone() for name, tensor in tensors.items()}


def _copy_to(batch: Any, device: Device) -> Any:
    if isinstance(batch, Tensor):
        return batch.detach().clone().to(device)
    if isinstance(batch, Mapping):
        return {key: _copy_to(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        items = [_copy_to(item, device) for item in batch]
        return getattr(batch, "_make", type(batch))(items)  # Named tuples are built by `_make`.
    return batch
