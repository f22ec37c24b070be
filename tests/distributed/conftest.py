"""A test with an argument `world` runs on each of that many gloo ranks."""

import inspect

import pytest

from tests.distributed import ranks


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    names = inspect.signature(pyfuncitem.function).parameters
    if "world" not in names:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    ranks.ranks_of(arguments["world"]).run(pyfuncitem.function, **arguments)
    return True


def pytest_sessionfinish():
    for group in list(ranks.started.values()):
        group.stop()
