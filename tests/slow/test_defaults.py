"""The default tolerances keep the promise, on seeded random problems."""

import numpy as np
import pytest
from cases import gap
from scipy.integrate import solve_ivp

import jaxscm as scm


def random_problem(seed, g, highest_eta, both_layers):
    rng = np.random.default_rng(seed)
    T = np.eye(2) * rng.choice([0.5, 1, 2]) if seed % 2 else np.diag(rng.uniform(0.5, 3, 2))
    eta = highest_eta * rng.uniform(0.05, 1)
    norm = rng.choice([0.5, 1e-2, 1e-4])
    R = rng.normal(size=(2, 2)) * 10 ** rng.uniform(-6, -1) * norm**0.5
    start = scm.State(norm * np.diag(rng.uniform(0.2, 1, 2)), R)
    problem = scm.Scenario(g, g, T, eta)
    if both_layers:
        problem = problem.replace(eta_v=rng.uniform(0.1, 1), teacher_v=rng.uniform(0.5, 2, 2))
        start = scm.State(start.Q, R, v=rng.normal(size=2))
    return problem, start, np.linspace(0, 500 / eta, 200)


@pytest.mark.parametrize(
    ("g", "highest_eta", "both_layers"),
    [("erf", 2.1, False), ("relu", 1.2, False), ("erf", 0.5, True)],
)
def test_curves_from_any_seed_are_right_to_the_promise(g, highest_eta, both_layers, optimized):
    errors = []
    for seed in range(40):
        problem = random_problem(seed, g, highest_eta, both_layers)
        errors.append(gap(scm.solve(*problem), scm.solve(*problem, rtol=1e-12)))
    assert max(errors) < 1e-6
    assert np.median(errors) > 1e-9  # Nor do they pay for far more.


def test_a_run_that_has_learned_to_the_last_digit_is_over():
    problem = scm.Scenario("erf", "erf", np.eye(2), eta=0.5)
    start = scm.State(np.diag([0.1, 0.2]), 1e-3 * np.eye(2))
    curve = scm.solve(problem, start, [1e4, 2e4])
    assert curve.steps < 250
    np.testing.assert_allclose(curve.R, [np.eye(2)] * 2, atol=1e-7)
    assert curve.final.alpha == 2e4


@pytest.mark.parametrize("g", ["erf", "relu"])
def test_rounding_does_not_move_a_wide_student_that_has_learned(g):
    problem = scm.Scenario(g, g, np.eye(2), small_eta=True)
    start = scm.random_start(3, problem.T, dim=100, key=0)
    curve = scm.solve(problem, start, [1e8, 1e16])
    assert curve.steps < 1000
    np.testing.assert_allclose(curve.Q[1], curve.Q[0], rtol=0, atol=1e-7)


def test_a_faint_decay_still_moves_a_student_that_has_learned():
    """Two linear units keep their difference, but for the decay."""
    problem = scm.Scenario("linear", "linear", np.eye(1), eta=0.1, weight_decay=1e-16)
    Q = scm.solve(problem, scm.State(np.eye(2) / 2, np.zeros((2, 1))), [1e14]).final.Q
    assert Q[0, 0] + Q[1, 1] - 2 * Q[0, 1] == pytest.approx(np.exp(-0.02), abs=2e-3)


@pytest.mark.parametrize("g", ["square", lambda x: x**2], ids=["named", "plain"])
def test_a_polynomial_gets_the_promise_of_a_closed_form(g):
    """Phase retrieval with one unit, whose averages are moments of a Gaussian."""
    eta = 0.02

    def rates(_, y):
        Q, R = y
        kicks = 4 * (15 * Q**3 - 6 * Q**2 - 24 * Q * R**2 + 3 * Q + 12 * R**2)
        return 4 * eta * (Q + 2 * R**2 - 3 * Q**2) + eta**2 * kicks, 6 * eta * R * (1 - Q)

    alpha = np.linspace(0, 200, 101)
    exact = solve_ivp(rates, (0, 200), [0.5, 1e-3], "DOP853", alpha, rtol=1e-12, atol=1e-14).y
    curve = scm.solve(scm.Scenario(g, g, [[1]], eta), scm.State([[0.5]], [[1e-3]]), alpha)
    assert curve.method.tolerance == 1e-6
    np.testing.assert_allclose([curve.Q.ravel(), curve.R.ravel()], exact, atol=1e-6)


@pytest.mark.parametrize(
    "problem",
    [
        scm.Scenario("erf", "erf", np.eye(2), noise_std=0.1),
        scm.Scenario("relu", "relu", np.eye(2), small_eta=True, eta_v=0.1),
    ],
    ids=["erf", "relu"],
)
def test_a_sweep_in_the_lanes_of_a_core_gives_the_curves_of_solve(problem, optimized):
    start = scm.State(np.diag([0.1, 0.2]), 1e-3 * np.eye(2))
    alpha = np.linspace(0, 300, 7)
    etas = np.random.default_rng(0).permutation(np.geomspace(0.01, 1.5, 2100))
    etas[5] = 30
    table = scm.sweep(problem, start, alpha, {"eta": etas})
    assert not np.delete(table.status.values, 5).any()
    for n in (0, 5, 63, 64, 1000, 2099):
        alone = scm.solve(problem.replace(eta=etas[n]), start, alpha, throw=False)
        assert table.status[n] == alone.status
        np.testing.assert_allclose(table.Q[n], alone.Q, rtol=1e-7, atol=1e-7)
