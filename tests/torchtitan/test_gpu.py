"""torchtitan's own trainer on one GPU, with its attention kernel and its CUDA graphs."""

import pytest

from tests.distributed.ranks import alone_on_the_gpu
from tests.torchtitan.runs import assert_follows, assert_resumes, losses, trainer_for

pytestmark = pytest.mark.gpu
STEPS = range(1, 6)


@pytest.fixture(scope="module", autouse=True)
def rank():
    with alone_on_the_gpu():
        yield


def repeatable(config):
    config.debug.deterministic = True


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize(("ours", "reference"), [("AdamW", "torch"), ("Hybrid", "Hybrid")])
def test_it_trains_through_the_kernels_and_resumes(ours, reference, captured, tmp_path, caplog):
    """The graph is captured at step 3, and the rate changes after that."""
    caplog.set_level("INFO", "torchtitan")
    arguments = ["--length=128", f"--optimizer={reference}"]
    expected = losses(trainer_for(tmp_path / "reference", *arguments, edit=repeatable))
    arguments += [f"--optimizer={ours}", *["--cuda-graph"] * captured]
    logged, optimizer = assert_resumes(tmp_path / "ours", *arguments, edit=repeatable)
    assert logged[5][0] < logged[1][0] - 1
    assert_follows(logged, expected, STEPS)
    assert ("Recorded CUDA graph optimizer" in caplog.text) == captured
    assert {path.backend for path in optimizer.paths()} == {"triton"}
