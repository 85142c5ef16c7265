"""What `fluctuations` and `simulate` refuse, and their files, plots and commands."""

import csv

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from cases import DATA, START, T, every_compilation
from matplotlib.collections import LineCollection, PolyCollection

import jaxscm as scm
from jaxscm.cli import main
from jaxscm.results.denoising import denoised

ERF = scm.Scenario("erf", "erf", T, eta=0.5)
BATCH = jax.tree.map(lambda *x: np.stack(x), START, START, START)
LINEAR = ["--student", "linear", "--K", "1", "--eta", "0.5", "--noise-std", "0.5"]


class Idle(scm.Term):
    def rates(self, rates, now):
        return rates

    def step(self, change, example):
        return change


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def band():
    """Its last times are too scattered."""
    return scm.load(DATA / "formats" / "fluctuations-v2.nc")


@pytest.fixture(scope="module")
def ensemble():
    """From a start for each run."""
    return scm.load(DATA / "formats" / "simulation-v2-overlaps.nc")


def predict(problem=ERF, start=START, alpha=(0, 1), dim=100):
    return scm.fluctuations(problem, start, alpha, dim)


def run(problem=ERF, start=START, alpha=(0, 1), **options):
    return scm.simulate(problem, start, alpha, **{"dim": 100, "space": "overlaps"} | options)


def assert_refused_at_once(call, message):
    before = len(every_compilation())
    with pytest.raises(ValueError, match=message):
        call()
    assert not [name for name in every_compilation()[before:] if "train" in name or "integ" in name]


@pytest.mark.parametrize("call", [predict, run])
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dim": 3}, "K \\+ M = 4"),
        ({"dim": 10.5}, "dim must be a whole number"),
        ({"problem": ERF.replace(drift=0.1)}, "drift"),
        ({"problem": ERF.replace(optimizer="adam(time=1, square_time=5)")}, "'adam'"),
        ({"problem": ERF.replace(optimizer="sign")}, "'sign'"),
        ({"problem": ERF.replace(terms=Idle())}, "'Idle'"),
    ],
)
def test_what_both_refuse(call, given, message):
    assert_refused_at_once(lambda: call(**given), message)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"problem": ERF.replace(small_eta=True)}, "small_eta"),
        ({"start": scm.State(np.eye(7), np.zeros((7, 2)))}, "K \\+ M up to 8, got 9.*overlaps"),
        ({"problem": ERF.replace(inputs=scm.Spectrum(np.arange(1, 60)))}, "fewer bands"),
        ({"alpha": np.arange(500_000)}, "fewer times"),
        ({"start": BATCH}, "vmap"),
    ],
)
def test_what_fluctuations_refuses(given, message):
    assert_refused_at_once(lambda: predict(**given), message)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"space": "overlap"}, "overlaps"),
        ({"inputs": "binary"}, "inputs='binary'; use space='weights'"),
        ({"dim": 10**9, "alpha": [10]}, "1e\\+10 examples"),
        ({"dim": 10**7, "space": "weights"}, "use space='overlaps'"),
        ({"dim": 5, "problem": ERF.replace(optimizer="momentum:1")}, "2K \\+ M = 6"),
        ({"start": scm.State(np.eye(63), np.zeros((63, 2)))}, "at most 64 vectors"),
        ({"start": BATCH, "runs": 4}, "there are 3 starts"),
        ({"start": []}, "number of starts"),
        ({"start": [START, 1]}, "one jaxscm.State for each run"),
        ({"start": [START, scm.State([[1]], [[0, 0]])]}, "same number of units"),
        ({"start": [START, scm.State(START.Q, START.R, alpha=0.5)]}, "same alpha"),
        ({"start": [START, scm.State(START.Q, np.eye(2))]}, "start at index 1"),
    ],
)
def test_what_simulate_refuses(given, message):
    assert_refused_at_once(lambda: run(**given), message)


@pytest.mark.parametrize("name", ["band", "ensemble"])
def test_a_result_comes_back_whole(name, request):
    result = request.getfixturevalue(name)
    scm.save("again.nc", result)
    loaded = scm.load("again.nc")
    assert jax.tree.structure(loaded) == jax.tree.structure(result)
    jax.tree.map(np.testing.assert_array_equal, loaded, result)


def test_other_programs_find_the_deviations(band, ensemble):
    table = scm.to_dataset(band)
    variance = table.covariance.sel(entry="R[0, 1]", other_entry="R[0, 1]")
    np.testing.assert_allclose(variance**0.5, table.std_R[:, 0, 1])
    assert (table.dim, table.scatter_status[-1]) == (1000, scm.Status.TOO_SCATTERED)
    assert scm.to_dataset(ensemble).start_R.dims == ("run", "i", "n")
    scm.save("band.csv", band)
    with open("band.csv") as file:
        values = {tuple(row[:-1]): row[-1] for row in csv.reader(file)}
    assert float(values["10.0", "std_R", "1", "2"]) == band.std.R[1, 0, 1]
    assert values["120.0", "std_eps_g", "", ""] == ""


def test_the_band_is_drawn_while_it_holds_and_the_runs_get_bars(band, ensemble):
    ax = scm.plot.learning_curve([band, ensemble])
    filled, bars = ax.collections
    assert isinstance(filled, PolyCollection) and isinstance(bars, LineCollection)
    assert filled.zorder < bars.zorder
    corners = filled.get_paths()[0].vertices
    last = band.curve.alpha[band.status == 0][-1]
    assert corners[:, 0].max() == last
    edges = band.curve.eps_g[1] + np.array([-1, 1]) * band.std.eps_g[1]
    np.testing.assert_allclose(np.unique(corners[corners[:, 0] == 10, 1]), edges)
    assert np.ptp(bars.get_segments()[1][:, 1]) == pytest.approx(
        2 * ensemble.eps_g[:, 1].std(ddof=1)
    )
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels == ["theory at $d = 1000$", "SGD at $d = 1000$", "band ends"]
    assert ax.lines[-1].get_xdata() == [last]


def test_every_plot_of_curves_takes_a_band(band):
    assert all(ax.collections for ax in scm.plot.overview(band).axes)
    assert scm.plot.loss_curve(band).collections
    batch = jax.tree.map(lambda x: np.stack([x, x]), band)
    assert len(scm.plot.learning_curve(batch).collections) == 2


def test_denoising_keeps_real_turns_and_sharp_ends():
    alpha = np.linspace(0, 100, 1001)
    height = np.interp(alpha, [0, 10, 20, 70, 100], [0, 1, -1, -1, -6])
    noisy = height + 0.03 * np.random.default_rng(0).normal(size=len(alpha))
    found = denoised(alpha, noisy, least_turn=0.24)
    assert np.abs(found - height).max() < 0.1
    assert np.abs(np.diff(found)).sum() == pytest.approx(8, abs=0.3)


@pytest.mark.filterwarnings("default::jaxscm.AccuracyWarning")
def test_the_command_predicts_a_band(capsys):
    assert main(["fluctuations", *LINEAR, "--dim", "400", "--out", "a.nc", "--plot", "a.png"]) == 0
    assert "in dimension 400" in capsys.readouterr().out
    # At the floor, ε_g is nearly a sum of d squares.
    band = scm.load("a.nc")
    assert band.std.eps_g[-1] / band.curve.eps_g[-1] == pytest.approx((2 / 400) ** 0.5, rel=0.2)
    assert main(["fluctuations", *LINEAR, "--dim", "2"]) == 0
    assert "`jaxscm simulate --space overlaps`" in capsys.readouterr().err
    assert main(["fluctuations", *LINEAR, "--drift", "0.1"]) == 2


def test_the_command_simulates_in_overlap_space(capsys):
    flags = ["simulate", *LINEAR, "--dim", "400", "--runs", "4", "--space", "overlaps"]
    stages = ["--plateaus", "p.nc", "--specialization", "s.csv"]
    assert main([*flags, "--own-starts", "--out", "a.nc", *stages]) == 0
    assert "all have specialised in 4 of 4 runs" in capsys.readouterr().out
    assert len(np.unique(scm.load("a.nc").start.R)) == 4
    assert scm.load("p.nc").plateau_count.values.tolist() == [0] * 4
    with open("s.csv") as file:
        assert {row["run"] for row in csv.DictReader(file)} == {*"1234"}
    assert main([*flags, "--band", "--plot", "a.png"]) == 0
    for wrong, message in {
        ("--band", "--own-starts", "--plot", "b.png"): "from one start",
        ("--band",): "give --plot",
        ("--band", "--no-theory", "--plot", "b.png"): "not --no-theory",
        ("--inputs", "binary"): "use --space weights",
        ("--own-starts", "--Q", "[[1]]", "--R", "[[0]]"): "leave out Q and R",
        ("--plateaus", "a.nc", "--out", "a.nc"): "different files",
        ("--plateaus", "p.nc", "--points", "2"): "many times",
    }.items():
        assert main([*flags, *wrong]) == 2
        assert message in capsys.readouterr().err
