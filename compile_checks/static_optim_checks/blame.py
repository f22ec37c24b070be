"""Choose the line of a stack that the optimizer's author can change."""

import contextlib
import functools
import inspect
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, TypeVar

import torch

import static_optim
import static_optim_backends

from .findings import Location

Reading = TypeVar("Reading")

_VALIDATOR = os.path.dirname(__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_LIBRARY = tuple(package.__path__[0] + os.sep for package in (static_optim, static_optim_backends))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


@functools.cache
def is_machinery(file: str) -> bool:
    """Whether a file is Python's, torch's, a backend's or ours, and no optimizer's own."""
    folders = file.split(os.sep)[:-1]
    if file.startswith(_LIBRARY):
        return folders[-1] != "algorithms"
    installed = re.search(r"(?:site|dist)-packages[/\\](\w+)", file)
    if file.startswith(_TORCH) or (installed and installed[1] in ("torch_xla", "cerebras")):
        return "optim" not in folders[-2:] or file.endswith(("optimizer.py", "scheduler.py"))
    is_standard = file.startswith(_STANDARD_LIBRARY) and not installed
    return is_standard or file.startswith((_VALIDATOR, "<frozen", "<eval_with_key>"))


def innermost(stack: Iterable[traceback.FrameSummary]) -> Location | None:
    """The deepest line of a stack, given outermost first, that is not machinery."""
    for frame in reversed(list(stack)):
        if frame.lineno and not is_machinery(frame.filename):
            return Location(frame.filename, frame.lineno)
    return None


def caller() -> Location | None:
    """The line that is running now, among the code that the validator has called."""
    frame = inspect.currentframe()
    below_validator = False
    while frame is not None:
        file = frame.f_code.co_filename
        if not is_machinery(file):
            return Location(file, frame.f_lineno)
        if below_validator and file.startswith(_VALIDATOR):
            break  # Anything further out called the validator, and is not to blame.
        below_validator = below_validator or not file.startswith(_VALIDATOR)
        frame = frame.f_back
    return None


def changes(
    sensor: Callable[[], Reading], run: Callable[[], object]
) -> list[tuple[Location | None, Reading, Reading]]:
    """Call `run` line by line, and list the lines that change the sensor, with both readings.

    This is slow, so probes use it only to replay a run in which they have seen a fault.
    """
    found: list[tuple[Location | None, Reading, Reading]] = []
    running: list[Location | None] = [None]  # The current line of each frame that is followed.
    reading = sensor()

    def read() -> None:
        nonlocal reading
        before, reading = reading, sensor()
        if reading != before:
            found.append((running[-1], before, reading))

    def follow(frame: FrameType, event: str, _: Any) -> Any:
        if is_machinery(frame.f_code.co_filename):
            return None
        read()
        if event != "call":
            running.pop()
        if event != "return":
            running.append(Location(frame.f_code.co_filename, frame.f_lineno))
        return follow

    debugger = sys.gettrace()
    sys.settrace(follow)
    try:
        with torch.autograd.set_multithreading_enabled(False):  # Follow backward hooks too.
            run()
    finally:
        sys.settrace(debugger)
    read()
    return found


def raised_at(error: BaseException) -> Location | None:
    """The line that an exception came from."""
    return innermost(traceback.extract_tb(error.__traceback__))


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def definition(thing: Callable[..., Any]) -> Location:
    """Where a class or function is defined."""
    # A class's source cannot be found if it claims another module, as some of torch's do.
    for candidate in (inspect.unwrap(thing), inspect.getattr_static(thing, "__init__")):
        with contextlib.suppress(OSError, TypeError):
            return Location(inspect.getfile(candidate), inspect.getsourcelines(candidate)[1])
    return Location("<unknown>", 0)
