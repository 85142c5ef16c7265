import jax
import numpy as np
import pytest

import jaxscm as scm


def test_teachers():
    assert scm.isotropic_teacher(2).tolist() == [[1, 0], [0, 1]]
    assert scm.graded_teacher(3).tolist() == np.diag([1, 2, 3]).tolist()


def test_saad_and_sollas_start():
    start = scm.saad_solla_start(40, 30, key=0)
    norms, small = np.diag(start.Q), np.r_[start.Q[np.triu_indices(40, 1)], start.R.ravel()]
    assert start.R.shape == (40, 30)
    assert 0 < norms.min() < 0.1 < 0.4 < norms.max() < 0.5
    assert 0 < small.min() < small.max() < 1e-12
    assert small.mean() == pytest.approx(0.5e-12, rel=0.05, abs=0)
    assert np.array_equal(start.R, scm.saad_solla_start(40, 30, key=jax.random.key(0)).R)


def test_random_weights_have_the_moments_of_a_wishart_matrix():
    T, dim, norm = np.array([[1, 0.6], [0.6, 2]]), 7, 1.5
    keys = jax.random.split(jax.random.key(0), 40_000)
    starts = jax.vmap(lambda key: scm.random_start(3, T, dim=dim, norm=norm, key=key))(keys)
    Q, R = np.asarray(starts.Q) / norm**2, np.asarray(starts.R) / norm
    np.testing.assert_allclose(Q.mean(axis=0), np.eye(3), atol=0.01)
    np.testing.assert_allclose(dim * Q.var(axis=0), 1 + np.eye(3), rtol=0.05)
    np.testing.assert_allclose(dim * np.cov(R[:, 1].T), T, atol=0.04)


def test_a_huge_dimension_costs_nothing():
    start = scm.random_start(2, np.eye(2), dim=10**20, key=1)
    np.testing.assert_allclose(start.Q, np.eye(2), atol=1e-8)
    assert 1e-12 < np.abs(start.R).max() < 1e-9


def test_overlaps_of_given_weights():
    state, T = scm.overlaps([[1, 2, 0], [0, 1, 1]], [[1, 0, 3]], v=[2, 3])
    assert (state.Q.tolist(), state.R.tolist()) == ([[5, 2], [2, 2]], [[1], [3]])
    assert (T.tolist(), state.v.tolist()) == ([[10]], [2, 3])
