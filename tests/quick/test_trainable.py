import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from cases import random_covariance

import jaxscm as scm
from jaxscm import trainable
from jaxscm.activations import Mixture, Spline

X = np.linspace(-4, 4, 161)
Z, WEIGHTS = oracles.normal_rule(np.array([-1.0, 0, 1]))


@pytest.mark.parametrize("knots", [4, 13, 129])
def test_a_spline_meets_its_values_and_continues_in_straight_lines(knots):
    values = np.random.default_rng(knots).normal(size=knots)
    g = Spline(values, span=3)
    np.testing.assert_allclose(g(g.knots), values, atol=1e-11)
    for ends, far in ((np.s_[:2], -1e3), (np.s_[-2:], 1e3)):
        line = np.polyfit(g.knots[ends], values[ends], 1)
        assert g(far) == pytest.approx(np.polyval(line, far))


@pytest.mark.parametrize("name", ["gelu", "erf", "softplus"])
def test_fits_converge_to_a_smooth_activation(name):
    exact = oracles.FUNCTIONS[name]
    assert np.abs(trainable.spline(name)(X) - exact(X)).max() < 1e-2
    assert np.abs(trainable.spline(name, knots=65, span=8)(X) - exact(X)).max() < 1e-5
    errors = [WEIGHTS @ (trainable.hermite(name, order)(Z) - exact(Z)) ** 2 for order in (4, 24)]
    assert errors[1] < 1e-5 * errors[0]


def test_a_mixture_has_the_averages_of_its_parts():
    parts, weights = ["relu", "elu", "hard_tanh"], [0.5, -0.3, 0.8]
    g, teacher, C = Mixture(parts, weights), Mixture(["sign", "relu"]), random_covariance(0, 3)
    assert g.kinks.tolist() == [-1, 0, 1]

    def direct(x):
        return sum(w * oracles.FUNCTIONS[name](x) for w, name in zip(weights, parts, strict=True))

    expected = oracles.i3(direct, lambda y: (np.sign(y) + np.maximum(y, 0)) / 2, C)
    assert scm.i3(g, teacher, C) == pytest.approx(expected, abs=1e-6)
    with pytest.raises(ValueError, match="student cannot be 'Mixture'"):
        scm.Scenario(teacher, teacher, [[1]])


@pytest.mark.parametrize(
    "g", ["relu", "hermite:3,1,0.5", Spline([1, 0, 2, 5]), Mixture(["hard_tanh", "softplus"])]
)
def test_normalized_has_unit_spread_and_forgets_the_scale(g):
    unit = trainable.normalized(g)
    assert WEIGHTS @ unit(Z) ** 2 - (WEIGHTS @ unit(Z)) ** 2 == pytest.approx(1, abs=1e-9)
    slope = jax.grad(lambda c: trainable.normalized(Mixture([g], [c]), variance=2)(0.7))(3.0)
    assert slope == pytest.approx(0, abs=1e-12)


def test_an_activation_serves_in_a_users_float32_network():
    g, x = trainable.spline("gelu"), jnp.ones(3, jnp.float32)
    network = eqx.nn.MLP(3, 1, 4, 1, activation=g, dtype=jnp.float32, key=jax.random.key(0))
    slopes = eqx.filter_jit(eqx.filter_grad(lambda network: network(x)[0]))(network)
    assert network(x).dtype == slopes.layers[0].weight.dtype == jnp.float32
    assert np.any(slopes.activation.values)
    assert jax.jit(jax.grad(g))(0.5) == pytest.approx(oracles.slope(g)(0.5).item())
    assert jax.jit(g)(0.5) == pytest.approx(float(g(0.5)))
    assert jax.jit(scm.schedules.power_law(2))(1.0) == 1
