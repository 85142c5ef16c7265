"""Derivatives through `solve`, against finite differences and exact solutions."""

import functools

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import ALPHA, START, T, finite_difference, scenario

import jaxscm as scm
from jaxscm.activations import elu, swish
from jaxscm.schedules import piecewise_constant

NUMBERS = {
    "eta.values": [0.9, 0.4],
    "eta.times": [11.0],
    "noise_std": 0.2,
    "weight_decay": 0.0,
    "drift": 0.002,
    "eta_v": 0.0,
    "T": [[1, 0.2], [0.2, 1.5]],
    "teacher_v": [1.0, 0.8],
    "start.Q": [[0.3, 0.05], [0.05, 0.45]],
    "start.R": [[0.12, -0.03], [0.02, 0.09]],
    "start.v": [1.1, 0.7],
    "start.alpha": 1.0,
    "alpha": [7.0, 20.0],
}
NUMBERS = {name: jnp.array(value, float) for name, value in NUMBERS.items()}


def problem(p):
    eta = piecewise_constant(p["eta.times"], p["eta.values"])
    fields = {name: x for name, x in p.items() if "." not in name and name != "alpha"}
    start = scm.State(*(p[f"start.{name}"] for name in ("Q", "R", "v", "alpha")))
    return scm.Scenario("erf", "erf", eta=eta, **fields), start, p["alpha"]


def weighted(p, weights, rtol=None):
    curve = scm.solve(*problem(p), rtol=rtol)
    others = curve.Q[0, 0, 1] + curve.R[1, 1, 0] + curve.v[1, 0] + curve.final.Q[1, 1]
    return weights @ jnp.append(curve.eps_g, others)


gradient = jax.grad(weighted)
precisely = jax.jit(functools.partial(weighted, rtol=1e-14))


def direction(name):
    step = np.random.default_rng(0).uniform(0.5, 1, NUMBERS[name].shape)
    return step + step.T if step.ndim == 2 else step


@pytest.mark.parametrize("name", NUMBERS)
def test_every_number_of_the_problem(name):
    """The decay and eta_v are zero, where a term might have been left out."""
    weights, step = jnp.array([1, 2, 0.1]), direction(name)
    slope = np.sum(gradient(NUMBERS, weights)[name] * step)
    moved = finite_difference(
        lambda h: precisely(NUMBERS | {name: NUMBERS[name] + h * step}, weights), 2e-5
    )
    assert abs(slope) > 1e-4
    assert slope == pytest.approx(moved, rel=1e-5, abs=1e-7)


def test_sensitivity_agrees_with_reverse_mode_at_every_time():
    wrt = ["eta", "start", "noise_std", "weight_decay", "drift", "eta_v", "T", "teacher_v"]
    result = scm.sensitivity(*problem(NUMBERS), wrt, rtol=1e-11)  # Each mode takes its own steps.
    assert {*result.slopes, "alpha"} == set(NUMBERS)
    for time in range(2):
        slopes = gradient(NUMBERS, jnp.eye(3)[time], 1e-11)
        for name in result.slopes:
            np.testing.assert_allclose(result[name][time], slopes[name], rtol=1e-8, atol=1e-14)


def test_a_failed_run_raises_also_where_only_its_gradient_is_kept():
    slope = jax.jit(
        jax.grad(lambda eta: scm.solve(UNIT.replace(eta=eta), ONE, [200]).final.R.sum())
    )
    with pytest.raises(Exception, match="diverged"):
        slope(3.0).block_until_ready()
    with pytest.raises(Exception, match="Bad input"):
        jax.jit(jax.grad(lambda c: scm.i2("erf", "erf", jnp.array([[1, c], [c, 1]]))))(2.0).item()


UNIT, ONE = scm.Scenario("relu", "relu", [[1]]), scm.State([[0.25]], [[0.1]])


@pytest.mark.parametrize("adjoint", [None, diffrax.RecursiveCheckpointAdjoint()])
def test_an_unreached_time_has_a_nan_gradient_and_spoils_no_other(adjoint):
    def errors(eta):
        return scm.solve(UNIT.replace(eta=eta), ONE, [1, 200], throw=False, adjoint=adjoint).eps_g

    both = jax.jit(jax.vmap(lambda eta: (errors(eta), jax.jacrev(errors)(eta))))
    values, slopes = both(jnp.array([1, 3, 3.001, 2.999]))
    assert np.isfinite(slopes[:2]).tolist() == [[True, True], [True, False]]
    assert slopes[1, 0] == pytest.approx(float(values[2, 0] - values[3, 0]) / 2e-3, rel=1e-5)


def test_a_rejected_step_that_overflowed_leaves_no_nan():
    """The rate turns on without warning, after steps have grown to a length of 100."""

    @jax.jit
    @jax.value_and_grad
    def error(p):
        late = scm.Schedule(lambda t: p[0] * jax.nn.sigmoid(50 * (t - 9990)))
        start = scm.State([[p[1]]], [[p[2]]])
        return scm.solve(scenario("square", T=[[p[3]]], eta=late), start, [1e4]).eps_g[-1]

    point, step = jnp.array([0.1, 0.5, 0.1, 1]), jnp.array([0.1, 1, -0.3, 0.5])
    expected = finite_difference(lambda h: error(point + h * step)[0])
    assert error(point)[1] @ step == pytest.approx(expected, rel=1e-5)


def test_derivatives_relax_at_the_right_pace_while_the_run_rests():
    """A linear unit that has learned: R = T − (T − R₀) exp(−α), whatever its steps."""
    alpha = np.array([0.3, 1, 2.5, 6, 10])

    def overlap(change):
        start = scm.State([[(1 + change) ** 2]], [[1 + change]])
        return scm.solve(scenario("linear", T=[[1]]), start, alpha).R[:, 0, 0]

    np.testing.assert_allclose(jax.jacrev(overlap)(0.0), np.exp(-alpha), atol=1e-6)


def test_derivatives_grow_at_the_right_pace_while_the_run_rests():
    """A square unit at zero stays there, but dQ/dα = 4TQ nearby."""

    def norm(Q):
        return scm.solve(scenario("square", T=[[1]]), scm.State([[Q]], [[0]]), [5]).Q[-1, 0, 0]

    assert jax.grad(norm)(0.0) == pytest.approx(np.exp(20), rel=1e-5)


def linear_error(eta, Q=0.5, R=0.1, T=1.2, adjoint=None):
    problem = scm.Scenario("linear", "linear", [[T]], eta)
    return scm.solve(problem, scm.State([[Q]], [[R]]), [3], adjoint=adjoint).eps_g[-1]


def exact_linear_error(eta, Q=0.5, R=0.1, T=1.2):
    return (Q - 2 * R + T) / 2 * jnp.exp(3 * (eta**2 - 2 * eta))


@pytest.mark.parametrize("count", [2, 4])
def test_the_gradient_of_a_compiled_batch(count):
    """Two numbers go through forward mode, and four through reverse mode."""

    def total(error, points):
        return jax.jit(jax.vmap(lambda p: error(*p)))(points) @ jnp.array([1, 2])

    points = jnp.array([[0.4, 0.5, 0.1, 1.2], [0.7, 0.9, -0.2, 0.8]])[:, :count]
    ours, exact = (jax.grad(total, 1)(f, points) for f in (linear_error, exact_linear_error))
    np.testing.assert_allclose(ours, exact, atol=1e-7)


def test_a_second_derivative_by_one_number_needs_no_option():
    exact = float(jax.hessian(exact_linear_error)(0.4))
    assert jax.hessian(linear_error)(0.4) == pytest.approx(exact, rel=1e-7)
    assert jax.grad(jax.grad(linear_error))(0.4) == pytest.approx(exact, rel=1e-7)


def test_a_hessian_in_forward_mode():
    point = jnp.array([0.4, 0.5, 0.1, 1.2])
    ours = jax.jacfwd(jax.jacfwd(lambda p: linear_error(*p, diffrax.ForwardMode())))(point)
    exact = jax.hessian(lambda p: exact_linear_error(*p))(point)
    np.testing.assert_allclose(ours, exact, atol=1e-7)


def test_the_time_to_reach_an_error():
    def time(p):
        problem = scm.Scenario("linear", "linear", [[1]], p[0])
        return scm.objectives.time_to_error(scm.solve(problem, ONE, [200], until=p[1]))

    def exact(p):
        return jnp.log(p[1] / 0.525) / (p[0] ** 2 - 2 * p[0])

    point = jnp.array([0.4, 1e-3])
    np.testing.assert_allclose(jax.grad(time)(point), jax.grad(exact)(point), rtol=1e-5)
    assert np.isnan(jax.grad(time)(jnp.array([1e-3, 1e-3]))).all()


class Bump(eqx.Module):
    height: jax.Array

    def __call__(self, x):
        return jnp.tanh(x) + self.height * jnp.exp(-x * x)


STUDENTS_AND_TEACHERS = {
    "named": lambda p: (swish(p[0]), elu(p[1])),
    "a module and a closure": lambda p: (Bump(p[0]), lambda x: jnp.sin(p[1] * x)),
    # The kinks are declared as plain numbers, and move all the same.
    "kinks and jumps that move": lambda p: (
        scm.Activation(lambda x: jnp.maximum(x - p[0], 0), kinks=[0.7]),
        scm.Activation(lambda x: jnp.where(x > p[1], 1.0, 0.0), kinks=[0.4]),
    ),
    "trainable families": lambda p: (
        scm.trainable.normalized(scm.activations.Spline(jnp.array([0, 0, p[0], 1, 3, 4]), 5)),
        scm.activations.Mixture(["relu", scm.activations.HermiteSeries([0, 1, p[1]])], [p[1], 1]),
    ),
}


@pytest.mark.parametrize("kind", STUDENTS_AND_TEACHERS)
def test_the_parameters_of_both_activations(kind):
    """The solver reads all traced activations alike, so one whole solve stands for all kinds."""

    def error(p, pair=STUDENTS_AND_TEACHERS[kind]):
        if kind == "a module and a closure":
            return scm.solve(scenario(*pair(p)), START, ALPHA / 20, resolution=192).eps_g[-1]
        rates = scm.rates(scenario(*pair(p), T=[[1.2]]), ONE, resolution=192)
        return rates.Q[0, 0] + 3 * rates.R[0, 0]

    def with_kinks_moved(p):
        pair = STUDENTS_AND_TEACHERS[kind](p)
        return pair if "kinks" not in kind else map(scm.Activation, pair, p)

    point = jnp.array([0.7, 0.4])
    for slope, step in zip(jax.grad(error)(point), np.eye(2), strict=True):
        ends = [error(point + h * step, with_kinks_moved) for h in (1e-3, -1e-3)]
        assert slope == pytest.approx(float(ends[0] - ends[1]) / 2e-3, rel=1e-4)


def test_a_spline_that_is_straight_so_far_is_sampled_as_finely_as_its_knots():
    """On a grid that suits its values alone, a zigzag is mistaken for a slow wave."""
    line = scm.trainable.spline("linear", knots=65).values

    def rate(values):
        problem = scm.Scenario(scm.activations.Spline(values), "gelu", [[1]], eta=0.5)
        return scm.rates(problem, scm.State([[1]], [[0.4]])).Q[0, 0]

    # rate = ⟨2η g′ x Δ + η² g′² Δ²⟩, here with a sum over a fine grid.
    def directly(values):
        x, z = np.linspace(-8, 8, 1601)[:, None], np.linspace(-8, 8, 81)
        g = scm.activations.Spline(values)
        value, slope = jax.jvp(g, [x], [np.ones_like(x)])
        kick = 0.5 * slope * (scm.activations.gelu()(0.4 * x + 0.84**0.5 * z) - value)
        weights = np.exp(-(x * x + z * z) / 2)
        return jnp.sum(weights * (2 * x * kick + kick**2)) / weights.sum()

    np.testing.assert_allclose(jax.grad(rate)(line), jax.grad(directly)(line), atol=2e-5)


TEACHER = np.sqrt(T) @ np.eye(2, 5)
_W = 0.3 * np.random.default_rng(1).normal(size=(2, 5))
WEIGHTS = {
    "R = 0": _W * [0, 0, 1, 1, 1],
    "identical units": _W[[0, 0]],
    "opposed units": _W[[0, 0]] * [[1], [-1]],
    "along and against the teacher": TEACHER * [[0.5], [-0.7]],
    "a tiny norm": _W * [[1e-7], [1]],
    "a vanishing norm": _W * [[1e-10], [1]],
    "no norm": 0 * _W,
    "learned": TEACHER,
    "nearly learned": TEACHER + 1e-7 * _W,
}


def outcome(C, eta, g, method=None, rtol=None):
    problem = scm.Scenario(g, g, C[2:, 2:], eta, small_eta=g == "softplus", noise_std=0.1)
    curve = scm.solve(problem, scm.State(C[:2, :2], C[:2, 2:]), [0.5, 4], method=method, rtol=rtol)
    return curve.eps_g.sum() + curve.R[1, 0, 1] - curve.Q[1, 0, 1] / 2


from_overlaps = jax.jit(jax.value_and_grad(outcome), static_argnums=(2, 3))
# A difference quotient divides the integrator's error by its step.
precise_outcome = functools.partial(outcome, rtol=1e-13)


def gram(student, change=0):
    both = np.vstack([student, TEACHER]) + change
    return both @ both.T


@pytest.mark.filterwarnings("ignore::jaxscm.SeedWarning")
@pytest.mark.parametrize("state", WEIGHTS)
@pytest.mark.parametrize("g", ["erf", "softplus", "relu"])
def test_awkward_states(g, state):
    """One direction turns the weights, and one adds parts to them that are new to all others."""
    student = WEIGHTS[state]
    turn = np.random.default_rng(2).normal(size=(4, 5))
    grow = np.pad([[1, 0.3], [0.3, 0.5]], (0, 2))
    if g == "relu":  # Its averages are not smooth where units part, or where one grows from zero.
        turn[:2] = student @ np.random.default_rng(2).normal(size=(5, 5))
        grow *= state == "R = 0"
    if g == "relu" and state in ("identical units", "opposed units", "no norm"):
        with pytest.warns(scm.DerivativeWarning):
            assert np.isnan(from_overlaps(gram(student), 0.5, g)[1][0, 0])
            jax.effects_barrier()
        return
    gradient = from_overlaps(gram(student), 0.5, g)[1]
    for path in (lambda h: gram(student, h * turn), lambda h: gram(student) + h * grow):
        tangent = (path(1.0) - path(-1.0)) / 2
        expected = finite_difference(lambda h, path=path: precise_outcome(path(h), 0.5, g), 3e-5)
        assert np.sum(gradient * tangent) == pytest.approx(expected, rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("state", [*WEIGHTS, "a norm of one rounding error"])
def test_the_series_for_the_eta_squared_term_has_the_gradient_of_the_closed_form(state):
    C = gram(WEIGHTS.get(state, _W * [[2e-8], [1]]))
    series, exact = (from_overlaps(C, 0.5, "erf", m)[1] for m in ("pair-series:32", None))
    np.testing.assert_allclose(series, exact, atol=1e-4)
