"""Each mistake gets one line that names it, before the solver is compiled."""

import math

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import ALPHA, START, compilations, scenario

import jaxscm as scm
from jaxscm import methods, schedules

ERF, EYE = scenario("erf"), np.eye(2)


def solving(problem=ERF, start=START, alpha=ALPHA, **options):
    return lambda: scm.solve(problem, start, alpha, **options)


def simulating(problem=ERF, alpha=ALPHA, **options):
    return lambda: scm.simulate(problem, START, alpha, **{"dim": 1000} | options)


def wide(K, **options):
    return scenario("erf", T=np.eye(K), **options), scm.State(np.eye(K), np.zeros((K, K)))


@jax.custom_jvp
def wrong_derivative(x):
    return jnp.tanh(x)


wrong_derivative.defjvps(lambda dx, y, x: dx)

MISTAKES = {
    "Unknown activation 'rleu'. Did you mean 'relu'": lambda: scenario("rleu"),
    "student must be a name": lambda: scenario(3),
    "student cannot be 'sign'": lambda: scenario("sign"),
    "student cannot be 'steps'": lambda: scenario(
        scm.Activation(lambda x: x + jnp.sign(x), [0], name="steps")
    ),
    "relu has no parameter": lambda: scenario("relu:2"),
    "Cannot read beta": lambda: scenario("swish:__import__('os')"),
    "beta contains NaN": lambda: scenario("swish:nan"),
    "1 to 64 coefficients": lambda: scm.activations.HermiteSeries([]),
    "'tanh' calls NumPy.*jax.numpy": lambda: scenario(np.tanh),
    "'erf' calls NumPy, SciPy or math": lambda: scenario(math.erf),
    "branches on its argument.*jnp.where": lambda: scenario(lambda x: x if x > 0 else 0),
    "not one real number": lambda: scenario(lambda x: jnp.array([x, x])),
    "NaN or infinite near x = -0.00": lambda: scenario(jnp.sqrt),
    "jumps.*near x = 0.50; declare": lambda: scenario("erf", lambda x: jnp.sign(x - 0.5)),
    "disagrees with its own derivative": lambda: scenario(wrong_derivative),
    "9 kinks.*limit is 8": lambda: scm.Activation(jnp.abs, kinks=range(9)),
    "T must be a matrix": lambda: scenario("erf", T=[1, 2]),
    "T must be square": lambda: scenario("erf", T=[[1, 2]]),
    "T is not symmetric": lambda: scenario("erf", T=[[1, 0.5], [0, 1]]),
    "T is not positive semidefinite": lambda: scenario("erf", T=[[1, 2], [2, 1]]),
    "T contains NaN": lambda: scenario("erf", T=[[np.nan]]),
    "T has 513 units; the limit is 512": lambda: scenario("erf", T=np.eye(513)),
    "eta is negative": lambda: ERF.replace(eta=-1),
    "eta must be a single number, got '0.1'": lambda: ERF.replace(eta="0.1"),
    "eta must have a number for each": lambda: scm.solve(ERF.replace(eta=[1, 2, 3]), START, [1]),
    "drift must be a single number": lambda: ERF.replace(drift=1j),
    "small_eta must be True or False": lambda: ERF.replace(small_eta="no"),
    "teacher_v must have a number for each": lambda: ERF.replace(teacher_v=[1]),
    "Did you mean 'weight_decay'": lambda: ERF.replace(weightdecay=1),
    "Q must be a matrix": lambda: scm.State([[1, 0], [0]], EYE),
    "Q is not symmetric": lambda: scm.State([[1, 0.5], [0, 1]], EYE),
    "R contains NaN": lambda: scm.State(EYE, np.inf + EYE),
    "R must have a row for each": lambda: scm.State(EYE, [[0, 0]]),
    "v must have a number for each": lambda: scm.State(EYE, EYE, v=[1]),
    "R must have a column for each": solving(start=scm.State(EYE, [[0], [0]])),
    "no real vectors.*reduce R": solving(start=scm.State(EYE, 1.001 * EYE)),
    "no real vectors.*raise the diagonal": solving(start=scm.State(0 * EYE, 1e-3 * EYE)),
    "is not positive semidefinite": solving(start=scm.State(-0.1 * EYE, 0 * EYE)),
    "noise_std is negative": solving(eqx.tree_at(lambda s: s.noise_std, ERF, jnp.array(-1.0))),
    "must be a jaxscm.Scenario": solving(START, ERF),
    "batch axis": solving(start=jax.tree.map(lambda x: x[None], START)),
    "alpha has a negative time": solving(alpha=[-1, 0]),
    "alpha is not sorted": solving(alpha=[0, 2, 1]),
    "alpha contains NaN": solving(alpha=[0, np.inf]),
    "alpha must hold 1 to": solving(alpha=[]),
    "alpha begins before start.alpha": solving(start=scm.State(START.Q, START.R, alpha=5)),
    "order must be a whole number from 1": solving(order=0),
    "order must be.*got 2.5": solving(order=2.5),
    "resolution must be.*4,096": solving(resolution=10**6),
    "rtol must be a plain number": solving(rtol=0.0),
    "max_steps must be": solving(max_steps=-1),
    "until must be above 0": solving(until=0),
    "Unknown method 'sobel'. Did you mean 'sobol'": solving(method="sobel"),
    "method must be an object": solving(method=3),
    "Unknown argument of Sobol 'size'": solving(method="sobol:size=4"),
    "Cannot read order": solving(method="pair-series:many"),
    "must be even": lambda: methods.PairSeries(7),
    "order must be a whole number from 4 to 192": lambda: methods.PairSeries(1000),
    "tolerance must be": lambda: methods.PairSeries(tolerance=0),
    "power of two": lambda: methods.Sobol(1000),
    "solver must be an adaptive": solving(solver=diffrax.Euler()),
    "adjoint must be": solving(adjoint=diffrax.BacksolveAdjoint()),
    "no closed form for 'tanh'": solving(scenario("tanh", small_eta=False), method="closed-form"),
    "130 is past the limit of 128": solving(*wide(65, small_eta=False), method="closed-form"),
    "66 is past the limit of 64": solving(*wide(33, small_eta=False), method="pair-series"),
    "memory limit of 131,072": solving(*wide(32, small_eta=False), method=methods.Sobol(2**18)),
    "gives eta = -0.* at α = 50": solving(ERF.replace(eta=lambda t: 1 - t / 50)),
    "gives eta = inf at α = 0": solving(ERF.replace(eta=lambda t: 1 / t)),
    "schedule 'custom' branches": lambda: ERF.replace(eta=lambda t: 1 if t < 5 else 0),
    "value of piecewise_constant is negative": lambda: schedules.piecewise_constant([1], [1, -1]),
    "needs 2 values for its 1 times": lambda: schedules.piecewise_constant([1], [1]),
    "not ascending": lambda: schedules.piecewise_linear([2, 1], [1, 1]),
    "tau must be above 0": lambda: schedules.power_law(1, tau=0),
    "eta0 is negative": lambda: schedules.power_law(-1),
    "dim is 3, but K . M = 4": simulating(dim=3),
    "memory limit of 100,000,000": simulating(dim=10**7),
    "1e.12 examples, past the limit": simulating(alpha=[1e9]),
    "runs must be a whole number": simulating(runs=0),
    "Did you mean 'binary'": simulating(inputs="binry"),
    "key must be one integer or one JAX key": simulating(key=jax.random.split(jax.random.key(0))),
    "The result would hold": simulating(alpha=np.arange(1000), runs=10_000),
    "schedule 'custom' gives eta = -": simulating(ERF.replace(eta=lambda t: 1 - t)),
    "simulate cannot run under jit": lambda: jax.jit(lambda s: simulating(s)())(ERF),
    "ask for fewer times": solving(*wide(100), np.arange(10_000)),
    "C must be 3 × 3": lambda: scm.i3("erf", "erf", EYE),
    "C is not positive semidefinite": lambda: scm.i2("erf", "erf", [[1, 2], [2, 1]]),
    "Sobol samples a whole network": lambda: scm.i4(*["erf"] * 4, np.eye(4), method="sobol"),
    "variance is negative": lambda: scm.hermite_coefficients("erf", 3, -1),
    "dim must be a whole number from 5": lambda: scm.random_start(3, EYE, dim=4, key=0),
    "K must be a whole number": lambda: scm.saad_solla_start(10**9, 2, key=0),
    "Unknown parameter 'student.bta'. Did you mean 'student.beta'": lambda: scm.sensitivity(
        scenario("swish"), START, ALPHA, "student.bta"
    ),
    "teacher is erf, which has no named": lambda: scm.sensitivity(ERF, START, ALPHA, ["teacher"]),
    "wrt must be a name": lambda: scm.sensitivity(ERF, START, ALPHA, []),
    "wrt covers 10,000 numbers": lambda: scm.sensitivity(*wide(100), ALPHA, "T"),
    "Unknown value of `of`": lambda: scm.functional_derivative(ERF, START, ALPHA, of="pupil"),
    "spacing must be": lambda: scm.functional_derivative(ERF, START, ALPHA, spacing=0),
    "optimizer must come from a call": lambda: scm.optimize(jnp.square, 1.0, optax.adam),
    "no float to train": lambda: scm.optimize(jnp.square, 1, optax.adam(1)),
    "params contains NaN": lambda: scm.optimize(jnp.sum, [1.0, math.nan], optax.adam(1)),
    "must return one number": lambda: scm.optimize(jnp.square, np.ones(2), optax.adam(1)),
    "history would pass": lambda: scm.optimize(jnp.sum, np.ones(100), optax.adam(1), 10**6),
    "Expected the Curve": lambda: scm.objectives.final_log_error(np.ones(3)),
    "A Spline takes 4 to 129": lambda: scm.activations.Spline([1, 2]),
    "weight for each of 2 parts": lambda: scm.activations.Mixture(["relu", "erf"], [1]),
    "cannot be normalized": lambda: scm.trainable.normalized("hermite:2"),
    "transpose them": lambda: scm.overlaps(np.ones((5, 2)), np.ones((5, 3))),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message):
    compiled = compilations()
    with pytest.raises(ValueError, match=message) as caught:
        MISTAKES[message]()
    assert "\n" not in str(caught.value)
    assert compilations() == compiled


def test_plain_grad_names_the_cause_as_an_eager_call_does():
    with pytest.raises(ValueError, match="eta is negative"):
        jax.grad(lambda eta: scm.solve(ERF.replace(eta=eta), START, ALPHA).eps_g[-1])(-1.0)


def test_constants_are_checked_while_jit_traces():
    with pytest.raises(ValueError, match="alpha is not sorted"):
        jax.jit(lambda eta: scm.solve(ERF.replace(eta=eta), START, [2, 1]))(1.0)
