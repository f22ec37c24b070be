from tests.distributed.conftest import pytest_pyfunc_call, pytest_sessionfinish  # noqa: F401
