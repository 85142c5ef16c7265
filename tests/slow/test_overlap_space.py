"""SGD in the span of the weights against SGD on the weights, and a start for each run."""

import jax
import numpy as np
import pytest
from cases import every_compilation, random_problem
from scipy import stats

import jaxscm as scm
from jaxscm._core.draws import Chi

T = np.array([[1, 0.2], [0.2, 1.3]])
START = scm.State([[0.3, 0.05], [0.05, 0.45]], [[0.12, -0.03], [0.02, 0.09]])
RELU = scm.Scenario("relu", "relu", T, eta=0.8, noise_std=0.2)
ALPHA = [1, 4]
RUNS = 4000


def in_overlaps(problem=RELU, start=START, alpha=ALPHA, **options):
    return scm.simulate(problem, start, alpha, **{"dim": 20, "space": "overlaps"} | options)


def samples(runs):
    parts = runs.Q, runs.R, runs.v, runs.bias, runs.eps_g
    return np.hstack([np.reshape(x, (len(x), -1)) for x in parts])


def distance(one, other):
    """Of their means, in standard errors. It is zero for what no run changes."""
    error = np.hypot(stats.sem(one), stats.sem(other))
    return np.max(np.abs(one.mean(axis=0) - other.mean(axis=0)) / (error + 1e-9))


MODELS = {
    "noise": RELU,
    "both layers, biases, dropout and decay": RELU.replace(
        eta=0.4, eta_v=0.2, eta_bias=0.3, teacher_bias=[0.3, -0.2], dropout=0.2, weight_decay=0.05
    ),
    "a spectrum, momentum and a schedule": RELU.replace(
        inputs=scm.Spectrum([1.5, 0.5]),
        optimizer="momentum:0.7",
        eta=scm.schedules.piecewise_constant([2], [0.6, 0.2]),
    ),
    "a loss, clusters, the sphere and feedback": scm.Scenario(
        *("erf", "erf", T, 1.5),
        loss="huber:0.5",
        inputs=scm.Clusters([[1, 0], [0, -0.5]], std=[1, 0.6]),
        spherical=True,
        feedback=[0.8, 1.2],
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_both_spaces_agree_in_a_dimension_where_the_theory_is_off(name):
    problem = MODELS[name]
    runs = RUNS if problem._rule().is_plain else RUNS // 4
    overlaps = in_overlaps(problem, runs=runs)
    weights = in_overlaps(problem, runs=runs, space="weights", key=1, test_examples=20_000)
    one, other = map(samples, (overlaps, weights))
    assert distance(one, other) < 4
    assert distance(*((x - x.mean(axis=0)) ** 2 for x in (one, other))) < 4
    assert distance(*(np.asarray(x.loss) for x in (overlaps, weights))) < 4
    if name == "noise":
        theory = scm.solve(problem, START, ALPHA).eps_g
        assert np.max(np.abs(overlaps.eps_g.mean(axis=0) - theory) / stats.sem(overlaps.eps_g)) > 8


@pytest.mark.parametrize("d", [2, 3, 30])
def test_one_linear_unit_follows_the_exact_law_of_any_dimension(d):
    """One example takes ⟨|w − w*|²⟩ to 1 − 2η/d + η² (d + 2)/d² times itself."""
    problem = scm.Scenario("linear", "linear", [[1]], eta=0.5)
    runs = in_overlaps(problem, scm.State([[0]], [[0]]), [2], dim=d, runs=10_000)
    squares = 2 * np.asarray(runs.eps_g).ravel()
    expected = (1 - 1 / d + 0.25 * (d + 2) / d**2) ** (2 * d)
    assert squares.mean() == pytest.approx(expected, abs=4 * stats.sem(squares))


def test_the_length_outside_the_span_has_the_quantiles_of_chi():
    normal = np.linspace(-5.4, 5.4, 109)
    few, many = np.array([[1], [2], [16], [1000]]), np.array([[10**5], [10**7], [2 * 10**9]])
    # SciPy's tails lose digits for many degrees of freedom, where Wilson and Hilferty's are exact.
    cubed = many * (1 - 2 / (9 * many) + normal * np.sqrt(2 / (9 * many))) ** 3
    exact = np.vstack([stats.chi.isf(stats.norm.sf(normal), few), np.sqrt(cubed)])
    found = Chi.of(np.append(few, many)).at(np.tile(normal, (len(exact), 1)))
    np.testing.assert_allclose(found, exact, atol=1e-4)


def test_a_huge_dimension_follows_the_theory_and_compiles_nothing_more():
    in_overlaps(alpha=[0.1, 0.2])
    before = every_compilation()
    runs = in_overlaps(alpha=[0.1, 0.2], dim=10**6)
    assert every_compilation() == before
    assert np.abs(runs.R - scm.solve(RELU, START, [0.1, 0.2]).R).max() < 3e-3


def test_eps_g_is_exact():
    runs = in_overlaps()
    state = scm.State(runs.Q[3, 1], runs.R[3, 1])
    np.testing.assert_allclose(runs.eps_g[3, 1], scm.generalization_error(RELU, state), rtol=1e-10)


def test_singular_overlaps_stay_singular():
    learned = in_overlaps(RELU.replace(noise_std=0.0), scm.State(T, T))
    assert np.abs(learned.Q - T).max() < 1e-12
    twins = in_overlaps(start=scm.State(np.full((2, 2), 0.3), np.full((2, 2), 0.1)))
    assert np.ptp(np.reshape(twins.Q, (-1, 4)), axis=1).max() < 1e-12
    assert twins.Q.std(axis=0).min() > 0.01


def test_a_run_depends_on_its_key_alone():
    runs = in_overlaps(alpha=[0.3, 1, 30], key=5)
    np.testing.assert_allclose(runs.Q[:3, -1], in_overlaps(alpha=[30], key=5, runs=3).Q[:, 0])
    assert len(np.unique([runs.eps_g, in_overlaps(alpha=[0.3, 1, 30], key=6).eps_g])) == 48


def test_divergence_is_an_error_or_a_status(capsys):
    with pytest.raises(scm.SolveError, match="8 of 8 runs diverged"):
        in_overlaps(RELU.replace(eta=5), alpha=[0, 50])
    runs = in_overlaps(RELU.replace(eta=5), alpha=[0, 50], throw=False, progress=True)
    np.testing.assert_array_equal(np.isnan(runs.eps_g), [[False, True]] * 8)
    assert "examples" in capsys.readouterr().err


@pytest.mark.parametrize("space", ["weights", "overlaps"])
def test_each_run_has_its_own_start(space, tmp_path):
    T = random_problem(0, 2, 2)[1]
    starts = [scm.random_start(2, T, dim=20, key=n, v=[1, n / 8]) for n in range(8)]
    runs = in_overlaps(RELU.replace(T=T), starts, [0, 1], space=space)
    for name in ("Q", "R", "v"):
        given = [getattr(start, name) for start in starts]
        np.testing.assert_allclose(getattr(runs, name)[:, 0], given, atol=1e-12)
    scm.save(tmp_path / "runs.nc", runs)
    loaded = scm.load(tmp_path / "runs.nc")
    again = in_overlaps(loaded.scenario, loaded.start, [0, 1], space=loaded.settings.space)
    jax.tree.map(np.testing.assert_array_equal, again, runs)


@pytest.mark.parametrize("spaces", [("weights", "overlaps"), ("overlaps", "weights")])
def test_runs_go_on_from_their_final_states(spaces):
    problem = MODELS["a spectrum, momentum and a schedule"]
    options = {"runs": RUNS, "test_examples": 20_000}
    first = in_overlaps(problem, alpha=[1], space=spaces[0], **options)
    continued = in_overlaps(problem, first.final, space=spaces[1], **options)
    np.testing.assert_allclose(continued.Q[:, 0], first.Q[:, 0], atol=1e-12)
    one, other = samples(continued), samples(in_overlaps(problem, runs=RUNS, key=1))
    assert distance(one, other) < 4
    assert distance(*((x - x.mean(axis=0)) ** 2 for x in (one, other))) < 4


def test_the_stages_of_each_run():
    problem = scm.Scenario("erf", "erf", np.eye(2), eta=1, noise_std=0.05)
    start, alpha = scm.random_start(2, problem.T, dim=1000, key=0), np.linspace(0, 300, 601)
    curve = scm.solve(problem, start, alpha)
    runs = in_overlaps(problem, start, alpha, dim=2000, runs=64)
    found, theory = scm.analysis.plateaus(runs), scm.analysis.plateaus(curve)
    assert found.end_time.dims == ("run", "plateau")
    assert (found.plateau_count == 1).all()
    assert found.end_time.median() == pytest.approx(theory.end_time.item(), rel=0.1)
    assert found.height.median() == pytest.approx(theory.height.item(), rel=0.03)
    units, theory = scm.analysis.specialization(runs), scm.analysis.specialization(curve)
    np.testing.assert_allclose(units.time.median("run"), theory.time, rtol=0.1)
    assert np.corrcoef(found.end_time[:, 0], units.time[:, 0])[0, 1] > 0.5


@pytest.mark.parametrize(("space", "dim"), [("overlaps", 50), ("overlaps", 2000), ("weights", 200)])
def test_the_wiggles_of_a_run_are_no_plateaus(space, dim):
    problem = scm.Scenario("linear", "linear", [[1]], eta=0.5, noise_std=0.5)
    start, alpha = scm.State([[0.5]], [[0.1]]), np.linspace(0, 100, 501)
    runs = in_overlaps(problem, start, alpha, dim=dim, runs=32, space=space, test_examples=500)
    assert not scm.analysis.plateaus(runs).plateau_count.any()
    floor = scm.analysis.plateaus(runs, unfinished=True)
    assert (floor.plateau_count == 1).all()
    assert floor.height.median() == pytest.approx(0.25 / 6, rel=0.15)
