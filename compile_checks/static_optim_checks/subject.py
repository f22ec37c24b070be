"""The optimizer under test, with all that a backend needs to train with it."""

import copy
import inspect
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import blame, torch_internals
from .findings import Finding, Kind, Location
from .holdings import Snapshot, copied, named_values
from .randomness import Generators
from .workload import OwnStep, Workload

Device = torch.device | str
#: Given "forward" or "step" and that part of training, returns what is to run in its place.
Wrap = Callable[[str, Callable[..., Any]], Callable[..., Any]]


def warm_up_and_decay(step: int) -> float:
    """The factor on `lr`. It is 0 again later, since lazy state hides what the first 0 does."""
    if step == 8:
        return 0.0
    return step / 2 if step <= 2 else 0.8 ** (step - 2)


@dataclass(frozen=True)
class Subject:
    """`factory(params, **arguments)` trained on a workload for some steps."""

    factory: Callable[..., Optimizer]
    arguments: Mapping[str, Any]
    workload: Workload
    steps: int
    own_step: OwnStep | None = None
    #: Whether the workload is the user's, so that its forward pass is under test too.
    has_own_workload: bool = False
    lr_factor: Callable[[int], float] = warm_up_and_decay
    generators: Generators = field(default_factory=Generators.now)
    device: Device = "cpu"
    #: What the model and the batch are cast to, if anything.
    dtype: torch.dtype | None = None
    #: The numbers of dimensions that the optimizer's parameters may have, if not any.
    ranks: range | None = None
    takes_model: bool = field(init=False)

    def __post_init__(self) -> None:
        # Now, since Cerebras's probe patches `__new__`, which can hide the class's signature.
        object.__setattr__(self, "takes_model", takes_model(self.factory))

    @property
    def location(self) -> Location:
        """The line to report when no better one is known."""
        return blame.definition(self.factory)

    @property
    def step_location(self) -> Location:
        """The same, for a fault that may lie anywhere in the training step."""
        return blame.definition(self.own_step or self.factory)

    def new_model(self, device: Device | None = None) -> nn.Module:
        device = device or self.device
        # The parameters are moved first, since `to` would untie shared weights on XLA.
        moved = {
            id(param): nn.Parameter(_copy_to(param, device), param.requires_grad)
            for param in self.workload.model.parameters()
        }
        return copy.deepcopy(self.workload.model, moved).to(device, self.dtype)

    def new_batch(self, device: Device | None = None) -> Any:
        return _copy_to(self.workload.batch, device or self.device, self.dtype)

    def new_optimizer(self, model: nn.Module) -> Optimizer:
        params = [p for p in model.parameters() if self.ranks is None or p.ndim in self.ranks]
        device = next(model.parameters()).device
        arguments = _copy_to(self.arguments, device)  # A schedule changes a tensor `lr`.
        optimizer = self.factory(model if self.takes_model else params, **arguments)
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"It returned a {type(optimizer).__name__}, not an optimizer.")
        start_training(optimizer)
        return optimizer

    def failure(self, error: Exception) -> Finding:
        """An exception that training raised, as a finding."""
        line = blame.raised_at(error) or self.step_location
        return Finding(Kind.ERROR, line, blame.summary(error))


class Training:
    """A fresh model and optimizer on one device, and the loop that trains them."""

    def __init__(
        self, subject: Subject, device: Device | None = None, wrap: Wrap = lambda _, part: part
    ) -> None:
        subject.generators.restore()
        self.subject, device = subject, device or subject.device
        self.batch = subject.new_batch(device)
        self.model, self.optimizer = self.build(device)
        self.loss = subject.workload.loss
        self.step: Callable[..., Any] = wrap("step", self.optimizer.step)
        self._own_step: Callable[[Any], Any] | None = None
        if subject.own_step is not None:
            torch_internals.wrap_calls(self.model, partial(wrap, "forward"))
            self._own_step = self._build_own_step(subject.own_step)
        elif subject.has_own_workload or subject.takes_model:  # Hooks are part of the forward pass.
            self.loss = wrap("forward", self.loss)

    def build(self, device: Device) -> tuple[nn.Module, Optimizer]:
        model = self.subject.new_model(device)
        return model, self.subject.new_optimizer(model)

    def iterate(self, step: int) -> None:
        """One pass of the training loop. Steps are counted from 0."""
        self.schedule(step)
        self.run(self.batch)

    def run(self, batch: Any) -> Any:
        return (self._own_step or self._plain_step)(batch)

    def schedule(self, step: int) -> None:
        """Set the learning rates, unless the user's own step does."""
        for group in scheduled_groups(self.optimizer) if self.subject.own_step is None else ():
            lr = group["lr"]
            if "initial_lr" not in group:
                group["initial_lr"] = float(lr)
            value = float(group["initial_lr"]) * self.subject.lr_factor(step)
            if isinstance(lr, Tensor):  # Not `fill_`, whose 0 or 1 XLA would compile in.
                lr.copy_(torch.tensor([value], dtype=lr.dtype).to(lr.device).squeeze())
            else:
                group["lr"] = value

    def values(self) -> dict[str, Any]:
        return named_values(self.model, self.optimizer)

    def snapshot(self) -> Snapshot:
        return copied(self.values())

    def _build_own_step(self, own_step: OwnStep) -> Callable[[Any], Any]:
        if self.step != self.optimizer.step:  # A method, since a scheduler unwraps it as one.
            method = MethodType(lambda _, *args, **kw: self.step(*args, **kw), self.optimizer)
            self.optimizer.step = method  # type: ignore[method-assign]
        step = own_step(self.model, self.optimizer)
        if not callable(step):
            raise TypeError(f"own_step must return a function of the batch, but gave {step!r}.")
        return step

    def _plain_step(self, batch: Any) -> Any:
        def differentiate() -> Tensor:
            self.optimizer.zero_grad()
            with torch.enable_grad():
                loss = self.loss(self.model, batch)
                loss.backward()
            return loss

        if needs_closure(self.optimizer):
            return self.step(differentiate)
        loss = differentiate()
        self.step()
        return loss


def takes_model(factory: Callable[..., Any]) -> bool:
    """Whether the factory's first argument is named `model` or annotated as a `Module`."""
    first = next(iter(inspect.signature(factory).parameters.values()), None)
    return first is not None and (first.name == "model" or "Module" in str(first.annotation))


def available(device: Device) -> torch.device:
    """The device, if it is the CPU or a GPU that is present."""
    if not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
        raise ValueError(f"The device must be cpu, cuda or such as cuda:1, but is {device}.")
    device = torch.device(device)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"There is no device {device}: torch finds {count} GPUs.")
    return device


def start_training(optimizer: Any) -> None:
    """Schedule-free optimizers refuse to step until they are told to."""
    if callable(getattr(optimizer, "train", None)):
        optimizer.train()


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def scheduled_groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    """The groups whose `lr` is a number, not None or a curve."""
    return [g for g in optimizer.param_groups if isinstance(g.get("lr"), numbers.Real | Tensor)]


def _copy_to(batch: Any, device: Device, dtype: torch.dtype | None = None) -> Any:
    if isinstance(batch, Tensor):
        return batch.detach().clone().to(device, dtype if batch.is_floating_point() else None)
    if isinstance(batch, Mapping):
        return {key: _copy_to(value, device, dtype) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        items = [_copy_to(item, device, dtype) for item in batch]
        return getattr(batch, "_make", type(batch))(items)  # Named tuples are built by `_make`.
    return batch
