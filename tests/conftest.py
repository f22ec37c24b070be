import functools
import gc
import importlib.util
import os

import pytest
import torch

from static_optim_backends.cuda import snapshot
from tests import speed

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

# Their pins conflict with the others', so scripts/test gives each an environment.
NEEDED = dict(
    xla=["torch_xla"],
    torchax=["torchax", "optax"],
    cerebras=["cerebras"],
    torchtitan=["torchtitan"],
)
collect_ignore = [
    folder for folder, names in NEEDED.items() if not all(map(importlib.util.find_spec, names))
]


def pytest_sessionstart():
    speed.configure()
    snapshot.library().result()  # or which steps it serves would depend on the compiler's speed


@pytest.fixture(scope="module", autouse=True)
def fresh_compiler():
    """Dynamo makes a size dynamic once it has seen two, and files share workers by chance."""
    torch.compiler.reset()


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Collections, and the search for a parameter's module, then pass over all that is imported."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    item.runtest = functools.partial(speed.in_a_large_frame, item.runtest)
    return (yield)


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules report leaks at exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
