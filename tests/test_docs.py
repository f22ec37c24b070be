"""The Python in the manual runs: each page's blocks in order, as one script."""

import doctest
import importlib.util
import inspect
import multiprocessing
import os
import re
import runpy
from pathlib import Path

import pytest

import static_optim
from static_optim import authoring, schedules
from tests import speed

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PLATFORMS = {"xla.md": "torch_xla", "tpu.md": "optax", "cerebras.md": "cerebras"}


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


def runnable_here():
    """A platform's environment runs that platform's page, and the main one all the others."""
    own = [name for name, package in PLATFORMS.items() if importlib.util.find_spec(package)]
    names = own or [page.name for page in PAGES if page.name not in PLATFORMS]
    return [page for page in PAGES if page.name in names and code_of(page)]


def run_script(path):
    os.chdir(path.parent)
    speed.configure()
    speed.in_a_large_frame(lambda: runpy.run_path(path.name, run_name="__main__"))


@pytest.mark.parametrize("page", runnable_here(), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    (script := tmp_path / "page.py").write_text(code_of(page))
    context = multiprocessing.get_context("spawn") if page.name in PLATFORMS else speed.forks()
    (process := context.Process(target=run_script, args=[script])).start()
    process.join()
    assert process.exitcode == 0


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    links = [
        (page.name, page.parent / file if file else page, anchor)
        for page in PAGES
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text())
    ]
    assert links and [link for link in links if not link[1].exists()] == []
    assert [link for link in links if link[2] and link[2] not in anchors(link[1])] == []


@pytest.mark.filterwarnings("ignore:CosineAnnealingWarmRestarts")
def test_each_public_class_has_an_example_that_runs():
    public = {
        vars(each)[name]
        for each in (static_optim, authoring, schedules)
        for name in each.__all__
        if inspect.isclass(vars(each)[name])
    }
    ours = [each for each in public - {authoring.Options} if "static_optim" in each.__module__]
    runner = doctest.DocTestRunner()
    for each in [*ours, static_optim.from_config]:
        example = doctest.DocTestParser().get_doctest(
            each.__doc__, {"__name__": "example"}, each.__name__, None, None
        )
        assert example.examples, each
        assert runner.run(example).failed == 0, each
    assert len(ours) > 45
