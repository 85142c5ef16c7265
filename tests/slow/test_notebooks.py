"""Each notebook runs in a kernel of its own, with no warning from jaxscm."""

import nbformat
import pytest
from cases import ROOT, TESTS
from nbclient import NotebookClient

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
LONG_RUNNING = "introduction.ipynb", "sweeps.ipynb"
PREAMBLE = f"""
import sys, warnings
sys.path.insert(0, {str(TESTS)!r})
import quick_compile
warnings.filterwarnings("error", category=UserWarning, module="__main__")
"""


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(path, tmp_path, monkeypatch):
    if path.name in LONG_RUNNING:
        monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "0")
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(PREAMBLE))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
