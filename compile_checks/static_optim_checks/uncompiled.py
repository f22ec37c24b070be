"""Find reads in what torch.compile does not see: gradient hooks, and the user's own step."""

import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from . import blame, torch_internals
from .findings import Finding, Kind, data_dependence
from .subject import Subject, Training

# A scaler and a scheduler run between the graphs by design.
_EXEMPT = ("grad_scaler.py", "lr_scheduler.py")


def faults(subject: Subject) -> list[Finding]:
    watch = _Watch()
    training = Training(subject, wrap=watch.leave_out)
    for step in range(subject.steps):
        training.schedule(step)
        with watch, torch_internals.watch_data_dependence(watch.report):
            training.run(training.batch)
    return watch.findings


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.findings: list[Finding] = []
        self._compiled_parts = 0  # How many of them are running.

    def leave_out(self, name: str, part: Any) -> Any:
        def enter(*_: Any) -> None:
            self._compiled_parts += 1

        def leave(*_: Any) -> None:
            self._compiled_parts -= 1

        def unwatched(*args: Any, **kwargs: Any) -> Any:
            enter()
            with torch_internals.unwatched():
                result = part(*args, **kwargs)
            leave()
            return result

        if not isinstance(part, nn.Module):
            return unwatched
        part.register_forward_pre_hook(enter, prepend=True)
        part.register_forward_hook(leave)
        return part

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.Tensor.tolist, torch.Tensor.numpy):  # On the CPU these are no operators.
            self.report(is_shape=False)
        return func(*args, **(kwargs or {}))

    def report(self, is_shape: bool) -> None:
        if self._compiled_parts or not (line := blame.caller()):
            return
        files = [frame.filename for frame in inspect.stack(context=0)]
        # torch's own derivatives belong to the compiled backward graph.
        autograd = os.path.dirname(torch.autograd.__file__)
        is_derivative = any(file.startswith(autograd) for file in files[: files.index(line.file)])
        if not is_derivative and not any(file.endswith(_EXEMPT) for file in files):
            self.findings.append(data_dependence(line, Kind.DYNAMIC_SHAPE if is_shape else None))
