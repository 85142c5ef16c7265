"""What follows from declaring a field, tried on a copy of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cases import DATA

import jaxscm as scm

PACKAGE = Path(scm.__file__).parent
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

with pytest.raises(ValueError, match="does not support v_decay"):
    scm.analysis.convergence(new.replace(small_eta=False))
np.testing.assert_allclose(scm.fixed_point(new, START).state.v, 0, atol=1e-6)
assert scm.load(DATA / "formats" / "curve-v1.nc").scenario.v_decay == 0
for name, arguments in stores.UNFINISHED.items():
    with zipfile.ZipFile(stores.sample(name) / "sweep.npz") as manifest:
        assert stores.identity_of(arguments) == json.loads(manifest.read("about.json"))["identity"]
shutil.copytree(stores.sample(name := "store-v2-unfinished-term"), "store")
assert not stores.run("store", **stores.UNFINISHED[name]).status.any()
"""


def test_a_new_built_in_rate_takes_one_file_and_every_store_still_resumes(tmp_path):
    file = shutil.copytree(PACKAGE, tmp_path / "jaxscm") / "model" / "scenario.py"
    text = file.read_text("utf-8").replace("\nclass Scenario(", NEW_TERM)
    file.write_text(text.replace("    terms: Terms =", NEW_FIELD), "utf-8")
    env = os.environ | {"PYTHONPATH": str(DATA.parent), "MPLBACKEND": "Agg"}
    subprocess.run([sys.executable, "-c", USES, PACKAGE], cwd=tmp_path, env=env, check=True)
    for name in ("number.nc", "schedule.nc"):  # Without the rate, they must not load as plain runs.
        with pytest.raises(ValueError, match=r"holds v_decay.*upgrade jaxscm"):
            scm.load(tmp_path / name)
