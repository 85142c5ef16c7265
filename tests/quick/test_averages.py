import math

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from cases import random_covariance
from oracles import FUNCTIONS
from scipy import special

import jaxscm as scm

PAIRS = [
    *((g, g) for g in ("erf", "gelu", "relu", "hard_tanh", "tanh")),
    ("leaky_relu:-0.4", "linear"),
    ("erf", "gelu"),
    ("softplus", "leaky_relu"),
    ("elu", "mish"),
    ("hard_tanh", "sign"),
    ("elu", "hard_tanh"),
    ("sigmoid", "sign"),
    ("sin", "square"),
    ("hermite:0.1,1,0.5,-0.3", "swish:1.7"),
]


def three_fields(rho, seed=0):
    """Unequal norms, and correlation `rho` between the outer fields."""
    middle = np.random.default_rng(seed).normal(size=3) / 2
    vectors = np.array([[1.1, 0, 0], middle, [0.8 * rho, 0.8 * math.sqrt(1 - rho**2), 0]])
    return vectors @ vectors.T


@pytest.mark.parametrize(("f", "g"), PAIRS)
def test_i2_and_i3_match_direct_quadrature(f, g):
    for seed, rho in enumerate([0, 0.4, -0.85, 0.999, 1, -1]):
        C = three_fields(rho, seed)
        i2, i3 = oracles.i2(FUNCTIONS[f], FUNCTIONS[g], C[::2, ::2]), scm.i3(f, g, C)
        assert scm.i2(f, g, C[::2, ::2]) == pytest.approx(i2, abs=1e-7)
        assert i3 == pytest.approx(oracles.i3(FUNCTIONS[f], FUNCTIONS[g], C), abs=1e-7)


@pytest.mark.parametrize("rho", [0.3, -0.999, 1])
def test_two_jumps_follow_the_arcsine_law(rho):
    i2 = scm.i2("sign", "sign", [[3, 3 * rho], [3 * rho, 3]])
    assert i2 == pytest.approx(2 / math.pi * math.asin(rho), abs=1e-7)


def numpy_coefficients(g, count, variance):
    z, weights = oracles.normal_rule(np.array([-1, 0, 1]) / math.sqrt(variance))
    basis = [special.eval_hermitenorm(n, z) / math.sqrt(math.factorial(n)) for n in range(count)]
    return basis @ (weights * g(math.sqrt(variance) * z))


@pytest.mark.parametrize("g", ["erf", "gelu", "leaky_relu", "mish", "hard_tanh", "sign"])
def test_hermite_coefficients(g):
    for variance in (0.01, 1, 4.5):
        expected = numpy_coefficients(FUNCTIONS[g], 13, variance)
        np.testing.assert_allclose(scm.hermite_coefficients(g, 12, variance), expected, atol=1e-10)


def test_a_hermite_series_gives_its_coefficients_back():
    coefficients = np.random.default_rng(0).normal(size=20)
    found = scm.hermite_coefficients(scm.activations.HermiteSeries(coefficients), 21)
    np.testing.assert_allclose(found, [*coefficients, 0, 0], atol=1e-11)


@pytest.mark.parametrize("N", [1, 2, 5, 10])
def test_order_is_the_papers_truncation(N):
    """Eq. (3) as printed, with the middle field's scale restored."""
    f, g, C = FUNCTIONS["elu"], FUNCTIONS["softplus"], three_fields(0.9)
    std = np.sqrt(C.diagonal())
    rho, n = C / np.outer(std, std), np.arange(N)
    a, d = (numpy_coefficients(h, N + 1, C[0, 0]) for h in (f, oracles.slope(f)))
    b = numpy_coefficients(g, N + 1, C[2, 2])
    terms = np.sqrt(n + 1) * (rho[0, 1] * d[1:] * b[:-1] + rho[1, 2] * d[:-1] * b[1:])
    i3, i2 = std[1] * terms @ rho[0, 2] ** n, (a * b) @ rho[0, 2] ** np.arange(N + 1)
    assert scm.i3("elu", "softplus", C, order=N) == pytest.approx(i3, abs=1e-9)
    assert scm.i2("elu", "softplus", C[::2, ::2], order=N) == pytest.approx(i2, abs=1e-9)


@pytest.mark.parametrize("g", ["erf", "gelu", "relu"])
def test_series_and_closed_forms_agree(g):
    for seed in range(10):
        C = random_covariance(seed, 3, dim=12)
        for average, block in ((scm.i2, C[:2, :2]), (scm.i3, C)):
            assert abs(average(g, g, block, order=128) - average(g, g, block)) < 1e-12


@pytest.mark.parametrize("dim", [6, 2, 1], ids=["generic", "singular", "parallel"])
def test_i4_of_erf(dim):
    C, g = 0.5 * random_covariance(1, 4, dim), FUNCTIONS["erf"]
    z, weights = oracles.gauss_hermite_fields(C)
    expected = weights @ (oracles.slope(g)(z[:2]).prod(axis=0) * g(z[2:]).prod(axis=0))
    assert scm.i4(*["erf"] * 4, C) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("variance", [1e-8, 1e-14, 1e-24, 0])
def test_tiny_norms(variance):
    """A vanishing first field leaves g′(0) ⟨z2 g(z3)⟩, with g′(0) = 1/2 and ⟨g′⟩ = 1/2."""
    scale = np.array([math.sqrt(variance), 1, 1])
    C = three_fields(0.6) * np.outer(scale, scale)
    expected = pytest.approx(C[1, 2] / 4, abs=math.sqrt(variance) + 1e-9)
    assert scm.i3("softplus", "softplus", C) == expected
    if variance == 0:  # The mean of the two sides of the kink.
        assert scm.i3("relu", "relu", C) == expected


@pytest.mark.parametrize("g", ["relu", "tanh", "elu"])
def test_gradient_obeys_prices_theorem(g):
    """∂⟨g g⟩/∂C12 = ⟨g′ g′⟩, also where a naive series or root has a NaN."""
    by_covariance = jax.jit(jax.grad(lambda c: scm.i2(g, g, [[1, c], [c, 1]])))
    slope = oracles.slope(FUNCTIONS[g])
    for c in (0.0, 0.5, 1.0, -1.0):
        expected = oracles.i2(slope, slope, np.array([[1, c], [c, 1]]))
        assert by_covariance(c) == pytest.approx(expected, abs=1e-5)


def test_vmap_over_index_triples():
    C = jnp.asarray(random_covariance(0, 4))
    triples = jnp.indices((4, 4, 4)).reshape(3, -1).T
    table = jax.vmap(lambda t: scm.i3("gelu", "swish", C[t[:, None], t]))(triples)
    for n in (0, 6, 17, 63):
        block = np.asarray(C[triples[n, :, None], triples[n]])
        assert table[n] == pytest.approx(oracles.i3(FUNCTIONS["gelu"], FUNCTIONS["swish"], block))


def test_an_undeclared_kink_is_flagged_in_every_building_block():
    C = three_fields(1)
    with pytest.warns(scm.AccuracyWarning, match="kink near x = 0"):
        scm.i3(jnp.abs, jnp.abs, C)
    with pytest.warns(scm.AccuracyWarning, match="kink near x = 0"):
        scm.hermite_coefficients(jnp.abs, 4)
    with pytest.raises(Exception, match="lost accuracy"):
        jax.jit(lambda C: scm.i3(jnp.abs, jnp.abs, C))(C).block_until_ready()
