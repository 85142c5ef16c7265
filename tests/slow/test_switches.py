"""Events between two steps: switches in a user's function, however it is written, and `until`."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxscm as scm

ONE = scm.Scenario("erf", "erf", [[1.0]], small_eta=True)
START = scm.State([[0.3]], [[0.1]])


def after(time):
    """Without the η² term, only the integral of η counts."""
    return float(scm.solve(ONE, START, [time]).eps_g[-1])


def edges(c, w):
    return jnp.stack([c - w, c + w])


# Each is 1 within w of c, and 0 elsewhere.
PULSES = {
    "abs": lambda t, c, w: jnp.where(jnp.abs(t - c) < w, 1.0, 0.0),
    "expanded square": lambda t, c, w: 1.0 * (t * (t - 2 * c) < w * w - c * c),
    "look-up": lambda t, c, w: jnp.array([0.0, 1, 0])[jnp.searchsorted(edges(c, w), t)],
    "digitize": lambda t, c, w: 1.0 * (jnp.digitize(t, edges(c, w)) == 1),
    "rounding": lambda t, c, w: 1.0 * (jnp.round(((t - c) / (2 * w)).clip(-2, 2)) == 0),
    "logarithm": lambda t, c, w: jnp.heaviside(jnp.log(w / jnp.abs(t - c)), 0),
    "cosine": lambda t, c, w: 1.0 * (jnp.cos((t - c) / 400) > jnp.cos(w / 400)),
    "cond": lambda t, c, w: jax.lax.cond(t < c + w, lambda: 1.0 * (t > c - w), lambda: 0.0),
}


def test_random_pulses_of_every_spelling_equal_a_solve_in_pieces():
    def pulsed(centres, widths, base):
        each = list(zip(PULSES.values(), jnp.array(centres), jnp.array(widths), strict=True))
        return full.replace(eta=lambda t: base + 2 * sum(f(t, c, w) for f, c, w in each))

    random, full = np.random.default_rng(1), ONE.replace(small_eta=False, weight_decay=1e-3)
    for base in (0.0, 0.0, *random.uniform(0, 0.003, 4)):
        centres = random.permutation(8) * 120 + random.uniform(1, 119, 8)
        widths, state = random.uniform(0.02, 0.2, 8), START
        for n, end in enumerate([*np.sort(edges(centres, widths), None), 1000]):
            state = scm.solve(full.replace(eta=base + 2 * (n % 2)), state, [end]).final
        found = scm.solve(pulsed(centres, widths, base), START, [1000]).final
        np.testing.assert_allclose(found.R, state.R, atol=1e-7)


BUMPS = [
    lambda s: jnp.exp(-s * s),
    lambda s: s * s * jnp.exp(-s * s),
    lambda s: jax.nn.sigmoid(5 * s + 5) - jax.nn.sigmoid(5 * s - 5),
    lambda s: jnp.interp(s, jnp.array([-1.0, 0, 1]), jnp.array([0.0, 1, 0])),
]


def test_narrow_pulses_without_jumps_are_not_stepped_over():
    def eta(t):
        return 20 * sum(bump((t - 203.35 * n) / 0.01) for n, bump in enumerate(BUMPS, 1))

    area = 0.2 * (1.5 * np.pi**0.5 + 2 + 1)
    found = scm.solve(ONE.replace(eta=eta), START, [1000]).eps_g[-1]
    assert found == pytest.approx(after(area), abs=1e-7)


def test_random_trains_of_pulses_also_in_a_batch():
    def final(period, width):
        train = ONE.replace(eta=lambda t: jnp.where(t % period > period - width, 1.0, 0.0))
        return scm.solve(train, START, [1000]).eps_g[-1]

    period, width = np.random.default_rng(2).uniform([3, 1e-3], [90, 1e-2], (6, 2)).T
    expected = list(map(after, 1000 // period * width))
    np.testing.assert_allclose(jax.vmap(final)(period, width), expected, atol=1e-8)


# From 1 to 0.2 at the time s, and constant until 10.
SWITCHES = {
    "look-up": lambda t, s: jnp.array([1, 0.2])[jnp.searchsorted(jnp.array([s]), t)],
    "floor": lambda t, s: 0.2 ** jnp.floor(t / s),
    "integer": lambda t, s: jnp.array([1, 0.2])[(t / s).astype(int)],
    "floor division": lambda t, s: 0.2 ** (t // s),
    "root": lambda t, s: jnp.where(jnp.sqrt(t) < jnp.sqrt(s), 1, 0.2),
    "optax": lambda t, s: optax.join_schedules([lambda _: 1.0, lambda _: 0.2], [s])(t),
}


@pytest.mark.parametrize("count", [2, 6], ids=["2 in forward mode", "6 in reverse mode"])
def test_switch_times_of_every_spelling_have_their_gradient(count):
    def final(times):
        each = list(zip(SWITCHES.values(), times, strict=False))
        eta = lambda t: sum(f(t, s) for f, s in each) / count  # noqa: E731
        return scm.solve(ONE.replace(eta=eta), START, [10]).eps_g[-1]

    times = np.linspace(5.5, 8.5, count)
    slope = 0.8 / count * (after(7.6 + 1e-3) - after(7.6 - 1e-3)) / 2e-3
    np.testing.assert_allclose(jax.grad(final)(times), slope, rtol=1e-5)


def test_what_cannot_be_followed_says_what_to_declare():
    def counted(t):
        return 0.5 ** jax.lax.while_loop(lambda n: 3.0 * n < t, lambda n: n + 1, 0)

    with pytest.warns(scm.AccuracyWarning, match=r"inside a loop.*jumps=\["):
        scm.rates(ONE.replace(eta=counted), START)


def test_no_pulse_of_a_fast_oscillation_is_missed():
    pulsed = ONE.replace(eta=lambda t: jnp.where(jnp.sin(20 * np.pi * t) > 0.999, 1.0, 0.0))
    expected = after(40 * np.arccos(0.999) / np.pi)
    assert scm.solve(pulsed, START, [40]).eps_g[-1] == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("eta", [lambda t: 1.0 * (t * 2000 % 1 < 0.001), lambda t: t * 2000 % 1])
def test_too_many_pulses_or_teeth_are_refused(eta):
    with pytest.raises(ValueError, match="goes up and down over 10,000 times"):
        scm.solve(ONE.replace(eta=eta), START, [10])
    valid = jax.jit(lambda schedule, last: schedule._check("eta", 0.0, last))
    assert valid(scm.Schedule(eta), 1.0) and not valid(scm.Schedule(eta), 10.0)


def test_a_very_fine_staircase_counts_as_smooth():
    fine = ONE.replace(eta=lambda t: 1 - jnp.floor(t * 1e8) / 1e9)
    with pytest.warns(scm.AccuracyWarning, match="stairs"):
        assert scm.solve(fine, START, [10]).eps_g[-1] == pytest.approx(after(5.0), abs=1e-7)


@pytest.mark.parametrize(
    "step",
    [
        lambda x, c: jnp.searchsorted(jnp.array([c]), x),
        lambda x, c: x**3 > c**3,
        lambda x, c: jax.lax.scan(lambda n, at: (n + (x > at), None), 0.0, jnp.array([c]))[0],
    ],
    ids=["look-up", "cube", "scan"],
)
def test_a_declared_kink_moves_however_it_is_written(step):
    def mean(c):
        return scm.hermite_coefficients(scm.Activation(lambda x: 1.0 * step(x, c), [0.5]), 0)[0]

    assert jax.grad(mean)(0.5) == pytest.approx(-np.exp(-1 / 8) / (2 * np.pi) ** 0.5, rel=1e-9)


def test_a_narrow_feature_of_an_activation_is_named():
    with pytest.raises(ValueError, match=r"jumps.*near x = 0\.50"):
        scm.Activation(lambda x: jnp.tanh(x) + ((x - 0.5) ** 2 < 1e-9))
    with pytest.warns(scm.AccuracyWarning, match=r"narrow bump near x = 0\.50"):
        scm.Activation(lambda x: jnp.tanh(x) + 0.1 * jnp.exp(-(((x - 0.5) / 0.02) ** 2)))


@pytest.mark.parametrize("solver", [None, diffrax.Kvaerno5()], ids=str)
def test_until_stops_at_the_first_crossing_of_a_dense_curve(solver):
    """Weight decay drags a long student through the teacher, so ε_g dips and rises again."""
    random, alpha = np.random.default_rng(3), np.linspace(0, 10, 4001)
    for _ in range(12):
        problem, length = (
            ONE.replace(weight_decay=random.uniform(0.05, 0.3)),
            random.uniform(1.3, 2),
        )
        start = scm.State([[length**2]], [[length - 10 ** random.uniform(-5, -2)]])
        dense = np.asarray(scm.solve(problem, start, alpha, rtol=1e-9).eps_g)
        assert dense[-1] > 2 * dense.min()
        for factor in (0.98, 1.02, 1.5):
            curve = scm.solve(problem, start, [10], until=factor * dense.min(), solver=solver)
            expected = alpha[np.argmax(dense <= factor * dense.min())] if factor > 1 else 10
            assert curve.final.alpha == pytest.approx(expected, abs=2.5e-3)
