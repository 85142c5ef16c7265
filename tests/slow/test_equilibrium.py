"""Off-line learning: against reference values, the full free energy, differences and sampling."""

import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from cases import DATA

import jaxscm as scm
from jaxscm.cli import main
from jaxscm.equilibrium import branches, critical, minimize, sample, transitions

POINTS = "spinodal", "critical", "unstable"
ROWS = json.loads((DATA / "equilibrium.json").read_text())


def committee(g, K=1, teacher=None):
    return scm.Scenario(g, teacher or g, np.eye(K))


def state_of(point, K, nudge=0.0, seed=0):
    """The overlaps of real vectors near a site-symmetric state."""
    R, S, C = (point[name].item() for name in "RSC")
    along = S + (R - S) * np.eye(K)
    vectors = np.hstack([along, np.linalg.cholesky(C + (1 - C) * np.eye(K) - along @ along.T)])
    vectors += nudge * np.random.default_rng(seed).normal(size=vectors.shape)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return scm.overlaps(vectors, np.eye(K, 2 * K))[0]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row['student']}-{row['K']}")
def test_the_reference_transitions(row):
    found = transitions(committee(row["student"], row["K"], row["teacher"]))
    np.testing.assert_allclose([getattr(found, x) for x in POINTS], [row[x] for x in POINTS], 1e-5)
    assert found.first_order == row["first_order"] and found.exists


def test_infinite_and_very_large_widths():
    erf, relu = (transitions(committee(g), math.inf) for g in ("erf", "relu"))
    np.testing.assert_allclose([erf.spinodal, erf.critical], [60.993, 69.087], rtol=1e-4)
    assert erf.unstable == math.inf and erf.first_order and not relu.first_order
    np.testing.assert_allclose([getattr(relu, x) for x in POINTS], 2 * np.pi, rtol=1e-6)
    assert transitions(committee("erf"), 10**6).critical == pytest.approx(69.087, rel=1e-4)


@pytest.mark.parametrize("K", [2, 10, math.inf])
def test_the_square_has_a_closed_form_and_a_linear_network_no_transition(K):
    assert transitions(committee("square"), K).critical == pytest.approx(0.25, rel=1e-7)
    for none in (transitions(committee("linear"), K), transitions(committee("erf", 1, "relu"), K)):
        assert not none.exists and none.critical == math.inf and "no transition" in repr(none)


def test_the_square_specialises_into_orthogonal_units():
    point = branches(committee("square", 2), [1]).sel(branch="specialized", alpha=1)
    np.testing.assert_allclose([point.R, point.S, point.C], [0.75**0.5, 0, 0], atol=1e-8)


def test_a_search_that_fails_gives_no_number(monkeypatch):
    search = critical._search
    monkeypatch.setattr(critical, "_search", lambda x: search(x._replace(k=jnp.nan * x.k)))
    with pytest.raises(scm.SolveError, match="lost a branch"):
        transitions(committee("erf", 3))
    failed = transitions(committee("erf", 3), throw=False)
    assert np.isnan(failed.critical) and failed.status == scm.Status.NUMERICAL_FAILURE


@pytest.mark.parametrize("K", [2, 4])
def test_derivatives_of_the_transitions(K):
    def points(beta):
        found = transitions(committee(scm.activations.swish(beta), K, "relu"))
        return jnp.stack([getattr(found, x) for x in POINTS])

    expected = (points(1.501) - points(1.499)) / 0.002
    np.testing.assert_allclose(jax.jacrev(points)(1.5), expected, rtol=1e-5)


@pytest.fixture(scope="module")
def table():
    return branches(committee("erf", 5), [0, 30, 44.5, 45.91372, 52, 70, 300])


def test_branches_meet_the_reference_and_the_full_free_energy(table):
    row, tie = ROWS[2], table.sel(alpha=45.91372)
    for name in ("specialized", "symmetric"):
        assert tie.eps_g.sel(branch=name) == pytest.approx(row[f"eps_g_{name}"], abs=1e-6)
    assert np.ptp(tie.free_energy.sel(branch=["symmetric", "specialized"]).values) < 1e-7
    assert table.lowest.sel(branch="specialized").values[[2, 4]].tolist() == [False, True]
    assert np.isfinite(table.R.sel(branch="barrier")).values.tolist() == [0, 0, 1, 1, 1, 0, 0]
    for name in ("symmetric", "specialized", "barrier"):
        state = state_of(point := table.sel(branch=name, alpha=52), 5)
        eps_g = scm.generalization_error(committee("erf", 5), state)
        free = 52 * eps_g - np.linalg.slogdet(state.Q - state.R @ state.R.T)[1] / 2
        np.testing.assert_allclose([point.eps_g, point.free_energy], [eps_g, free], rtol=1e-9)


@pytest.mark.parametrize(
    ("g", "K", "alpha"),
    [("erf", 5, [30, 44.5, 52, 70]), ("relu", 3, [6, 7, 12, 40]), ("gelu", 2, [5, 8])],
    ids=lambda x: "" if isinstance(x, list) else None,
)
def test_minimize_stays_at_the_stable_states_and_leaves_the_others(g, K, alpha):
    table, seen = branches(committee(g, K), alpha), set()
    for name in table.branch.values:
        for point in (table.sel(branch=name, alpha=x) for x in alpha):
            if np.isfinite(point.R):
                found = minimize(committee(g, K), state_of(point, K, 1e-3), point.alpha.item())
                assert (np.abs(found.R - state_of(point, K).R).max() < 1e-6) == point.stable
                assert found.free_energy < point.free_energy + (1e-9 if point.stable else -1e-7)
                seen.add(point.stable.item())
    assert seen == {True, False}


def test_minimize_for_unlike_networks_and_its_derivative():
    scenario = scm.Scenario("erf", "erf", [[1, 0.3], [0.3, 2]], teacher_v=[1, 0.7])
    start = scm.State(np.diag([1, 1.5, 0.5]), np.zeros((3, 2)))
    found = minimize(scenario, start, 80)
    np.testing.assert_allclose(np.diag(found.Q), [1, 1.5, 0.5], rtol=1e-14)
    # At a minimum, df/dα = ε_g.
    nearby = [minimize(scenario, found.state, x) for x in (79.99, 80.01)]
    assert (nearby[1].free_energy - nearby[0].free_energy) / 0.02 == pytest.approx(
        float(found.eps_g)
    )
    slope = jax.grad(lambda x: minimize(scenario, found.state, x).eps_g)(80.0)
    assert slope == pytest.approx(float(nearby[1].eps_g - nearby[0].eps_g) / 0.02, rel=1e-4)
    with pytest.raises(scm.SolveError, match="no minimum in 3 steps"):
        minimize(scenario, start, 80, max_steps=3)


@pytest.mark.parametrize("name", ["symmetric", "specialized"])
def test_real_weights_stay_on_either_branch(name, table, optimized):
    point = table.sel(branch=name, alpha=52)
    options = {"dim": 4000, "samples": 120, "warmup": 60}
    chain = sample(committee("erf", 5), state_of(point, 5, 0.01), 52, **options)
    assert chain.eps_g.mean() == pytest.approx(point.eps_g.item(), abs=1e-3)
    # Single entries scatter widely along the symmetric state's soft modes.
    R, is_own = chain.R.mean("sample").values, np.eye(5, dtype=bool)
    np.testing.assert_allclose([R[is_own].mean(), R[~is_own].mean()], [point.R, point.S], atol=0.02)
    assert np.abs(R - state_of(point, 5).R).max() < 0.15
    np.testing.assert_allclose(np.diagonal(chain.Q, 0, 1, 2), 1, rtol=1e-12)


def test_results_save_load_and_plot(table, tmp_path):
    minimum = minimize(
        committee("erf", 5), state_of(table.sel(branch="symmetric", alpha=30), 5), 30
    )
    for result in (table, transitions(committee("erf"), math.inf), minimum):
        scm.save(tmp_path / "a.csv", result)
        scm.save(tmp_path / "a.nc", result)
        if result is table:
            xarray.testing.assert_identical(scm.load(tmp_path / "a.nc"), table)
        else:
            jax.tree.map(np.testing.assert_array_equal, scm.load(tmp_path / "a.nc"), result)
    stored = scm.load(DATA / "formats" / "equilibrium-v2.nc")
    assert stored.critical == pytest.approx(45.91372)
    drawn = scm.plot.equilibrium(stored).axes[0].lines
    assert {x.get_linestyle() for x in drawn if np.isfinite(x.get_ydata()).any()} == {
        "-",
        "--",
        ":",
    }


def test_the_command(tmp_path, capsys):
    files = ["--out", str(tmp_path / "a.nc"), "--plot", str(tmp_path / "a.png")]
    assert main(["equilibrium", "--student", "erf", "--K", "inf", "--points", "9", *files]) == 0
    assert "critical  69.087" in capsys.readouterr().out
    assert scm.load(tmp_path / "a.nc").sizes["alpha"] == 9
    for flags in (
        ["--K", "3", "--M", "2"],
        ["--K", "3", "--T", "graded"],
        ["--K", "3", "--M", "1"],
    ):
        assert main(["equilibrium", "--student", "erf", *flags]) == 2
        assert "equilibrium.minimize in Python" in capsys.readouterr().err


TWO, START = committee("erf", 2), scm.State(np.eye(2), np.zeros((2, 2)))
BAD = {
    "needs K = M.*minimize": lambda: transitions(TWO, 3),
    "needs T = I.*minimize": lambda: transitions(TWO.replace(T=np.diag([1, 2]))),
    "needs teacher_v = 1.*minimize": lambda: branches(TWO.replace(teacher_v=[1, 2]), [1]),
    "give K": lambda: transitions(committee("erf")),
    "does not support weight_decay": lambda: transitions(TWO.replace(weight_decay=0.1)),
    "does not support dropout": lambda: minimize(TWO.replace(dropout=0.1), START, 1),
    "does not support inputs": lambda: sample(
        TWO.replace(inputs=scm.Spectrum([1])), START, 1, dim=9
    ),
    "T is singular": lambda: minimize(TWO.replace(T=np.ones((2, 2))), START, 1),
    "alpha is negative": lambda: minimize(TWO, START, -1),
    "0 or more": lambda: branches(TWO, [-1]),
    "dim must be a whole number from 5": lambda: sample(TWO, START, 1, dim=4),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises(ValueError, match=message):
        BAD[message]()
