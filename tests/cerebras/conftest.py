import cerebras.pytorch as cstorch
import pytest


@pytest.fixture(scope="session")
def cpu_backend(tmp_path_factory):
    """Cerebras's CPU backend in this process. Tests that need another use `in_own_process`."""
    return cstorch.backend("CPU", artifact_dir=tmp_path_factory.mktemp("cerebras"))
