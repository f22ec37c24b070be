"""Choosing a device's platform."""

import functools
from collections.abc import Callable

import torch

from static_optim.backends.platform import Platform

PlatformOf = Callable[[torch.device], Platform]


def platform_of(device: torch.device) -> Platform:
    """Cerebras is not found this way. Its classes name their platform, on whichever device."""
    return _of_type(device.type)


@functools.cache
def _of_type(device_type: str) -> Platform:
    if device_type != "xla":
        return Platform()
    from static_optim_backends.xla import Xla

    return Xla()
