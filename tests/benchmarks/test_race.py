"""The race, on a model and batches that a CPU can take."""

import math

import pytest

from benchmarks import corpus
from benchmarks.race import __main__ as race
from benchmarks.race import model, training


def test_the_search_walks_each_rate_downhill_for_at_most_three_moves():
    def loss_at(rates):
        return sum(abs(math.log(x / best)) for x, best in zip(rates, (1, 4, 0.25, 64), strict=True))

    assert race.tuned(loss_at, race.Rates(1, 1, 1, 1)) == (1, 4, 0.25, 8)


def test_a_race_on_the_users_text_is_reported_and_resumed(tmp_path, monkeypatch, capsys):
    pytest.importorskip("tokenizers")
    for module in (race, training):
        monkeypatch.setattr(module, "BATCH", 1)
        monkeypatch.setattr(module, "VALIDATION_BATCHES", 1)
    for module in (corpus, model):
        monkeypatch.setattr(module, "CONTEXT", 16)
    monkeypatch.setattr(race, "MOST_MOVES", 0)  # the search has its own test
    monkeypatch.setattr(race, "STRIDE", 2)
    flags = "--recipes Muon --steps 2 --seeds 2 --width 64 --depth 1 --device cpu"
    outputs = []
    for _ in range(2):
        race.main([*flags.split(), "--text", __file__, "--out", str(tmp_path)])
        outputs.append(capsys.readouterr().out)
    assert "seed 2" in outputs[0] and "seed 2" not in outputs[1]
    assert "| Muon | " in outputs[1] and outputs[0].endswith(outputs[1])
    assert (tmp_path / "race.png").exists()
