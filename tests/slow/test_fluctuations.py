"""The predicted scatter, against closed forms, reference values and real runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import references
from numpy.polynomial import Polynomial

import jaxscm as scm

T = np.diag([1.0, 2.0])
START = scm.State([[0.3, 0.05], [0.05, 0.45]], [[0.12, -0.03], [0.02, 0.09]])
ONE = scm.State([[0.5]], [[0.1]])
ALPHA = np.linspace(0, 6, 4)
ERF = scm.Scenario("erf", "erf", T, eta=0.6, noise_std=0.2)
RUNS = 4000
STANDARD_ERROR = (2 * RUNS) ** -0.5  # Of a standard deviation, relatively.


def assert_scatters_like_real_runs(problem, start, dim=2000):
    band = scm.fluctuations(problem, start, ALPHA, dim)
    runs = scm.simulate(problem, start, ALPHA, dim=dim, runs=RUNS, space="overlaps")
    assert not band.status.any()
    for name, predicted in band.std._asdict().items():
        found = np.std(getattr(runs, name), axis=0, ddof=1)
        np.testing.assert_allclose(found, predicted, 4.5 * STANDARD_ERROR, 1e-12, err_msg=name)
    return band, runs


@pytest.mark.parametrize("name", ["scatter-linear", "scatter-erf"])
def test_a_reference_case(name):
    case = references()[name]
    problem = scm.Scenario(**case["scenario"]), scm.State(**case["start"]), case["alpha"]
    band = scm.fluctuations(*problem, dim=200)
    assert not band.status.any()
    for quantity, expected in case["expected"].items():
        found = getattr(band.std, quantity) * 200**0.5
        np.testing.assert_allclose(found, expected, 0, case["tolerance"] * np.max(expected))


def linear_unit(eta, noise, alpha):
    """d times the variances of R and ε_g. Both obey linear equations with known sources."""
    gap, first = -0.9, 1.3  # R − 1 and |w − w*|² at the start.
    rate = eta * (2 - eta)
    last = eta * noise**2 / (2 - eta)
    x, y = np.exp(-rate * alpha), np.exp(-2 * eta * alpha)
    of_R = (last + noise**2) * (1 - y) / (2 * eta) + (first - last) * (x - y) / eta**2
    of_R += gap**2 * alpha * y
    distance = Polynomial([last, first - last])
    signal = distance + noise**2
    source = 4 * distance * (signal + distance) - 8 * eta * signal * distance
    source += 2 * eta**2 * signal**2
    of_distance = source.coef @ [(1 - x**2) / (2 * rate), (x - x**2) / rate, alpha * x**2]
    return eta**2 * of_R, eta**2 * of_distance / 4


@pytest.mark.parametrize(("eta", "noise", "end"), [(0.5, 0.5, 30), (1.5, 0.1, 30), (0.5, 0, 25)])
def test_a_linear_unit_has_a_closed_form(eta, noise, end):
    """Without noise, ε_g falls to 5e-9, and its variance is a tiny part of the overlaps'."""
    alpha = np.linspace(0, end, 11)
    problem = scm.Scenario("linear", "linear", [[1]], eta, noise_std=noise)
    band = scm.fluctuations(problem, ONE, alpha, 10**6)
    of_R, of_eps_g = linear_unit(eta, noise, alpha)
    np.testing.assert_allclose(1000 * band.std.R[:, 0, 0], np.sqrt(of_R), rtol=2e-3)
    np.testing.assert_allclose(1000 * band.std.eps_g, np.sqrt(of_eps_g), rtol=2e-3)


def test_a_relu_pair_and_its_correlations():
    band, runs = assert_scatters_like_real_runs(ERF.replace(student="relu", teacher="relu"), START)
    rows = [band.names.index(name) for name in ("Q[0, 1]", "R[1, 0]", "R[1, 1]", "eps_g")]
    samples = [runs.Q[:, -1, 0, 1], runs.R[:, -1, 1, 0], runs.R[:, -1, 1, 1], runs.eps_g[:, -1]]
    covariance = np.asarray(band.covariance[-1])[np.ix_(rows, rows)]
    std = np.sqrt(covariance.diagonal())
    np.testing.assert_allclose(covariance / np.outer(std, std), np.corrcoef(samples), atol=0.06)


def test_a_logistic_loss():
    problem = scm.Scenario("linear", "linear", [[1]], 1, loss="logistic", classify=True)
    assert_scatters_like_real_runs(problem.replace(label_flip=0.1), ONE)


MIXTURES = {
    "both layers, biases and dropout": {
        "eta_v": 0.3,
        "eta_bias": 0.3,
        "teacher_bias": [0.3],
        "dropout": 0.2,
        "weight_decay": 0.05,
        "teacher_v": [1.3],
    },
    "a spectrum, momentum and a schedule": {
        "inputs": scm.Spectrum([2, 0.5]),
        "optimizer": "momentum:0.7",
        "eta": scm.schedules.piecewise_constant([3], [0.6, 0.2]),
    },
    "clusters, the sphere and feedback": {
        "inputs": scm.Clusters([[1], [-0.5]], std=[1, 0.6]),
        "spherical": True,
        "feedback": [0.8],
        "surrogate": "slope:tanh",
    },
}


@pytest.mark.parametrize("name", MIXTURES)
def test_the_wider_model(name):
    assert_scatters_like_real_runs(ERF.replace(T=[[1]], **MIXTURES[name]), ONE)


@pytest.mark.parametrize(
    "start",
    [scm.State(T, T), scm.State(np.full((2, 2), 0.3), np.full((2, 2), 0.1))],
    ids=["learned", "identical units"],
)
def test_singular_starts(start):
    assert_scatters_like_real_runs(ERF, start)


def test_the_status_says_when_a_plateau_has_scattered_the_runs():
    problem = ERF.replace(T=np.eye(2), eta=1)
    tiny, alpha = scm.State(np.diag([0.1, 0.2]), 1e-6 * np.eye(2)), np.linspace(0, 120, 25)
    with pytest.warns(scm.AccuracyWarning, match=r"too far.*by α = .*space='overlaps'"):
        band = scm.fluctuations(problem, tiny, alpha, 2000)
    holds = np.asarray(band.status == scm.Status.SUCCESS)
    last = holds.sum() - 1
    assert 5 < last < 15
    assert (band.status[last + 1 :] == scm.Status.TOO_SCATTERED).all()
    np.testing.assert_array_equal(np.isfinite(band.std.eps_g), holds)
    assert np.isfinite(band.curve.eps_g).all()
    assert "TOO_SCATTERED from α" in repr(band)
    runs = scm.simulate(problem, tiny, alpha[: last + 1], dim=2000, runs=1000, space="overlaps")
    np.testing.assert_allclose(runs.eps_g[:, -1].std(), band.std.eps_g[last], rtol=0.15)
    np.testing.assert_allclose(runs.R[:, -1].std(axis=0), band.std.R[last], rtol=0.15)


def test_a_divergence_is_an_error_or_a_status():
    problem = scm.Scenario("linear", "linear", [[1]], eta=5)
    with pytest.raises(scm.SolveError, match="diverged"):
        scm.fluctuations(problem, ONE, ALPHA, 10**6)
    band = scm.fluctuations(problem, ONE, ALPHA, 10**6, throw=False)
    assert band.status.tolist() == [0, *[scm.Status.DIVERGED] * 3]
    assert np.isnan(band.covariance[1:]).all()


def last_std(problem):
    return scm.fluctuations(problem, ONE, ALPHA, 1000).std.eps_g[-1]


def central_difference(f, x, h=1e-2):
    return float(f(x + h) - f(x - h)) / (2 * h)


def test_the_slope_of_a_kinked_unit():
    problem = scm.Scenario("relu", "relu", [[1]], noise_std=0.2)

    def std(eta):
        return last_std(problem.replace(eta=eta))

    assert jax.grad(std)(0.6) == pytest.approx(central_difference(std, 0.6), rel=5e-3)


def test_a_whole_scenario_passes_through_grad_and_vmap():
    problem = ERF.replace(T=[[1]])
    slopes = jax.grad(last_std)(problem)
    for name in ("eta", "noise_std"):
        at = float(getattr(problem, name))
        exact = central_difference(lambda x, name=name: last_std(problem.replace(**{name: x})), at)
        assert getattr(slopes, name) == pytest.approx(exact, rel=5e-3)
    assert np.isnan(slopes.drift)

    problems = problem, problem.replace(eta=0.3), problem.replace(drift=0.1)
    batch = jax.tree.map(lambda *x: jnp.stack(x), *problems)
    bands = jax.vmap(lambda x: scm.fluctuations(x, ONE, ALPHA, 1000, throw=False))(batch)
    np.testing.assert_allclose(bands.std.eps_g[:2, -1], [*map(last_std, problems[:2])], rtol=5e-3)
    assert (bands.status[2] == scm.Status.BAD_INPUT).all()


def test_four_units_learn_four():
    problem = ERF.replace(T=scm.graded_teacher(4), eta=0.3)
    start = scm.random_start(4, problem.T, dim=100, key=0)
    band = scm.fluctuations(problem, start, ALPHA[:2], 2000)
    runs = scm.simulate(problem, start, ALPHA[:2], dim=2000, runs=1000, space="overlaps")
    np.testing.assert_allclose(runs.R.std(axis=0), band.std.R, rtol=0.1, atol=1e-12)
