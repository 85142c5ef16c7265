"""The result of `optimize` in a file."""

import csv

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import DATA

import jaxscm as scm


class Own(eqx.Module):
    height: jax.Array


def optimized(params):
    def loss(params):
        return sum(jnp.sum((x - 2) ** 2) for x in jax.tree.leaves(eqx.filter(params, eqx.is_array)))

    return scm.optimize(loss, params, optax.sgd(0.25), steps=3)


PARAMS = {
    "g": scm.activations.Spline([0, 0, 1, 2], 3),
    "eta": scm.schedules.piecewise_linear([0, 9], [1, 0]),
    "more": (0.5, [np.eye(2), 3, "=text", None], {1: scm.activations.relu()}),
}


@pytest.mark.parametrize("params", [0.5, PARAMS], ids=["a number", "a tree"])
def test_it_comes_back_as_it_was(params, tmp_path):
    best = optimized(params)
    scm.save(tmp_path / "best.nc", best)
    assert eqx.tree_equal(vars(scm.load(tmp_path / "best.nc")), vars(best))


def test_a_stored_sample_opens():
    best = scm.load(DATA / "formats" / "optimization-v2.nc")
    np.testing.assert_allclose(best.params["g"].values, 2 - np.array([2, 2, 1, 0]) / 8)
    assert best.history["more"][0].tolist() == [0.5, 1.25, 1.625, 1.8125]
    assert (best.params["more"][1][1:], best.converged) == ([3, "=text", None], False)


def test_a_class_of_the_user_comes_back_as_a_dict_of_its_numbers(tmp_path):
    scm.save(tmp_path / "best.nc", best := optimized(Own(jnp.zeros(2))))
    loaded = scm.load(tmp_path / "best.nc")
    np.testing.assert_array_equal(loaded.history["height"], best.history.height)


def test_an_export_has_a_row_for_each_step(tmp_path):
    scm.save(tmp_path / "best.csv", optimized({"=a": np.zeros(2)}))
    with (tmp_path / "best.csv").open() as file:
        header, *rows = csv.reader(file)
    assert header == ["step", "loss", "params['=a'][0]", "params['=a'][1]"]
    assert np.array(rows, float)[1].tolist() == [1, 2, 1, 1]
