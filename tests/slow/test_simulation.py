"""Real SGD against the equations. The two share no averaging code, so each checks the other."""

import jax
import numpy as np
import pytest
from cases import random_problem
from scipy import stats

import jaxscm as scm
from jaxscm._core import draws
from jaxscm.methods import PairSeries
from jaxscm.schedules import piecewise_constant

T = np.array([[1, 0.2], [0.2, 1.3]])
START = scm.State([[0.3, 0.05], [0.05, 0.45]], [[0.12, -0.03], [0.02, 0.09]])
ALPHA = np.linspace(0, 10, 11)
RELU = scm.Scenario("relu", "relu", T, eta=0.8)


def simulated(problem, start=START, alpha=ALPHA, **options):
    return scm.simulate(problem, start, alpha, **{"dim": 1000, "runs": 24} | options)


def distance(runs, curve, names=("eps_g", "Q", "R", "v")):
    """The largest gap of the runs' mean from the curve, in standard errors."""
    gaps = []
    for name in names:
        values, theory = np.asarray(getattr(runs, name)), getattr(curve, name)
        error = values.std(axis=0, ddof=1) / np.sqrt(len(values))
        gaps.append(np.max(np.abs(values.mean(axis=0) - theory) / (error + 1e-9)))
    return max(gaps)


@pytest.mark.parametrize(
    ("student", "teacher", "eta"),
    [("tanh", "tanh", 1), ("relu", "relu", 0.8), ("gelu", "erf", 0.7)],
)
def test_sgd_follows_the_full_equations_and_not_the_small_eta_ones(student, teacher, eta):
    problem = scm.Scenario(student, teacher, T, eta)
    runs = simulated(problem)
    method = None if student == "relu" else PairSeries(32, tolerance=1e-2)
    assert distance(runs, scm.solve(problem, START, ALPHA, method=method)) < 4.5
    assert distance(runs, scm.solve(problem.replace(small_eta=True), START, ALPHA), ["eps_g"]) > 20


@pytest.mark.parametrize(
    "term",
    [
        {"noise_std": 0.6},
        {"weight_decay": 0.25},
        {"drift": 0.05},
        {"eta_v": 0.3},
        {"teacher_v": [0.5, 1.4]},
        {"eta": piecewise_constant([3], [0.8, 0.1])},
    ],
    ids=lambda term: next(iter(term)),
)
def test_each_term_of_the_model(term):
    problem = RELU.replace(**term)
    runs = simulated(problem)
    assert distance(runs, scm.solve(problem, START, ALPHA)) < 4.5
    assert distance(runs, scm.solve(RELU, START, ALPHA), ["eps_g"]) > 15


def test_a_fixed_second_layer_and_binary_inputs():
    start = scm.State(START.Q, START.R, v=[0.5, -1.2])
    runs = simulated(RELU, start, inputs="binary", test_examples=1000)
    assert distance(runs, scm.solve(RELU, start, ALPHA)) < 4.5


def test_one_linear_unit_follows_the_exact_law_of_a_small_dimension():
    """One example takes ⟨|w − w*|²⟩ to 1 − 2η/d + η² ⟨|ξ|² ξ_1²⟩/d² times itself."""
    problem, start, d = scm.Scenario("linear", "linear", [[1]], eta=0.5), scm.State([[0]], [[0]]), 3
    for inputs, moment in (("gaussian", d + 2), ("binary", d)):
        runs = simulated(problem, start, [2], dim=d, runs=4000, inputs=inputs, test_examples=10)
        squares = np.asarray(runs.Q - 2 * runs.R + 1).ravel()
        expected = (1 - 1 / d + 0.25 * moment / d**2) ** (2 * d)
        assert squares.mean() == pytest.approx(expected, abs=4 * stats.sem(squares))


@pytest.mark.parametrize("rank", [8, 2], ids=["generic", "singular"])
def test_runs_start_with_exactly_the_given_overlaps(rank):
    start, T = random_problem(0, 2, 2, rank)
    runs = simulated(RELU.replace(T=T), start, [0])
    assert np.abs(runs.Q - start.Q).max() < 1e-13
    assert np.abs(runs.R - start.R).max() < 1e-13


def test_a_drifting_teacher_keeps_its_overlaps():
    """A student that stands still sees R decay, and the error return to that of R = 0."""
    problem, start = RELU.replace(eta=0, drift=1), scm.State(T, T)
    runs = simulated(problem, start)
    assert distance(runs, scm.solve(problem, start, ALPHA), ["eps_g"]) < 4.5
    np.testing.assert_allclose(runs.R[:, 1].mean(axis=0), T / np.e, atol=0.03)


def test_a_run_depends_on_its_key_alone():
    runs = simulated(RELU, alpha=[0, 0.3, 1], key=5)
    again = simulated(RELU, alpha=[1], key=jax.random.key(5))
    np.testing.assert_array_equal(runs.Q[:, -1], again.Q[:, 0])
    np.testing.assert_array_equal(runs.eps_g[:, -1], again.eps_g[:, 0])
    np.testing.assert_array_equal(runs.final.R, simulated(RELU, alpha=[1], key=runs.key).R[:, 0])
    fewer = simulated(RELU, alpha=[1], key=5, runs=3)
    np.testing.assert_allclose(fewer.Q, again.Q[:3], atol=1e-9)
    assert len(np.unique([again.eps_g, simulated(RELU, alpha=[1], key=6).eps_g])) == 48


def test_on_a_kink_the_slope_is_the_mean_of_its_sides():
    """JAX's own ReLU has the slope 0 there, which would leave a zero unit dead."""
    own = RELU.replace(student=scm.Activation(jax.nn.relu, kinks=[0]))
    zero = scm.State(np.zeros((2, 2)), np.zeros((2, 2)))
    one, other = (simulated(problem, zero, [0.01], runs=3).Q for problem in (own, RELU))
    assert one.min() > 0
    np.testing.assert_allclose(one, other, rtol=1e-10)


def test_divergence_is_an_error_or_a_status(capsys):
    with pytest.raises(scm.SolveError, match=r"24 of 24 runs diverged.*lower eta") as caught:
        simulated(RELU.replace(eta=5))
    assert np.isfinite(caught.value.curve.eps_g[:, 0]).all()
    runs = simulated(RELU.replace(eta=5), throw=False, progress=True)
    assert (runs.status == scm.Status.DIVERGED).all()
    assert np.isnan(runs.eps_g[:, -1]).all()
    assert "24 diverged" in repr(runs)
    assert "examples" in capsys.readouterr().err


def test_the_inputs_are_standard_normal_and_independent():
    x = np.asarray(draws.gaussian(jax.random.key(0, impl="philox4x32"), (2, 500_000)))
    assert stats.kstest(x.ravel(), "norm").pvalue > 0.01
    assert np.mean(x**4) == pytest.approx(3, abs=0.04)
    for power in (1, 2):  # The two rows share their random words.
        assert abs(np.corrcoef(x**power)[0, 1]) < 0.006
