"""Files as people write them, and files that must be refused."""

import json

import pytest
import yaml

from static_optim.config import ConfigError
from static_optim.config.loading import MAX_BYTES, load
from static_optim.config.recipe import Recipe

CLEAN = """\
optimizer:
  AdamW:
    betas: [0.8, 0.9]
    correct_bias: false
schedulers:
  - LinearLR:
      initial_learning_rate: 0.0002
      end_learning_rate: 0.0
      total_iters: 1000
"""
ANCHORS = """\
model: {peak: &peak 2e-4, line: &line {end_learning_rate: 0, total_iters: 5}}
optimizer: {AdamW: {betas: [.8, .9], correct_bias: no}}
schedulers:
  LinearLR: {<<: *line, initial_learning_rate: *peak, total_iters: 1e3}
"""


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN, id="clean"),
        pytest.param(CLEAN.replace("\n", "\r\n"), id="crlf"),
        pytest.param(CLEAN.encode("utf-8-sig"), id="bom"),
        pytest.param(CLEAN.encode("utf-16"), id="utf-16"),
        pytest.param(CLEAN.replace("\n", "  # réglé\n").encode("cp1252"), id="comments"),
        pytest.param(f"---\n{CLEAN}---\n", id="markers"),
        pytest.param(CLEAN.replace("0.0002", "2e-4"), id="exponent"),
        pytest.param(CLEAN.replace("1000", "'1_000'").replace("false", '"False"'), id="quoted"),
        pytest.param(CLEAN.upper(), id="capitals"),
        pytest.param(ANCHORS, id="anchors"),
        pytest.param(CLEAN.replace(" ", "\xa0"), id="pasted"),
        pytest.param(json.dumps(yaml.safe_load(CLEAN), indent="\t"), id="json"),
    ],
)
def test_file_reads_like_a_clean_one(write, content):
    recipe = Recipe.read(write(content))
    assert recipe.name == "AdamW"
    assert (recipe.arguments["betas"], recipe.arguments["correct_bias"]) == ((0.8, 0.9), False)
    (schedule,) = recipe.schedules
    assert vars(schedule.curve) == {"initial_val": 2e-4, "end_val": 0.0, "total_iters": 1000}


def doubling(template):
    lines = [f"a{i}: &a{i} {template.format(f'*a{i - 1}')}" for i in range(1, 40)]
    return "\n".join(["a0: &a0 {x: 1}", *lines])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "optimizer: SGD\n", "line 10: duplicate key 'optimizer', also on line 1"),
        (CLEAN + "      total_iters: 5\n", "line 10: duplicate key 'total_iters'"),
        (CLEAN.replace("    betas", "\tbetas"), "line 3"),
        (CLEAN + "---\n" + CLEAN, "one YAML document, found 2"),
        ("# nothing\n", "one YAML document, found 0"),
        (b"\x80\x02\x01 not text", "not a YAML file"),
        ("when: 2024-13-45", "not a YAML file"),
        ("optimizer: !!python/object/apply:math.sqrt [4]", "line 1: could not determine"),
        ("a: &a [*a]", "inside its own anchor"),
        ("[" * 5000 + "]" * 5000, "more than 32 levels"),
        (doubling("[{0}, {0}]"), "more than 100,000 values"),
        (doubling("{{<<: [{0}, {0}]}}"), "more than 100,000 values"),
        ("#" * (MAX_BYTES + 1), "larger than the limit of 1,048,576 bytes"),
    ],
    ids=lambda value: value[:30],
)
def test_file_is_refused(write, content, message):
    with pytest.raises(ConfigError, match=message) as caught:
        load(write(content))
    assert "config.yaml" in str(caught.value)
