import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import xarray
from cases import ALPHA, DATA, START, scenario, without_our_cache

import jaxscm as scm
from jaxscm.cli import main
from jaxscm.cli.config import parse
from jaxscm.cli.over import swept_problem
from jaxscm.sweeps.grid import Grid

BASE = """
[scenario]
student = "erf"
T = "graded"
M = 2
small_eta = true

[solve]
alpha_max = 100
points = 11
"""
FIXED = BASE + "[start]\nQ = [[0.1, 0], [0, 0.2]]\nR = [[1e-3, 0], [0, 1e-3]]\n"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(text, *flags, command="sweep"):
    with open("a.toml", "w", encoding="utf-8") as file:
        file.write(text)
    return main([command, "a.toml", "--out", "out.nc", *flags])


def test_lists_and_ranges_give_what_python_gives(capsys):
    text = FIXED + "[over]\nETA = {from = 0.5, to = 2, points = 3, log = true}\ndrift = [0, 0.01]"
    assert run(text, "--store", "store", "--plot", "map.png", "--target", "0.01") == 0
    assert "6: 3 eta x 2 drift" in capsys.readouterr().out
    over = {"eta": [0.5, 1, 2], "drift": [0, 0.01]}
    expected = scm.sweep(scenario("erf"), START, ALPHA, over, target=0.01)
    for path in ("out.nc", "store"):
        xarray.testing.assert_allclose(scm.load(path), expected, atol=1e-9)
    assert os.path.getsize("map.png") > 5000


def test_widths_and_seeds_draw_the_starts_that_solve_draws():
    assert run(BASE + "[over]\nK = [1, 2]\nseed = {from = 3, to = 5}") == 0
    table = scm.load("out.nc")
    assert dict(table.status.sizes) == {"K": 2, "seed": 3}
    assert run(BASE, "--seed", "4", command="solve") == 0
    np.testing.assert_allclose(table.R.sel(K=2, seed=4), scm.load("out.nc").R, atol=1e-9)
    assert np.isnan(table.R.sel(K=1, seed=4)[:, 1]).all()


def test_points_keep_what_they_leave_out():
    text = FIXED + '[[points]]\neta = 2\n[[points]]\nstudent = "relu"\nweight-decay = 0.01'
    assert run(text, "--keep", "final_error, final_R") == 0
    table = scm.load("out.nc")
    assert (table.eta.values.tolist(), table.student.values.tolist()) == ([2, 1], ["erf", "relu"])
    curve = scm.solve(scenario("relu", weight_decay=0.01), START, ALPHA)  # The teacher follows.
    np.testing.assert_allclose(table.final_R[1], curve.final.R, atol=1e-9)


def test_version_1_of_the_file_still_runs():
    assert main(["sweep", str(DATA / "formats" / "sweep-v1.toml"), "--out", "out.nc"]) == 0
    table = scm.load("out.nc")
    assert dict(table.time_to_error.sizes) == {"eta": 3, "student.slope": 2}
    curve = scm.solve(scenario("leaky_relu:0.1", "relu", eta=2), START, ALPHA)
    assert table.final_error[2, 1].item() == pytest.approx(float(curve.eps_g[-1]), abs=1e-9)


def test_a_second_process_takes_the_solver_from_the_cache(tmp_path):
    (tmp_path / "a.toml").write_text(FIXED + "[over]\neta = [1, 2]")
    environment = without_our_cache()
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    command = [sys.executable, "-m", "jaxscm", "sweep", "a.toml"]
    logs = [subprocess.run(command, env=environment, capture_output=True, check=True) for _ in "12"]
    hit = b"cache hit for 'jit__solve_batch'"
    assert [hit in log.stderr for log in logs] == [False, True]


MISTAKES = {
    "needs either [over]": "",
    "or [[points]]": "[over]\neta = [1]\n[[points]]\neta = 1",
    "Did you mean 'eta'": "[over]\netta = [1]",
    "must be a list of values": "[over]\neta = 1",
    "needs its number of points": "[over]\neta = {from = 0.1, to = 1}",
    "Did you mean 'points'": "[over]\neta = {from = 0.1, to = 1, point = 3}",
    "must lie above 0": "[over]\neta = {from = 0, to = 1, points = 3, log = true}",
    "past the limit of 10,000,000": "[over]\neta = {from = 0, to = 1000000000000}",
    "past the limit of 100,000": "[over]\nseed = {from = 0, to = 1000000}",
    "swept twice": "[over]\neta = [1]\nETA = [2]",
    "is negative": "[over]\neta = [1, -1]",
    "Unknown variable 'epsg'": '[over]\neta = [1]\n[sweep]\nkeep = ["epsg"]',
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message, capsys):
    assert run(BASE + MISTAKES[message], "--store", "store") == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert os.listdir() == ["a.toml"]


@pytest.mark.parametrize(
    ("flags", "command", "message"),
    [
        (["--eta", "3"], "sweep", "eta is swept in the file"),
        (["--plot", "a.png", "--keep", "Q"], "sweep", "--plot needs eps_g"),
        ([], "solve", "jaxscm sweep"),
        ([], "simulate", "jaxscm sweep"),
    ],
)
def test_a_command_that_does_not_fit_the_file(flags, command, message, capsys):
    assert run(BASE + "[over]\neta = [1, 2]", *flags, command=command) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "flags", "said"),
    [
        (FIXED + "[over]\nseed = [0, 1]", [], "warning: seed replaces the file's Q and R"),
        (FIXED + "[[points]]\noverlap = 0.01", [], "warning: overlap replaces the file's Q and R"),
        (FIXED + "[over]\neta = [1]", ["--dim", "50"], "warning: dim replaces the file's Q and R"),
        (BASE + "[over]\nseed = [0]", ["--Q", "[[1]]"], "error: seed is swept in the file"),
        (FIXED + "[over]\nstart.v = [[1, 1]]", ["--v", "1,2"], "error: start.v is swept"),
        (BASE + "[over]\nK = {from = 2, to = 9, points = 3}", [], "range of K holds 5.5"),
        (BASE + "[over]\nK = [2.5]", [], "error: K must be a whole number"),
        (BASE + "[over]\nteacher_v = [[1]]", [], "give each in [[points]]."),
        (BASE + "[over]\nsmall_eta = ['yes']", [], "true or false, without quotes"),
        ("[[points]]\nstudent = 'erf'\n[[points]]\neta = 1", [], "A point has no student"),
        (
            BASE + "[over]\nseed = {from = 0, to = 9999999}\neta = {from = 0, to = 9999999}",
            [],
            "past the limit",
        ),
    ],
    ids=lambda x: x[-24:] if isinstance(x, str) else "",
)
def test_no_setting_is_dropped_without_a_word(text, flags, said, capsys):
    with warnings.catch_warnings(action="default"):
        assert run(text, *flags) == (0 if "warning" in said else 2)
    assert said in capsys.readouterr().err


def points_of(text):
    config = parse(text)
    problem, axes = swept_problem(config, {})
    grid = Grid(problem.scenario, problem.start, axes)
    return [grid.problem(n) for n in range(len(grid))]


def test_a_logarithmic_range_of_widths():
    text = "[scenario]\nstudent = 'erf'\n[over]\nK = {from = 2, to = 32, points = 5, log = true}"
    assert [start.R.shape for _, start in points_of(text)] == [(2**n,) * 2 for n in range(1, 6)]


@pytest.mark.parametrize(
    ("swept", "teachers"),
    [
        ("[over]\nstudent.beta = [2, 3]", ["swish(beta=2)", "swish(beta=3)"]),
        ("[over]\nstudent.beta = [2]\nteacher.beta = [3]", ["swish(beta=3)"]),
        ("[over]\nstudent.beta = [2]\nteacher = ['relu']", ["relu"]),
        (
            "[[points]]\nteacher = 'relu'\nstudent.beta = 2\n[[points]]\nstudent.beta = 3\n"
            "[[points]]\nstudent = 'tanh'\n[[points]]\neta = 2",
            ["relu", "swish(beta=3)", "tanh", "swish(beta=1)"],
        ),
    ],
)
def test_a_teacher_that_is_not_given_follows_the_student(swept, teachers):
    found = points_of(f"[scenario]\nstudent = 'swish'\n{swept}")
    assert [repr(problem.teacher) for problem, _ in found] == teachers
