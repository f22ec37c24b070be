import importlib
from pathlib import Path

import pytest
import torch

import static_optim
from static_optim_checks import exported_optimizers

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("train_gpt")


@pytest.fixture
def brief(example, monkeypatch):
    """Runs the example eagerly on a narrower model, and returns the fall in validation loss."""
    full_size = example.GPT
    monkeypatch.setattr(example, "GPT", lambda context: full_size(context, width=16, depth=1))
    monkeypatch.setattr(example, "plot", lambda *arguments: None)

    def run(*arguments):
        losses = example.main(["--no-compile", "--device=cpu", "--steps=20", *arguments])
        return losses.validation[0] - losses.validation[20]

    return run


def test_trains_as_one_inductor_graph(example, capsys):
    losses = example.main(["--device=cpu", "--steps=25"])
    assert losses.validation[25] < 3.2 < 5 < losses.validation[0]
    printed = capsys.readouterr()
    assert "graphs compiled: 1\n" in printed.out
    assert f"-> {losses.validation[25]:.3f}" in printed.out
    assert "25/25" in printed.err
    assert Path("runs/gpt_adamw.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("error:.*(no Hessian|no statistics)")
@pytest.mark.parametrize("name", exported_optimizers())
def test_every_optimizer_learns_at_its_default_rate(brief, name, capsys):
    assert brief("--optimizer", name.lower()) > 0.1
    assert capsys.readouterr().out.startswith(name)


@pytest.mark.parametrize("name", ["Muon", "Sinkhorn"])
def test_adamw_takes_the_rest(example, name):
    model = example.GPT(depth=1)
    first, second = example.build_optimizers(name, model, None)
    assert (type(first), type(second)) == (getattr(static_optim, name), static_optim.AdamW)
    assert sorted(map(id, [*first.state, *second.state])) == sorted(map(id, model.parameters()))


def test_takes_a_config_and_a_text(brief, capsys):
    Path("run.yaml").write_text("optimizer: {Lion: {lr: 1e-2}}")
    Path("text").write_text("abc" * 1000)
    assert brief("--config=run.yaml", "--text=text") > 2
    printed = capsys.readouterr().out
    assert printed.startswith("Lion") and "2,700 bytes" in printed
    assert "through plain (it is on cpu)" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text=absent"], "No such file"),
        (["--text=short"], "too short"),
        (["--config=absent"], "absent"),
        (["--config=absent", "--lr=1"], "--lr cannot be used with --config"),
        (["--lr=-1"], "lr must be"),
        (["--steps=0"], "at least 1"),
    ],
)
def test_bad_input_is_named(brief, arguments, message, capsys):
    Path("short").write_text("x" * 640)
    with pytest.raises(SystemExit):
        brief(*arguments)
    assert message in capsys.readouterr().err


def test_stops_when_the_loss_diverges(brief):
    with pytest.raises(SystemExit, match="lower the learning rate"):
        brief("--optimizer=SGD", "--lr=1e30")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", ["AdamW", "SophiaG", "Hybrid"])
def test_trains_through_triton(example, name, capsys):
    losses = example.main(["--optimizer", name, "--steps=200"])
    assert losses.validation[200] < 2.6
    printed = capsys.readouterr().out
    assert "through triton" in printed and "through plain" not in printed
    assert "graphs compiled: 0\n" in printed


def test_the_bad_batch_is_found_and_skipped(example, capsys):
    taken, skipping = (
        importlib.import_module("bad_batch").main(["--steps=72", "--bad-step=66"]).values()
    )
    assert "largest at step 66, in head.weight" in capsys.readouterr().out
    assert (taken.skipped, skipping.skipped) == (0, 1)
    assert skipping.losses[-1] < taken.losses[-1] - 0.05
    assert Path("runs/bad_batch.png").exists()
