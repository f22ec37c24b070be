"""CUDA's current device and stream, which need not be those of the tensor at hand."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

_AS_IT_IS = nullcontext()


@functools.cache
def _has_one_gpu() -> bool:
    return torch.cuda.device_count() == 1


def _is_current(device: torch.device) -> bool:
    return (device.index == 0 and _has_one_gpu()) or device.index == torch.cuda.current_device()


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """For Triton's launches and for collectives of objects, which go to the current device."""
    return _AS_IT_IS if device.type != "cuda" or _is_current(device) else torch.cuda.device(device)


def is_capturing(device: torch.device) -> bool:
    """Whether work on this device is going into a CUDA graph."""
    if device.type != "cuda":
        return False
    if _is_current(device):
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
