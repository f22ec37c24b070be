"""Find reads in what torch.compile does not see: gradient hooks, and the user's own step."""

import os
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from . import blame, torch_internals
from .findings import Finding, Kind, data_dependence
from .subject import Subject, Training

# A scaler and a scheduler run between the graphs by design, and torch's own derivatives in one.
_EXEMPT = ("grad_scaler.py", "lr_scheduler.py", os.path.join("autograd", "graph.py"))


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
        self._depth = len(traceback.extract_stack()) - 1  # The frames above are the caller's.
        self._compiled_parts = 0  # How many of them are running.

    def leave_out(self, name: str, part: Callable[..., Any]) -> Callable[..., Any]:
        def unwatched(*args: Any, **kwargs: Any) -> Any:
            self._compiled_parts += 1
            with torch_internals.unwatched():
                result = part(*args, **kwargs)
            self._compiled_parts -= 1
            return result

        return unwatched

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.Tensor.tolist, torch.Tensor.numpy):  # On the CPU these are no operators.
            self.report(is_shape=False)
        return func(*args, **(kwargs or {}))

    def report(self, is_shape: bool) -> None:
        stack = [] if self._compiled_parts else traceback.extract_stack()[self._depth :]
        for frame in reversed(stack):
            if frame.filename.endswith(_EXEMPT):
                return
            if line := blame.innermost([frame]):
                kind = Kind.DYNAMIC_SHAPE if is_shape else None
                self.findings.append(data_dependence(line, kind))
                return
