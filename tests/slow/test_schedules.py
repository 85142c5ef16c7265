import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import ALPHA, START, gap, scenario

import jaxscm as scm
from jaxscm.schedules import piecewise_constant, piecewise_linear, power_law


def erf(eta):
    return scenario("erf", eta=eta, small_eta=False, noise_std=0.2)


def in_two_runs(switch, before=1.0, after=0.2, rtol=None):
    """The final state, with constant rates alone."""
    first = scm.solve(erf(before), START, switch * ALPHA / 100, rtol=rtol).final
    return scm.solve(erf(after), first, switch + (1 - switch / 100) * ALPHA, rtol=rtol)


def test_the_built_in_schedules():
    times = np.array([0, 10, 20, 30, 50])
    np.testing.assert_allclose(piecewise_constant([10, 30], [3, 2, 1])(times), [3, 2, 2, 1, 1])
    np.testing.assert_allclose(piecewise_linear([10, 30], [3, 1])(times), [3, 3, 2, 1, 1])
    annealed = power_law(eta0=2, alpha0=10, tau=5, z=0.5)
    np.testing.assert_allclose(annealed(times), 2 / np.sqrt([1, 1, 3, 5, 9]))


@pytest.mark.parametrize("switch", [0.001, 30, 33.3, 99.999])
def test_a_declared_jump_is_exact_and_costs_no_steps(switch):
    curve = scm.solve(erf(piecewise_constant([switch], [1, 0.2])), START, ALPHA)
    np.testing.assert_allclose(curve.final.Q, in_two_runs(switch).final.Q, atol=3e-9)
    assert curve.steps <= scm.solve(erf(1.0), START, ALPHA).steps + 5


def test_a_run_continues_its_schedule_also_from_a_jump():
    problem = erf(piecewise_constant([50], [1, 0.2]))
    first = scm.solve(problem, START, ALPHA / 2)
    assert first.steps == scm.solve(erf(1.0), START, ALPHA / 2).steps
    assert gap(scm.solve(problem, first.final, 50 + ALPHA / 2), in_two_runs(50)) < 1e-12


def test_a_short_declared_pulse_is_not_stepped_over():
    pulse = scm.solve(erf(piecewise_constant([70, 70.01], [0, 1, 0])), START, ALPHA)
    expected = scm.solve(erf(1.0), START, ALPHA / 1e4).final
    np.testing.assert_allclose(pulse.final.Q, expected.Q, atol=1e-11)


def test_an_optax_staircase_is_right_without_declaring_its_jumps():
    stairs = optax.exponential_decay(1.0, transition_steps=2, decay_rate=0.97, staircase=True)
    declared = piecewise_constant(np.arange(2, 100, 2), 0.97 ** np.arange(50))
    assert gap(*(scm.solve(erf(eta), START, ALPHA) for eta in (stairs, declared))) < 1e-6


@pytest.mark.parametrize(
    ("eta", "integral"),
    [
        (power_law(2, alpha0=20, tau=5), lambda t: 2 * min(t, 20) + 10 * np.log(max(t / 5 - 3, 1))),
        (piecewise_linear([0, 40], [0, 2]), lambda t: min(t, 40) ** 2 / 40 + 2 * max(t - 40, 0)),
        (lambda t: 1 + jnp.cos(t), lambda t: t + np.sin(t)),
    ],
    ids=["power law", "ramp", "function"],
)
def test_at_small_eta_a_schedule_only_changes_the_clock(eta, integral):
    scheduled = scm.solve(scenario("erf", eta=eta), START, ALPHA)
    assert gap(scheduled, scm.solve(scenario("erf"), START, list(map(integral, ALPHA)))) < 1e-7


SWITCHES = {
    "built in": lambda switch, before, after: piecewise_constant([switch], [before, after]),
    "undeclared": lambda switch, before, after: lambda t: jnp.where(t / switch < 1, before, after),
    "declared as a plain number": lambda switch, before, after: scm.Schedule(
        lambda t: before + (after - before) * (1 + jnp.sign(t - switch)) / 2, jumps=[33]
    ),
}


@pytest.mark.parametrize("kind", SWITCHES)
def test_gradients_reach_a_switch_time_and_the_values(kind):
    def scheduled(*numbers):
        return scm.solve(erf(SWITCHES[kind](*numbers)), START, ALPHA).eps_g[-1]

    point, step = np.array([33.0, 1.0, 0.2]), np.array([1e-2, 1e-4, 1e-4])
    ends = [
        [in_two_runs(*point + side * h, rtol=1e-9).eps_g[-1] for h in np.diag(step)]
        for side in (1, -1)
    ]
    slopes = jax.grad(scheduled, argnums=(0, 1, 2))(*point)
    np.testing.assert_allclose(slopes, np.subtract(*ends) / (2 * step), rtol=1e-4)


@pytest.mark.parametrize("transform", [jax.grad, lambda f: jax.grad(jax.jit(f))])
def test_a_jump_that_moves_unseen_gives_a_warning(transform):
    def rate(period, factor):
        return scm.Schedule(lambda t: factor ** jnp.argmin(abs(period * jnp.arange(5) - t)))(21)

    with pytest.warns(scm.AccuracyWarning, match="leaves their motion out"):
        transform(lambda period: rate(period, 0.5))(10.0)
    assert transform(lambda factor: rate(10, factor))(0.5) == 1


def test_a_traced_schedule_that_turns_negative_is_bad_input():
    def status(slope):
        return scm.solve(erf(lambda t: 1 + slope * t), START, ALPHA, throw=False).status

    assert jax.vmap(status)(jnp.array([-0.005, -0.02])).tolist() == [0, scm.Status.BAD_INPUT]


def test_rates_read_the_schedule_at_the_states_time():
    later = scm.State(START.Q, START.R, alpha=30)
    scheduled = scm.rates(erf(power_law(2, alpha0=10, tau=5)), later)
    np.testing.assert_allclose(scheduled.Q, scm.rates(erf(0.4), later).Q, rtol=1e-14)


@pytest.mark.parametrize("name", ["noise_std", "weight_decay", "drift", "eta_v"])
def test_any_rate_may_be_a_schedule(name, tmp_path):
    plain, alpha = scenario("erf", small_eta=False, eta=0.5), np.linspace(0, 10, 11)
    problem = plain.replace(**{name: piecewise_constant([5], [0, 0.2])})
    curve, first = scm.solve(problem, START, alpha), scm.solve(plain, START, alpha / 2)
    second = scm.solve(plain.replace(**{name: 0.2}), first.final, 5 + alpha / 2)
    np.testing.assert_allclose(curve.Q[5:], second.Q[::2], atol=1e-7)
    np.testing.assert_allclose(curve.R[5:], second.R[::2], atol=1e-7)
    np.testing.assert_allclose(curve.v[5:], second.v[::2], atol=1e-7)

    runs, off = (scm.simulate(x, START, alpha, dim=50, runs=2).Q for x in (problem, plain))
    np.testing.assert_allclose(runs[:, :6], off[:, :6], atol=1e-9)
    assert np.abs(runs - off)[:, -1].max() > 1e-3

    scm.save(tmp_path / "curve.nc", curve)
    assert repr(scm.load(tmp_path / "curve.nc").scenario) == repr(problem)
    with pytest.raises(ValueError, match=f"{name} is a schedule"):
        scm.fixed_point(problem, START)
    with pytest.raises(ValueError, match=f"gives {name} = -"):
        scm.solve(plain.replace(**{name: lambda t: 1 - t}), START, alpha)
