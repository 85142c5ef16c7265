"""The package's layers, and what follows from declaring a field."""

import ast
import collections
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cases import DATA

import jaxscm as scm

PACKAGE = Path(scm.__file__).parent
SOURCES = {path: ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}
# Each part may import from itself and from the rows before its own.
LAYERS = [
    ["_core", "_version"],
    ["activations", "schedules"],
    ["averages"],
    ["model", "methods"],
    ["flow", "terms"],
    ["solver"],
    ["curves"],
    ["results"],
    ["objectives"],
    ["analysis", "simulation", "design", "sweeps", "equilibrium", "saad_solla", "trainable"],
    ["plot", "comparison"],
    ["__init__"],
    ["cli"],
    ["__main__"],
]
ROW = {part: row for row, parts in enumerate(LAYERS) for part in parts}


def imported_parts(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "A relative import would escape this test."
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, part, *_ = f"{prefix}{alias.name}.__init__".split(".")
                if package == "jaxscm":
                    yield part if part in ROW else "__init__"


def test_imports_run_one_way():
    edges = {
        (path.relative_to(PACKAGE).parts[0].removesuffix(".py"), part)
        for path, tree in SOURCES.items()
        for part in imported_parts(tree)
    }
    assert ("curves", "model") in edges
    assert {(a, b) for a, b in edges if a != b and ROW[b] >= ROW[a]} == set()
    assert ("simulation", "averages") not in edges


def imported_modules(module, seen):
    """All of our modules that importing this one runs, but for the top package itself."""
    path = PACKAGE.parent.joinpath(*module.split("."))
    tree = SOURCES.get(path.with_suffix(".py")) or SOURCES.get(path / "__init__.py")
    if tree is not None and module not in seen and module != "jaxscm":
        seen.add(module)
        imported_modules(module.rpartition(".")[0], seen)
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                for name in (node.module, *(f"{node.module}.{x.name}" for x in node.names)):
                    imported_modules(name, seen)
    return seen


def test_the_solver_knows_nothing_of_the_model():
    seen = set()
    for path in (PACKAGE / "solver").glob("[a-z]*.py"):
        imported_modules(f"jaxscm.solver.{path.stem}", seen)
    assert "jaxscm.flow.base" in seen
    assert {module.split(".")[1] for module in seen} == {"_core", "schedules", "flow", "solver"}


def test_private_names_of_libraries_stand_in_one_file():
    private = re.compile(r"jax\._src|diffrax\._|equinox\.internal|\._loop\b|xla_cpu_|xla_metadata")
    found = [path.name for path in SOURCES if private.search(path.read_text("utf-8"))]
    assert found == ["internals.py"]


def test_one_name_has_one_class():
    nodes = (node for tree in SOURCES.values() for node in tree.body)
    counts = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert counts["Scenario"] == 1
    assert [name for name, count in counts.items() if count > 1] == []


NEW_TERM = """
class OutputDecay(_RateTerm):
    def rates(self, rates, now):
        return rates.plus(v=-self.rate * now.state.v)

    def step(self, change, example):
        return change.plus(v=-self.rate / example.dim * example.weights.v)


class Scenario("""
NEW_FIELD = """    v_decay: Rate = fields.rate(r"\\lambda", "The decay of v.", OutputDecay)
    terms: Terms ="""
USES = """
import json, shutil, sys, zipfile
import numpy as np, pytest, stores
from cases import ALPHA, DATA, START, scenario
import jaxscm as scm
from jaxscm.cli import main

assert not scm.__file__.startswith(sys.argv[1])
plain, exact = scenario("erf"), np.exp(-0.01 * ALPHA)
new = plain.replace(v_decay=0.01)
assert "v_decay=0.01" in repr(new) and "v_decay" not in repr(plain)
curve = scm.solve(new, START, ALPHA)
np.testing.assert_allclose(curve.v[:, 0], exact, atol=1e-7)
np.testing.assert_allclose(scm.simulate(new, START, ALPHA, dim=50).v[0, :, 0], exact, atol=1e-3)
table = scm.sweep(plain, START, ALPHA, {"v_decay": [0, 0.01]})
np.testing.assert_allclose(table.v[1, :, 0], exact, atol=1e-7)
assert scm.plot.phase_diagram(table).get_xlabel() == r"$\\lambda$"

open("run.toml", "w").write('[scenario]\\nstudent = "erf"\\nv_decay = 0.01')
assert main(["solve", "run.toml", "--out", "number.nc"]) == 0
assert scm.load("number.nc").scenario.v_decay == 0.01
flag = ["--v-decay", "piecewise_constant(times=[50], values=[0.01, 0])"]
assert main(["solve", "run.toml", *flag, "--out", "schedule.nc"]) == 0
np.testing.assert_allclose(scm.load("schedule.nc").v[-1], np.exp(-0.5), atol=1e-7)

for analysis in (scm.critical_eta, lambda x: scm.fixed_point(x, START)):
    with pytest.raises(ValueError, match="does not support v_decay"):
        analysis(new.replace(small_eta=False))
assert scm.load(DATA / "formats" / "curve-v1.nc").scenario.v_decay == 0
for name, arguments in stores.UNFINISHED.items():
    with zipfile.ZipFile(stores.sample(name) / "sweep.npz") as manifest:
        assert stores.identity_of(arguments) == json.loads(manifest.read("about.json"))["identity"]
shutil.copytree(stores.sample(name := "store-v2-unfinished-term"), "store")
assert not stores.run("store", **stores.UNFINISHED[name]).status.any()
"""


@pytest.mark.slow
def test_a_new_built_in_rate_takes_one_file(tmp_path):
    file = shutil.copytree(PACKAGE, tmp_path / "jaxscm") / "model" / "scenario.py"
    text = file.read_text("utf-8").replace("\nclass Scenario(", NEW_TERM)
    file.write_text(text.replace("    terms: Terms =", NEW_FIELD), "utf-8")
    env = os.environ | {"PYTHONPATH": str(DATA.parent), "MPLBACKEND": "Agg"}
    subprocess.run([sys.executable, "-c", USES, PACKAGE], cwd=tmp_path, env=env, check=True)
    for name in ("number.nc", "schedule.nc"):  # Without the rate, they must not load as plain runs.
        with pytest.raises(ValueError, match=r"holds v_decay.*upgrade jaxscm"):
            scm.load(tmp_path / name)
