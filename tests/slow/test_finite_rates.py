"""Whole curves with the η² term."""

import itertools

import numpy as np
import pytest
from cases import ALPHA, START, gap, scenario

import jaxscm as scm
from jaxscm.methods import PairSeries


def erf(eta, **options):
    return scenario("erf", eta=eta, small_eta=False, **options)


@pytest.mark.filterwarnings("ignore::jaxscm.AccuracyWarning")
def test_truncation_error_covers_the_eta_squared_term():
    statuses = set()
    for eta, norm, end in [*itertools.product([0.5, 1, 2], [1, 3], [100]), (0.5, 1, 1000)]:
        problem, alpha = erf(eta, T=norm * np.diag([0.7, 1])), end / 100 * ALPHA
        curve = scm.solve(problem, START, alpha, method=PairSeries(24))
        error = gap(curve, scm.solve(problem, START, alpha))
        assert error < 100 * curve.truncation_error + 1e-9
        # The outputs of a long run miss the early times, which the estimate must not.
        assert curve.truncation_error < 10 * error or end > 100
        assert error < 1e-4 or curve.status == scm.Status.INACCURATE
        statuses.add(int(curve.status))
    assert statuses == {scm.Status.SUCCESS, scm.Status.INACCURATE}


def test_the_order_rises_until_the_tolerance_is_met():
    """At this rate the student outgrows the teacher, from whose norms the first guess is made."""
    problem, start = erf(3.7, T=[[1]]), scm.State([[0.1]], [[0]])
    exact, orders = scm.solve(problem, start, ALPHA), []
    for tolerance in (None, 1e-6):
        curve = scm.solve(problem, start, ALPHA, method=PairSeries(tolerance=tolerance))
        assert gap(curve, exact) < (tolerance or 1e-4)
        assert repr(curve.method) in repr(curve)
        orders.append(curve.method.order)
    assert 24 < orders[0] < orders[1]


def test_a_fixed_order_that_is_too_low_warns():
    with pytest.warns(scm.AccuracyWarning, match="1e-04.*order above 24"):
        scm.solve(erf(3.0), START, ALPHA, method="pair-series:24")


@pytest.mark.parametrize(
    ("g", "method", "end"), [("erf", PairSeries(24), 900), ("relu", None, 900)]
)
def test_the_error_falls_to_rounding(g, method, end):
    problem = scenario(g, T=[[1, 0.2], [0.2, 1.2]], eta=0.7, small_eta=False)
    curve = scm.solve(problem, START, end / 50 * ALPHA, method=method)
    assert curve.eps_g[-1] < 1e-14


@pytest.mark.usefixtures("optimized")
def test_a_wide_network_agrees_with_sgd():
    problem = scm.Scenario("tanh", "tanh", np.eye(32), eta=0.03)
    start = scm.random_start(32, problem.T, dim=300, key=0, norm=0.5)
    curve = scm.solve(problem, start, [0, 2, 5])
    assert curve.method == PairSeries(12, 1e-3)
    assert 0 < curve.truncation_error < curve.method.tolerance / 2
    runs = scm.simulate(problem, start, [0, 2, 5], dim=2000, runs=4)
    norms = np.einsum("...ii", runs.Q[:, -1]).mean() / 32
    assert np.trace(curve.Q[-1]) / 32 == pytest.approx(norms, abs=3e-3)
    assert curve.eps_g[-1] == pytest.approx(np.mean(runs.eps_g[:, -1].tolist()), rel=0.03)


@pytest.mark.parametrize(("g", "method"), [("gelu", PairSeries(16, 1)), ("relu", None)])
def test_equal_units_stay_equal_where_they_are_unstable(g, method):
    problem = scenario(g, T=np.diag([1, 0.9]), eta=0.6, small_eta=False)
    start = scm.State(np.full((2, 2), 0.3), np.full((2, 2), 0.1))
    assert np.ptp(scm.solve(problem, start, 4 * ALPHA, method=method).final.Q) == 0


def test_a_run_that_ends_with_unreal_overlaps_is_not_a_success():
    """The start is off by an amount that passes as rounding, and grows."""
    problem = scenario("gelu", T=np.diag([1, 0.9]), eta=0.6, small_eta=False)
    start = scm.State(0.3 - 1e-8 * np.eye(2), np.full((2, 2), 0.1))
    with pytest.raises(scm.SolveError, match="tell its units apart") as failure:
        scm.solve(problem, start, ALPHA, method=PairSeries(16, 1))
    assert failure.value.curve.status == scm.Status.NUMERICAL_FAILURE
