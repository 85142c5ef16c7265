"""Activations as data: a table against the function that it stands for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import ALPHA, START, compilations, gap, scenario

import jaxscm as scm
from jaxscm.activations.custom import as_activation
from jaxscm.activations.table import tabulate
from jaxscm.averages import tables
from jaxscm.flow.network import NetworkFlow

NEAR_KINKS = np.add.outer([-1, 0, 0.3, 1], [-1e-9, 1e-9]).ravel()
X = np.r_[3 * np.random.default_rng(0).normal(size=2000), NEAR_KINKS]
UNSORTED = scm.Activation(lambda x: jnp.abs(x - 0.3) + jnp.sin(x) * (x > -1), kinks=[0.3, -1])


@pytest.mark.parametrize(
    "g", ["tanh", "gelu", "mish", "sin", "elu", "hard_tanh", "sign", jnp.exp, UNSORTED]
)
def test_values_slopes_and_jumps(g):
    g = as_activation(g)
    table = tabulate(g)
    for found, exact in zip(table._value_and_slope(X), g._value_and_slope(X), strict=True):
        np.testing.assert_allclose(found, exact, rtol=1e-12, atol=1e-12)
    np.testing.assert_array_equal(table._jumps(), g._jumps())
    assert table.is_within(1e-12, variance=4)


def test_a_table_reaches_as_far_as_a_runaway():
    x = np.array([-3e4, -700, 90, 3e4])
    np.testing.assert_allclose(tabulate(as_activation("softplus"))(x), np.maximum(x, 0), atol=1e-9)


@pytest.mark.parametrize(("g", "std"), [("swish:12", 1), ("sin", 100), (jax.nn.relu, 1)])
def test_a_table_knows_how_far_off_it_is(g, std):
    g = as_activation(g)
    table, x = tabulate(g), std * np.random.default_rng(1).normal(size=20_000)
    error = np.abs(table._value_and_slope(x)[1] - g._value_and_slope(x)[1]).mean()
    assert 1e-11 < error < table.error(std**2)
    assert tables.choose_tables([g], std**2, None) == (False,)


def test_a_traced_table_has_the_derivatives_of_its_spline():
    values = jnp.asarray(np.random.default_rng(0).normal(size=16))

    def mean(values, read):
        value, slope = read(scm.activations.Spline(values))._value_and_slope(jnp.asarray(X))
        return jnp.mean(value * value * slope)

    gradient = jax.jit(jax.grad(mean), static_argnums=1)
    np.testing.assert_allclose(gradient(values, tabulate), gradient(values, lambda g: g), atol=1e-8)


def test_smooth_activations_share_a_program_and_each_keeps_its_own_curve():
    """g(x) = tanh(2x)/2 is tanh with all overlaps four times as large."""
    curve = scm.solve(scenario("tanh", "mish", T=np.eye(2)), START, ALPHA)
    before = compilations()
    halved = scenario(
        lambda x: jnp.tanh(2 * x) / 2, lambda x: jax.nn.mish(2 * x) / 2, np.eye(2) / 4
    )
    scaled = scm.solve(halved, scm.State(START.Q / 4, START.R / 4), ALPHA)
    others = [scm.solve(scenario(g, "sigmoid"), START, ALPHA) for g in ("softplus", "swish:0.7")]
    assert compilations() == before
    np.testing.assert_allclose(4 * scaled.Q, curve.Q, atol=1e-7)
    assert gap(*others) > 0.1


def test_a_users_kinked_functions_share_a_program_and_built_in_ones_keep_their_formula():
    def solved(g):
        return scm.solve(scenario(g, "relu"), START, ALPHA / 20)

    exact = solved("leaky_relu:0.2")
    solved(scm.Activation(lambda x: jnp.maximum(x - 0.1, 0), kinks=[0.1]))
    before = compilations()
    assert gap(solved(scm.Activation(lambda x: jnp.maximum(x, 0.2 * x), kinks=[0])), exact) < 1e-6
    assert compilations() == before
    assert not any(tables.choose_tables([*map(as_activation, ("elu", "hard_tanh"))], 1, None))


def test_a_run_that_outgrows_its_table_is_solved_again_without(monkeypatch):
    """The ripple is too fine for the table, and lies beyond the fields of the start."""

    def rippled(x):
        return x + 1e-2 * jnp.exp(-((x - 9) ** 2)) * jnp.sin(30 * x)

    tried, averaged_by = [], NetworkFlow.averaged_by
    monkeypatch.setattr(
        NetworkFlow,
        "averaged_by",
        lambda flow, scheme: tried.append(scheme.tables[0]) or averaged_by(flow, scheme),
    )
    problem = scenario(rippled, "linear", [[1]], teacher_v=[3])
    with pytest.warns(scm.AccuracyWarning):
        curve = scm.solve(problem, scm.State([[0.1]], [[0]]), [20], resolution=128)
    assert tried == [True, False]
    assert curve.Q[-1, 0, 0] == pytest.approx(9, abs=0.1)


@pytest.mark.parametrize("is_cpu", [True, False])
def test_a_sweep_over_activations_is_one_batch(is_cpu, monkeypatch):
    from jaxscm.sweeps import chunk, devices, workers

    monkeypatch.setattr(workers, "local_capacity", lambda: devices.Capacity(1, 1, is_cpu, 2**28))
    sizes, solve_batch = [], chunk.solve_batch
    monkeypatch.setattr(
        chunk, "solve_batch", lambda *x: sizes.append(len(x[1].flow.start.Q)) or solve_batch(*x)
    )
    students = ["tanh", "softplus", "mish", lambda x: jnp.sin(x)]
    problem = scenario("tanh", "sigmoid", T=np.eye(2))
    over = {"student": students, "eta": [0.5, 1]}
    table = scm.sweep(problem, START, ALPHA, over, chunk_size=8)
    assert sizes == [8]
    for n, g in enumerate(students):
        alone = scm.solve(problem.replace(student=g), START, ALPHA)
        np.testing.assert_allclose(table.Q[n, 1], alone.Q, atol=1e-9)


def test_the_eta_squared_term_has_one_program_for_all_smooth_students():
    problem = scm.Scenario("gelu", "relu", np.eye(2), 0.2)
    first, before = scm.solve(problem, START, ALPHA), compilations()
    for g in ("mish", "erf", "softplus", lambda x: x * jax.nn.sigmoid(1.7 * x)):
        curve = scm.solve(problem.replace(student=g), START, ALPHA[:7], rtol=1e-6)
        assert np.abs(curve.Q - first.Q[:7]).max() > 1e-4
    assert compilations() == before
