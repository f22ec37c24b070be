import importlib
from pathlib import Path

import pytest


@pytest.mark.parametrize("world", [2])
def test_a_resumed_run_goes_on_where_it_stopped(world, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples")
        train = importlib.import_module("train_distributed").train
    first = train(2, tmp_path, "cpu")
    (tmp_path / "step-000000003").mkdir(exist_ok=True)  # as an interrupted save leaves it
    second = train(4, tmp_path, "cpu")
    assert list(second) == [4]
    assert second[4] < first[2] - 0.3
