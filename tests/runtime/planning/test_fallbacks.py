"""A fast path that cannot start costs speed and one warning, never the run."""

import importlib.util
import os
import subprocess
import sys
import threading
import warnings

import pytest
import torch

from static_optim import SGD, AdamW, torch_private
from static_optim_backends import cuda
from static_optim_backends.cuda import snapshot
from tests.support import DEVICE, parameters, set_gradients

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def trains(**options):
    ours, theirs = parameters(), parameters()
    for params, optimizer in ((ours, AdamW(ours, **options)), (theirs, torch.optim.AdamW(theirs))):
        for seed in range(3):
            set_gradients(params, seed)
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    for cache in (cuda.obstacle, torch_private.warn_once):
        cache.cache_clear()
    yield
    cuda.obstacle.cache_clear()


def assert_warns_once_and_trains(cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trains(), trains()
    assert sum(cause in str(warning.message) for warning in caught) == 1


@needs_triton
def test_an_old_triton(monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.1.0")
    with pytest.raises(ValueError, match=r"Triton 3\.2 or later"):
        trains(backend="triton")
    if DEVICE == "cuda":
        assert_warns_once_and_trains("Triton 3.2 or later")


@pytest.mark.gpu
def test_an_old_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (7, 5))
    assert_warns_once_and_trains("sm_75")


@pytest.mark.gpu
def test_no_c_compiler(tmp_path):
    program = f"import {__name__} as t; t.assert_warns_once_and_trains('cannot launch a kernel')"
    missing = dict.fromkeys(("CC", "CXX"), str(tmp_path / "missing"))
    caches = dict.fromkeys(("TRITON_CACHE_DIR", "XDG_CACHE_HOME"), str(tmp_path))
    subprocess.run([sys.executable, "-c", program], env=os.environ | missing | caches, check=True)


@pytest.mark.parametrize(
    "name",
    [
        "torch._C._dynamo.guards.TensorGuards",
        "torch._C._len_torch_dispatch_stack",
        "torch._dynamo.eval_frame.skip_code",
    ],
)
def test_a_private_name_that_is_gone(monkeypatch, name):
    trains()  # imports what torch itself needs it for
    monkeypatch.delattr(name)
    with pytest.warns(UserWarning, match="has changed a private name") as caught:
        params = parameters()
        expected = [param.detach() - 2 for param in params]
        for param in params:
            param.grad = torch.ones_like(param)
        SGD(params, lr=1).step(), SGD(params, lr=1).step()
    assert len(caught) == 1
    torch.testing.assert_close([param.detach() for param in params], expected)


def test_a_truncated_library_in_the_cache_is_built_again(monkeypatch, tmp_path):
    whole = snapshot._build()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "static_optim").mkdir()
    (tmp_path / "static_optim" / whole.name).write_bytes(whole.read_bytes()[:5000])
    assert snapshot.library.__wrapped__().result().addresses([torch.ones(1)])


@needs_triton
def test_rules_that_are_traced_at_once_in_several_threads_get_kernels():
    barrier, paths = threading.Barrier(4), []

    def build():
        class Fresh(AdamW):
            rule = staticmethod(lambda *arguments: AdamW.rule(*arguments))

        barrier.wait()
        paths.extend(path.backend for path in Fresh(parameters(), backend="triton").paths())

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    threads = [threading.Thread(target=build) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    sys.setswitchinterval(interval)
    assert paths == ["triton"] * 8
