"""Run a function in a process of its own.

A process can have only one Cerebras backend. The CSX backend also patches torch for good, and a
step that fails to lower spoils every later one.
"""

import logging
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import dill
import torch

from . import internals

Result = TypeVar("Result")


def isolated(function: Callable[[], Result]) -> Result:
    """Call `function` with no backend set, in a temporary folder, and keep its output quiet."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Forking saves seconds of imports, but autograd's device threads do not survive it.
        can_fork = not (torch.cuda.is_available() or internals.has_csx_backend())
        status = _fork(function, folder) if can_fork else _start_afresh(function, folder)
        if not (folder / "result").exists():
            output = (folder / "output").read_text(errors="replace").strip()
            raise RuntimeError(f"Cerebras's process ended with status {status}:\n{output[-4000:]}")
        return pickle.loads((folder / "result").read_bytes())


def _fork(function: Callable[[], object], folder: Path) -> int | None:
    child = multiprocessing.get_context("fork").Process(target=_serve, args=(function, folder))
    child.start()
    child.join()
    return child.exitcode


def _start_afresh(function: Callable[[], object], folder: Path) -> int:
    (folder / "function").write_bytes(dill.dumps(function, recurse=True))
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    program = f"from {__name__} import _serve_saved; _serve_saved({str(folder)!r})"
    with open(folder / "output", "a") as output:
        return subprocess.call(
            [sys.executable, "-c", program],
            env=os.environ | {"PYTHONPATH": search_path},
            stdout=output,
            stderr=output,
        )


def _serve_saved(folder: str) -> None:
    _serve(dill.loads(Path(folder, "function").read_bytes()), Path(folder))


def _serve(function: Callable[[], object], folder: Path) -> None:
    os.chdir(folder)  # the tracer leaves its dumps in the working directory
    with open("output", "a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        sys.stdout = sys.stderr = output
        torch.set_num_threads(1)  # the parent's thread pool is not in a forked process
        _reset_logging()
        internals.forget_backend()
        try:
            (folder / "result").write_bytes(pickle.dumps(function()))
        except BaseException:
            traceback.print_exc()
        output.flush()
        os._exit(0 if (folder / "result").exists() else 1)


def _reset_logging() -> None:
    """The tracer refuses an operation by logging it, so a silenced one would accept anything."""
    logging.disable(logging.NOTSET)
    logging.root.setLevel(logging.WARNING)
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("cerebras"):
            logging.getLogger(name).setLevel(logging.NOTSET)
