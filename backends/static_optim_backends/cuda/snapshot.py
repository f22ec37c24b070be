"""Telling in microseconds that a step's tensors lie as they did in the last one.

With a thousand small tensors, asking Python takes several times as long as the GPU's whole step.
`snapshot.cpp` writes down all that the plan's checks depend on, and while those bytes repeat, the
checks are skipped. It is built once, in the background. Until then, or without it, they all run.
"""

import ctypes
import functools
import hashlib
import logging
import os
import subprocess
import sys
import sysconfig
import tempfile
from array import array
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from static_optim import torch_private

_SOURCE = Path(__file__).with_suffix(".cpp")


class Watch:
    """Takes snapshots of the groups' parameters, of their gradients and of `state`."""

    def __init__(self, state: list[Tensor]) -> None:
        self._state, self._library = state, library()
        self._reader: Any = None

    def snapshot(self, groups: list[Any]) -> list[bytes] | None:
        if not (reader := self._reader or self._built()):
            return None
        parts = [reader.describe(group.origin["params"]) for group in groups]
        parts.append(reader.addresses(self._state))
        return None if None in parts else parts

    def fingerprint(self, groups: list[Any], buffers: list[Tensor]) -> int:
        """Faster still, for tensors that all lie in `buffers`. 0 if there is none."""
        reader = self._reader or self._built()
        return reader.fingerprint(groups, self._state, buffers) if reader else 0

    def _built(self) -> Any:
        self._reader = self._library.done() and self._library.result()
        return self._reader


def gradient_addresses(params: list[Tensor]) -> "array[int]":
    """Only for gradients that a snapshot has found, so the library is there."""
    return array("q", _loaded().gradient_addresses(params))


@functools.cache
def _loaded() -> Any:
    return library().result()


@functools.cache
def library() -> Future[Any]:
    """The compiled `snapshot.cpp`, or None if it cannot be built here."""
    builder = ThreadPoolExecutor(max_workers=1)
    future = builder.submit(_load)
    builder.shutdown(wait=False)
    return future


def _load() -> ctypes.PyDLL | None:
    try:
        offset = torch_private.implementation_offset()
        reader = ctypes.PyDLL(str(_build()))
    except Exception as error:
        logging.getLogger(__name__).warning(
            "static_optim could not build its C++ helper. Results are the same without it, but a "
            "step takes about 1 ms longer for each 1,000 tensors. %s",
            getattr(error, "stderr", error),
        )
        return None
    reader.configure(ctypes.py_object(Tensor), ctypes.c_size_t(offset))
    for function in (reader.describe, reader.addresses, reader.gradient_addresses):
        function.argtypes, function.restype = [ctypes.py_object], ctypes.py_object
    reader.fingerprint.argtypes = [ctypes.py_object] * 3
    reader.fingerprint.restype = ctypes.c_uint64
    return reader


def _build() -> Path:
    # torch.utils.cpp_extension would need ninja and setuptools, and has headers that take minutes.
    root = Path(torch.__file__).parent
    arguments = [
        *("-O2", "-std=c++20", "-shared", "-fPIC", "-w"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-I{root / 'include'}", f"-I{sysconfig.get_path('include')}"),
        *(str(_SOURCE), f"-L{root / 'lib'}", f"-Wl,-rpath,{root / 'lib'}", "-lc10"),
    ]
    versions = sys.version, torch.__version__, torch.version.git_version
    key = hashlib.sha256(repr((_SOURCE.read_text(), arguments, versions)).encode()).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "static_optim"
    target = cache / f"snapshot-{key[:16]}.so"
    if not _is_whole(target):
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:  # other ranks are building it too
            built = Path(folder) / target.name
            command = [os.environ.get("CXX", "c++"), *arguments, "-o", str(built)]
            subprocess.run(command, check=True, capture_output=True, text=True)
            code = built.read_bytes()
            built.write_bytes(code + hashlib.sha256(code).digest())  # the loader ignores the end
            built.replace(target)
    return target


def _is_whole(path: Path) -> bool:
    """Loading a truncated library kills the process."""
    content = path.read_bytes() if path.exists() else b""
    return hashlib.sha256(content[:-32]).digest() == content[-32:]
