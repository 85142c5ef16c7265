"""The symmetric subspaces, against the paper's exact results and the full equations."""

import jax
import numpy as np
import pytest
from cases import scenario

import jaxscm as scm
from jaxscm import saad_solla
from jaxscm.analysis import asymptote, symmetric_plateau

ERF = scenario("erf", T=[[1.0]])


@pytest.mark.parametrize(("K", "M"), [(3, 3), (5, 5), (4, 9), (9, 4), (1000, 1000), (1000, 300)])
def test_equations_5_to_7_and_the_escape_time(K, M):
    found, (Q, R) = symmetric_plateau(ERF, K, M), saad_solla.plateau_overlaps(K, M)
    np.testing.assert_allclose([found.Q, found.C, found.R], [Q, Q, R], rtol=1e-11)
    if K == M:
        assert found.eps_g == pytest.approx(saad_solla.plateau_error(K), rel=1e-10)
        assert found.escape_time == pytest.approx(saad_solla.escape_time(K), rel=1e-8)


def test_the_quoted_digits():
    for height, time in (
        ((found := symmetric_plateau(ERF, 3)).eps_g, found.escape_time),
        (saad_solla.plateau_error(3), saad_solla.escape_time(3, eta=0.5) / 2),
    ):
        assert (f"{height:.12f}", f"{time:.8f}") == ("0.020296588657", "21.68356492")
    end = asymptote(ERF, 10, 11)
    digits = f"{end.R:.8f} {end.S:.6e} {end.U:.8f} {end.eps_g:.8f}"
    assert digits == "0.99144464 7.321921e-04 0.09842760 0.00979906"


def test_equation_8_is_the_slope_of_the_error():
    plateau = symmetric_plateau(ERF, 3).state
    longer = scm.State(plateau.Q + 1e-5 * np.eye(3), plateau.R)
    error = scm.generalization_error(scenario("erf", T=np.eye(3)), longer)
    assert error == pytest.approx(saad_solla.plateau_error(3, gap=1e-5), abs=1e-9)


def test_equations_10_to_12_hold_as_far_as_they_say():
    K = 300
    end, paper = asymptote(ERF, K, K + 1), saad_solla.asymptote_overlaps(K, K + 1)
    confined = saad_solla.confined_overlaps(end.R, end.S, end.U, K, K + 1)
    np.testing.assert_allclose(confined, [end.Q, end.C], rtol=1e-9)
    np.testing.assert_allclose([1 - end.R, end.S, end.U], [1 - paper.R, *paper[1:]], rtol=2 / K)
    assert pytest.approx(0.155, abs=1e-3) == K * (1 - K * end.U)
    last_term = 1 + 24 * np.pi * K**2 * (end.eps_g - saad_solla.asymptote_error(K, K + 1))
    assert last_term == pytest.approx(-1.29, abs=0.01)


@pytest.mark.parametrize(
    ("g", "K", "M"),
    [("erf", 5, 8), ("erf", 5, 2), ("relu", 3, 3)],
)
def test_the_reduced_and_the_full_equations_agree(g, K, M):
    rates = {"eta": 0.2, "noise_std": 0.2, "weight_decay": 1e-3, "drift": 1e-3}
    problem = scm.Scenario(g, g, 1.3 * np.eye(M), teacher_v=np.full(M, 0.7), **rates)
    plateau = symmetric_plateau(problem, K)
    for reduced in (plateau, *([asymptote(problem, K)] if K <= M else [])):
        full = scm.fixed_point(problem, reduced.state)
        for ours, theirs in zip(*map(jax.tree.leaves, (reduced.state, full.state)), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-10)
        assert reduced.eps_g == pytest.approx(float(full.eps_g), abs=1e-12)
        if reduced is plateau:
            repeats = np.sum(np.abs(full.eigenvalues - 1 / plateau.escape_time) < 1e-9)
            assert repeats == (K - 1) * (M - 1)


def test_a_run_of_unlike_activations_settles_at_both_points():
    K = 5
    problem = scenario("gelu", "relu", T=np.eye(K))
    plateau, end = symmetric_plateau(problem), asymptote(problem)
    for point, R in ((plateau, np.full((K, K), 0.01)), (end, 0.5 * np.eye(K))):
        # A symmetric start stays so, until rounding has had far longer to grow.
        run = scm.solve(problem, scm.State(0.5 * np.eye(K), R), [60 if point is plateau else 400])
        np.testing.assert_allclose(run.final.Q, point.state.Q, atol=1e-5)
        np.testing.assert_allclose(run.final.R, point.state.R, atol=1e-5)
    assert np.isnan(end.U)


def test_both_plateaus_at_a_large_rate():
    problem = scm.Scenario("erf", "erf", np.eye(2), eta=1.5)
    split, equal = (symmetric_plateau(problem, identical=x) for x in (False, True))
    found = [split.Q, split.C, 1 / split.escape_time, equal.C, 1 / equal.escape_time]
    np.testing.assert_allclose(found, [0.604588, 0.269659, 0.076364, 0.395812, 0.139575], atol=5e-7)
    with pytest.raises(scm.SolveError, match="does not settle"):
        symmetric_plateau(problem.replace(eta=20))
    assert np.isnan(symmetric_plateau(problem.replace(eta=20), throw=False).escape_time)


def test_derivatives_of_a_wide_plateau():
    def f(x):
        found = symmetric_plateau(scm.Scenario("erf", "erf", [[x[0]]], eta=x[1]), 1000)
        return jax.numpy.log(jax.numpy.stack([found.eps_g, found.Q, found.escape_time]))

    x = np.array([1.0, 1e-4])
    expected = np.array([(f(x + h) - f(x - h)) / 2e-4 for h in np.diag(1e-4 * x)]).T
    np.testing.assert_allclose(jax.jit(jax.jacrev(f))(x) * x, expected, rtol=1e-3)


def test_overlaps_that_rounding_leaves_open_are_flagged():
    with pytest.warns(scm.AccuracyWarning, match="vanish to rounding"):
        found = symmetric_plateau(scenario("linear", T=np.eye(2)))
    assert found.eps_g < 1e-14
    assert found.escape_time == np.inf


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: symmetric_plateau(scenario("erf")), "isotropic"),
        (lambda: symmetric_plateau(ERF.replace(T=np.eye(2), teacher_v=[1, 2])), "isotropic"),
        (lambda: symmetric_plateau(ERF), "give K"),
        (lambda: symmetric_plateau(ERF, 10**5), "K must be"),
        (lambda: symmetric_plateau(ERF.replace(loss="huber"), 20), "past the limit of 24"),
        (lambda: symmetric_plateau(ERF, 1000).state, "at most 512"),
        (lambda: asymptote(ERF, 30, 2), "past the limit of 24"),
        (lambda: asymptote("erf"), "must be a jaxscm.Scenario"),
        (lambda: saad_solla.asymptote_error(3, 2), "M must be"),
        (lambda: saad_solla.escape_time(1), "K must be"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
