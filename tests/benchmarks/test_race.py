"""The race, on a model and batches that a CPU can take."""

import math

import pytest

from benchmarks import corpus
from benchmarks.race import __main__ as race
from benchmarks.race import model, training


@pytest.mark.parametrize(("best", "found"), [(1, 1), (2, 2), (0.5, 0.5), (0.25, 0.25), (64, 8)])
def test_tuning_walks_downhill_for_at_most_four_rates(best, found):
    assert race.tuned(lambda rate: abs(math.log(rate / best)), 1) == found


def test_a_race_on_the_users_text_is_reported_and_resumed(tmp_path, monkeypatch, capsys):
    pytest.importorskip("tokenizers")
    for module in (race, training):
        monkeypatch.setattr(module, "BATCH", 1)
        monkeypatch.setattr(module, "VALIDATION_BATCHES", 1)
    for module in (corpus, model):
        monkeypatch.setattr(module, "CONTEXT", 16)
    flags = "--recipes ScheduleFreeAdamW --steps 3 --seeds 2 --width 64 --depth 1 --device cpu"
    outputs = []
    for _ in range(2):
        race.main([*flags.split(), "--text", __file__, "--out", str(tmp_path)])
        outputs.append(capsys.readouterr().out)
    assert "seed 1" in outputs[0] and "seed 1" not in outputs[1]
    assert "| ScheduleFreeAdamW | " in outputs[1] and outputs[0].endswith(outputs[1])
    assert (tmp_path / "race.png").exists()
