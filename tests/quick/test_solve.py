import os
import subprocess
import sys

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import ALPHA, START, TESTS, T, compilations, gap, scenario

import jaxscm as scm

RELU = scenario("relu")


def test_a_linear_unit_follows_its_exact_solution():
    alpha = np.linspace(0, 12, 97)
    problem = scenario("linear", T=[[2]], eta=0.5), scm.State([[1]], [[0]]), alpha
    decay = np.exp(-alpha / 2)
    np.testing.assert_allclose(scm.solve(*problem).R[:, 0, 0], 2 * (1 - decay), atol=1e-6)
    curve = scm.solve(*problem, rtol=1e-9)
    np.testing.assert_allclose(curve.R[:, 0, 0], 2 * (1 - decay), atol=1e-8)
    np.testing.assert_allclose(curve.eps_g, 1.5 * decay**2, atol=1e-8)


def test_lists_and_integers_are_fine_and_new_numbers_do_not_recompile():
    expected = scm.solve(RELU, START, 2 * ALPHA)
    compiled = compilations()
    problem = scm.Scenario("ReLU", "RELU", [[1, 0], [0, 2]], eta=2, small_eta=True)
    start = scm.State([[0.1, 0], [0, 0.2]], ((0.001, 0), (0, 0.001)), v=[1, 1], alpha=0)
    assert gap(scm.solve(problem, start, range(0, 101, 10)), expected) < 1e-8
    assert compilations() == compiled > 0


def test_a_run_continues_from_its_final_state():
    whole, first = scm.solve(RELU, START, ALPHA), scm.solve(RELU, START, ALPHA / 5)
    second = scm.solve(RELU, first.final, np.maximum(ALPHA, 20))
    assert (first.final.alpha, second.final.alpha) == (20, 100)
    np.testing.assert_allclose(second.R[2:], whole.R[2:], atol=1e-8)


@pytest.mark.parametrize(("eta", "alpha"), [(0, ALPHA), (1, 0 * ALPHA)])
def test_standing_still(eta, alpha):
    curve = scm.solve(RELU.replace(eta=eta), START, alpha)
    np.testing.assert_allclose(curve.Q, np.broadcast_to(START.Q, (11, 2, 2)), atol=1e-15)


@pytest.mark.parametrize("g", ["relu", "softplus"])
def test_a_unit_with_zero_norm_is_the_limit_of_small_ones(g):
    # ReLU's curve approaches its limit only as the fourth root of Q_11.
    zero, small = (scm.State([[q, 0], [0, 0.3]], [[0, 0], [0.1, 0]]) for q in (0, 1e-28))
    curve = scm.solve(scenario(g), zero, ALPHA, rtol=1e-9)
    assert curve.Q[-1, 0, 0] > 0.5
    assert gap(curve, scm.solve(scenario(g), small, ALPHA, rtol=1e-9)) < 1e-7


def test_identical_units_stay_identical():
    curve = scm.solve(RELU, scm.State(np.full((2, 2), 0.3), [[0.1, 0], [0.1, 0]]), ALPHA)
    np.testing.assert_allclose(curve.R[:, 0], curve.R[:, 1], atol=1e-6)
    assert curve.eps_g[-1] > 0.1


@pytest.mark.parametrize("T", [np.ones((2, 2)), np.diag([1, 0]), np.zeros((2, 2))])
def test_a_singular_teacher_is_learned(T):
    start = scm.State(START.Q, 0.01 * np.array([T[0], 0 * T[0]]))
    assert scm.solve(RELU.replace(T=T), start, 10 * ALPHA).eps_g[-1] < 1e-7


def test_until_stops_at_the_given_error():
    curve = scm.solve(RELU, START, ALPHA, until=1e-3)
    assert curve.status == scm.Status.SUCCESS
    assert scm.generalization_error(RELU, curve.final) == pytest.approx(1e-3, rel=1e-8)
    assert np.array_equal(np.isfinite(curve.eps_g), curve.final.alpha >= ALPHA)
    assert scm.solve(RELU, START, ALPHA, until=10).final.alpha == 0
    assert scm.solve(RELU, START, ALPHA, until=1e-12).final.alpha == 100


def test_divergence_says_where_and_keeps_the_part_reached():
    problem = scm.Scenario("erf", "erf", T, eta=1e4)
    with pytest.raises(scm.SolveError, match=r"diverged at α = 2\d\.\d+") as caught:
        scm.solve(problem, START, ALPHA)
    curve = scm.solve(problem, START, ALPHA, throw=False)
    assert curve.status == caught.value.curve.status == scm.Status.DIVERGED
    assert np.isfinite(curve.eps_g).tolist() == [True] * 3 + [False] * 8
    assert np.isnan(curve.Q[3:]).all()
    assert curve.steps < 500
    assert scm.solve(problem.replace(eta=1e200), START, ALPHA, throw=False).final.alpha == 0


def test_running_out_of_steps_says_where_and_keeps_the_part_reached():
    with pytest.raises(scm.SolveError, match=r"used up its 50 steps at α = \d+") as caught:
        scm.solve(RELU, START, ALPHA, max_steps=50)
    curve, reached = caught.value.curve, np.isfinite(caught.value.curve.eps_g)
    assert curve.status == scm.Status.MAX_STEPS
    assert 1 < reached.sum() < len(ALPHA)
    np.testing.assert_allclose(
        curve.R[reached], scm.solve(RELU, START, ALPHA).R[reached], atol=1e-8
    )


def test_vmap_solves_each_point_and_isolates_bad_ones():
    def run(eta, overlap):
        start = scm.State(START.Q, overlap * jnp.eye(2))
        return scm.solve(RELU.replace(eta=eta), start, ALPHA, throw=False)

    etas, overlaps = jnp.array([0.5, 1, -1, jnp.nan, 1]), jnp.array([1e-3, 1e-3, 0, 0, 5])
    batch = jax.jit(jax.vmap(run))(etas, overlaps)
    assert batch.status.tolist() == [0, 0, *[scm.Status.BAD_INPUT] * 3]
    assert np.isnan(batch.eps_g[2:]).all()
    for n in range(2):
        single = jax.tree.map(lambda x, n=n: x[n], batch)
        assert gap(single, scm.solve(RELU.replace(eta=etas[n]), START, ALPHA)) < 1e-8


def test_jit_raises_at_run_time():
    final = jax.jit(lambda *problem: scm.solve(*problem, rtol=1e-9).eps_g[-1])
    eager = scm.solve(RELU, START, ALPHA, rtol=1e-9)
    assert final(RELU, START, ALPHA) == pytest.approx(eager.eps_g[-1])
    with pytest.raises(Exception, match="Bad input"):
        final(RELU, START, ALPHA[::-1]).block_until_ready()


def test_another_solver():
    curve = scm.solve(RELU, START, ALPHA, solver=diffrax.Tsit5())
    assert curve.settings.solver == "Tsit5"
    assert gap(curve, scm.solve(RELU, START, ALPHA, rtol=1e-9)) < 1e-8


def test_float32_works_where_the_user_asks_for_it():
    program = """
from cases import *
case = references()["gelu-learns-swish"]
curve = scm.solve(scenario("gelu", "swish"), START, ALPHA)
print(curve.R.dtype, curve.status, np.abs(curve.R - np.array(case["expected"]["R"])).max() < 1e-3)
"""
    result = subprocess.run(
        [sys.executable, "-c", program],
        cwd=TESTS,
        env=os.environ | {"JAX_ENABLE_X64": "0"},
        capture_output=True,
        text=True,
    )
    assert result.stdout.split() == ["float32", "0", "True"], result.stderr


def test_reprs_show_what_matters():
    assert "T=[[1, 0], [0, 2]], eta=1, small_eta=True" in repr(RELU)
    assert "R=[[0.001, 0], [0, 0.001]]" in repr(START)
    assert "relu learns relu, K=2, M=2" in repr(scm.solve(RELU, START, ALPHA))
