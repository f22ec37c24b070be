import argparse
from pathlib import Path

import pytest

from static_optim.config import command

EXAMPLES = Path(__file__).parents[2] / "examples" / "configs"


def run(*arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args([str(argument) for argument in arguments]))


def test_prints_the_resolved_optimizer_and_schedule(capsys):
    assert run(EXAMPLES / "adamw_cosine.yaml") == 0
    printed = capsys.readouterr().out
    for expected in [
        "AdamW: static_optim.AdamW",
        "eps = 1e-08",
        "correct_bias = True",
        "max_grad_norm = 1.0",
        "from step 30: CosineDecay(initial_val=0.003, end_val=0.0003, total_iters=570)",
        "step 600: 0.0003",
    ]:
        assert expected in printed


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.name)
def test_reads_every_example_without_a_warning(path, capsys):
    assert run(path, "--steps", 40) == 0
    captured = capsys.readouterr()
    assert "step 40: " in captured.out
    assert not captured.err


def test_plots_both_kinds_of_schedule(tmp_path):
    pytest.importorskip("matplotlib")
    assert run(EXAMPLES / "lamb_tags.yaml", "--plot", tmp_path / "curves.svg") == 0
    drawing = (tmp_path / "curves.svg").read_text()
    assert all(label in drawing for label in ("lr of biases", "weight_decay of weights"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("AdamW: {beta: [0.9, 0.99]}", "AdamW.beta: unknown key 'beta'"),
        ("AdamW: {betas: [0.9, 1.5]}", "betas[1] must be"),
    ],
)
def test_a_fault_is_one_line_and_a_failing_status(tmp_path, capsys, content, message):
    if content:
        (tmp_path / "config.yaml").write_text(content)
    assert run(tmp_path / "config.yaml") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
