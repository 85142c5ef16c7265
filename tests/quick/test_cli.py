import subprocess
import sys

import numpy as np
import pytest
from cases import DATA, references, without_our_cache

import jaxscm as scm
from jaxscm.cli import config, main, problem

SAMPLE = (DATA / "formats" / "scenario-v1.toml").read_text()
RELU = ["solve", "--student", "ReLU", "--small-eta", "--points", "11"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_main_job_in_a_fresh_process(tmp_path):
    arguments = ["solve", "--example", "gelu-learns-swish", "--out", "run.nc", "--plot", "run.png"]
    environment = without_our_cache() | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "jaxscm", *arguments]
    result = subprocess.run(command, env=environment, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    curve = scm.load("run.nc")
    assert f"{curve.eps_g[-1]:.6g} at alpha = 100".encode() in result.stdout
    expected = references()["gelu-learns-swish"]["expected"]
    np.testing.assert_allclose(curve.eps_g[-1], expected["eps_g"][-1], rtol=1e-6)
    np.testing.assert_allclose(curve.R[::40], expected["R"], atol=1e-6)
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_importing_the_library_loads_no_plotting_or_file_library():
    program = "import sys, jaxscm; print({'matplotlib', 'xarray', 'typer'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_flags_alone():
    flags = ["--T", "Graded", "--Q", "[[0.1,0],[0,0.2]]", "--R", "[[1e-3,0],[0,1e-3]]"]
    assert main([*RELU, *flags, "--out", "run.nc"]) == 0
    expected = references()["graded-relu"]["expected"]["Q"]
    np.testing.assert_allclose(scm.load("run.nc").Q, expected, atol=1e-6)


@pytest.mark.filterwarnings("always:overlap replaces")
def test_flags_override_a_file(tmp_path, capsys):
    (tmp_path / "a.toml").write_text(SAMPLE)
    flags = ["--eta", "0.25", "--overlap", "1e-6", "--out", "run.nc"]
    assert main(["solve", "a.toml", *flags]) == 0
    assert "overlap replaces the file's Q and R" in capsys.readouterr().err
    curve = scm.load("run.nc")
    assert (curve.scenario.eta, curve.scenario.weight_decay) == (0.25, 0.001)
    assert 0 < curve.start.R.max() < 1e-6


def test_a_failed_run_writes_only_when_asked(tmp_path, capsys):
    arguments = [*RELU, "--max-steps", "40", "--progress", "--out", "run.nc"]
    assert main(arguments) == 1
    report = capsys.readouterr().err
    assert "%" in report
    assert "used up its 40 steps at α = " in report
    assert not list(tmp_path.iterdir())
    assert main([*arguments, "--no-throw"]) == 1
    assert scm.load("run.nc").status == scm.Status.MAX_STEPS


@pytest.mark.filterwarnings("always")
def test_a_warning_is_one_line(capsys):
    assert main([*RELU, "--overlap", "1e-18"]) == 0
    assert capsys.readouterr().err.startswith("warning: The start tells teacher units")


@pytest.mark.parametrize("name", config.example_texts())
def test_each_example_is_listed_and_valid(name, capsys):
    assert main(["examples"]) == 0
    assert name in capsys.readouterr().out
    assert main(["examples", name.upper()]) == 0
    run = problem.build(config.parse(capsys.readouterr().out))
    assert scm.generalization_error(run.scenario, run.start) > 0.1


@pytest.mark.parametrize(
    "data",
    [
        SAMPLE.encode(),
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        SAMPLE.replace(" ", "\xa0").encode(),
        ("# Müller\n" + SAMPLE).encode("cp1252"),
        SAMPLE.replace("[start]", "[Start]").replace("weight_decay", "Weight-Decay").encode(),
    ],
    ids=["plain", "BOM", "UTF-16", "CRLF", "non-breaking spaces", "Windows-1252", "letter case"],
)
def test_format_version_1_in_any_encoding(data, tmp_path):
    (tmp_path / "a.toml").write_bytes(data)
    run = problem.build(config.read_file(tmp_path / "a.toml"))
    assert repr(run.scenario) == (
        "Scenario(student=leaky_relu(slope=0.1), teacher=relu, T=[[1, 0], [0, 2]], eta=0.5, "
        "small_eta=True, weight_decay=0.001, teacher_v=[1, 0.5])"
    )
    assert (
        repr(run.start)
        == "State(Q=[[0.1, 0], [0, 0.2]], R=[[0.001, 0], [0, 0.001]], v=[1, 2], alpha=0)"
    )
    assert (run.alpha.tolist(), run.options) == (list(range(0, 51, 5)), {"rtol": 1e-8})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "No student is given"),
        ("--student gleu", "Did you mean 'gelu'"),
        ("--student tanh --method closed-form", "no closed form"),
        ("--student erf --eta fast", "Cannot read eta from 'fast'"),
        ("--student erf --eta power_lw(eta0=1)", "Did you mean 'power_law'"),
        ("--student erf --eta power_law(eta=1)", "Did you mean 'eta0'"),
        ("--student erf --eta power_law(z=1)", "lacks an argument"),
        ("--student erf --eta power_law(eta0=exit())", "Cannot read eta"),
        ("--student erf --drift fast", "Cannot read drift from 'fast'"),
        ("--student erf --etta 1", "No such option"),
        ("--student erf --T [[1,0],[0", "Cannot read T"),
        ("--student erf --T grated", "Did you mean 'graded'"),
        ("--student erf --Q [[1]]", "give both"),
        ("--student erf --alpha 0,2,1", "not sorted"),
        ("--student erf --alpha 1 --points 5", "contradict"),
        ("--student erf --alpha-max -3", "above 0"),
        ("--student erf --K 100000", "from 1 to 512"),
        ("--student erf --plot run.bmp", "end its name in"),
        ("--student erf --plot missing/run.png", "folder does not exist"),
        ("--example gelu-learns-swish --K 3", "K is 3 but Q has 2 rows"),
        ("--example gelu-learns-swish --M 3", "M is 3 but T has 2 rows"),
        ("--example gelu", "Unknown example"),
        ("missing.toml", "missing.toml: No such file"),
        ("run.nc", "run.nc: Not valid TOML"),
    ],
)
def test_bad_flags_get_one_line_and_harm_no_file(arguments, message, tmp_path, capsys):
    (tmp_path / "run.nc").write_text("precious")
    assert main(["solve", *arguments.split(), "--out", "run.nc"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"run.nc": "precious"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("eta = 0.5", "etta = 0.5", "Unknown key 'etta'. Did you mean 'eta'?"),
        ("[solve]", "[solver]", "Did you mean 'solve'?"),
        ("[start]", "", "'Q' is in the wrong place; move it to [start]"),
        ("eta = 0.5", "eta = 0.5\nETA = 1", "given twice"),
        ("eta = 0.5", "eta = 0,5", "line 8"),
        ("eta = 0.5", "eta = true", "eta must be a single number"),
        ("eta = 0.5", "eta = nan", "eta contains NaN"),
        ("version = 1", "version = 2", "format_version is 2"),
    ],
)
def test_bad_files(old, new, message, tmp_path, capsys):
    (tmp_path / "a.toml").write_text(SAMPLE.replace(old, new))
    assert main(["solve", "a.toml"]) == 2
    assert message in capsys.readouterr().err


def test_the_input_is_never_overwritten(tmp_path):
    (tmp_path / "a.toml").write_text(SAMPLE)
    assert main(["solve", "a.toml", "--out", "./a.toml"]) == 2
    assert (tmp_path / "a.toml").read_text() == SAMPLE


def test_simulate_reads_the_same_file_as_solve(tmp_path, capsys):
    (tmp_path / "a.toml").write_bytes((DATA / "formats" / "scenario-v1-simulate.toml").read_bytes())
    assert main(["simulate", "a.toml", "--runs", "3", "--out", "a.nc", "--plot", "a.png"]) == 0
    assert "3 in dimension 200, with binary inputs" in capsys.readouterr().out
    assert main(["solve", "a.toml", "--out", "b.nc"]) == 0
    runs, curve = scm.load("a.nc"), scm.load("b.nc")
    assert repr(runs.scenario.eta) == "piecewise_constant(times=[5], values=[0.8, 0.2])"
    assert (runs.key.tolist(), runs.settings.test_examples) == ([0, 7], 500)
    np.testing.assert_array_equal(runs.start.R, curve.start.R)
    np.testing.assert_allclose(runs.R.mean(axis=0), curve.R, atol=0.2)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert main(["simulate", "a.toml", "--dim", "3"]) == 2
    assert main(["simulate", "a.toml", "--inputs", " Gaussian", "--runs", "3"]) == 0
    assert "with gaussian inputs" in capsys.readouterr().out
    assert main(["simulate", "a.toml", "--inputs", "binry"]) == 2
    assert "gaussian or binary" in capsys.readouterr().err


def test_a_saved_activation_and_schedule_can_be_simulated(capsys):
    student, eta = scm.trainable.spline("gelu"), scm.schedules.piecewise_constant([1], [0.3, 0.1])
    scm.save("g.nc", student)
    scm.save("eta.nc", eta)
    flags = ["--alpha-max", "2", "--points", "3", "--dim", "100", "--runs", "2", "--out", "run.nc"]
    assert main(["simulate", "--student", "g.nc", "--eta", "eta.nc", *flags]) == 0
    problem = scm.load("run.nc").scenario
    assert problem.student == problem.teacher == student
    assert problem.eta == eta
    assert main(["solve", "--student", "eta.nc"]) == 2
    assert "eta.nc does not hold an activation" in capsys.readouterr().err
