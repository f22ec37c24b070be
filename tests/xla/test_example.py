import re
import runpy
import sys

from torch_xla.debug import metrics


def test_the_example_learns_in_one_graph(request, monkeypatch, capsys):
    script = request.config.rootpath / "examples/train_xla.py"
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", [script.name, "--optimizer", "Lamb", "--steps", "20"])
    metrics.clear_all()
    runpy.run_path(str(script), run_name="__main__")
    output = capsys.readouterr().out
    first, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first - 1
    assert "graphs compiled: 1\nCPU fallbacks: 0\n" in output
