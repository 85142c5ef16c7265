"""The examples of the README, the manual and the docstrings run, with no warning."""

import re
import runpy
import shlex
import sys
import textwrap

import matplotlib.pyplot as plt
import pytest
from cases import PAGES, ROOT

from jaxscm.cli import main

LARGE_SWEEPS = "files.md", "sweeps.md"
# In full, the studies take a quarter of an hour.
STUDIES = {"activation": ["--rivals", "relu"], "schedule": []}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith("jaxscm ")]


@pytest.mark.parametrize(
    "page", [x for x in PAGES if blocks(x, "python") or commands(x)], ids=lambda page: page.name
)
def test_page(page, tmp_path, request):
    if page.name in LARGE_SWEEPS:
        request.getfixturevalue("optimized")
    for text in blocks(page, "toml"):
        (tmp_path / "run.toml").write_text(text, "utf-8")
        assert main(["sweep" if "[over]" in text else "solve", "run.toml"]) == 0
    for arguments in commands(page):
        assert main(arguments) == 0, arguments
    exec("\n".join(blocks(page, "python")), {"__name__": "__main__"})


def test_docstrings():
    text = "".join(path.read_text("utf-8") for path in sorted(ROOT.glob("jaxscm/**/*.py")))
    examples = re.findall(r"```python\n(.*?) *```", text, re.S)
    assert len(examples) > 10
    for example in examples:
        exec(textwrap.dedent(example), {"__name__": "__main__"})


def test_the_pictures_of_the_model(tmp_path):
    runpy.run_path(str(ROOT / "docs" / "figures.py"), run_name="__main__")
    shown = re.findall(r"\]\((.*\.png)\)", (ROOT / "docs" / "model.md").read_text("utf-8"))
    assert sorted(path.name for path in tmp_path.glob("*.png")) == sorted(shown)


@pytest.mark.parametrize("name", STUDIES)
def test_a_short_form_of_each_study(name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "studies")
    monkeypatch.setattr(sys, "argv", [name, "--steps", "2", "--dim", "100", *STUDIES[name]])
    runpy.run_path(str(ROOT / "studies" / f"{name}.py"), run_name="__main__")
    assert (tmp_path / "figures" / f"designed-{name}.png").exists()
