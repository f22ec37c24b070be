"""When `torch.amp.GradScaler` may leave unscaling and skipping to the step, and so not wait."""

import sys
from types import FrameType
from typing import Any

import torch

_DEPTH = 8  # wrappers that forward an attribute each add a frame


def asking_scaler() -> tuple["torch.amp.GradScaler | None", Any]:
    """The scaler whose `step` is reading an attribute of ours, and the object that it was given.

    A wrapper that forwards the question would be handed the scale, and keep it. Only the stack
    tells the two apart.
    """
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_DEPTH):
        if frame is None:
            break
        if frame.f_code.co_name == "step":
            arguments = frame.f_locals
            if isinstance(arguments.get("self"), torch.amp.GradScaler):
                return arguments["self"], arguments.get("optimizer")
        frame = frame.f_back
    return None, None
