"""Whether the CUDA kernels can start. It stands outside `cuda/`, which may fail to import."""

import functools
import importlib

import torch

OLDEST_TRITON = (3, 2)
OLDEST_GPU = (8, 0)  # before it, bfloat16 kernels do not compile


@functools.cache
def obstacle(device: torch.device) -> str | None:
    try:
        version = importlib.import_module("triton").__version__
        if tuple(map(int, version.split(".")[:2])) < OLDEST_TRITON:
            return f"they need Triton 3.2 or later, and this is {version}"
        if device.type == "cuda" and (gpu := torch.cuda.get_device_capability(device)) < OLDEST_GPU:
            return f"they need a GPU of sm_80 or later, and this is sm_{gpu[0]}{gpu[1]}"
        importlib.import_module("static_optim_backends.cuda.codegen").launch_nothing(device)
    except Exception as error:  # most often, it finds no C compiler or no Python.h
        return f"Triton cannot launch a kernel here ({type(error).__name__}: {error})"
    return None
