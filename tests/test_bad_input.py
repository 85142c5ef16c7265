"""Each mistake gets one line that names it, before the solver is compiled."""

import math

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import ALPHA, START, scenario

import jaxscm as scm
from jaxscm.dynamics.integration import integrate

ERF, EYE = scenario("erf"), np.eye(2)


def solving(problem=ERF, start=START, alpha=ALPHA, **options):
    return lambda: scm.solve(problem, start, alpha, **options)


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
    "branches on x.*jnp.where": lambda: scenario(lambda x: x if x > 0 else 0),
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
    "eta must be a single number.*vmap": lambda: ERF.replace(eta=[0.1, 0.2]),
    "drift must be a single number": lambda: ERF.replace(drift=1j),
    "small_eta must be True or False": lambda: ERF.replace(small_eta="no"),
    "teacher_v must have a weight for each": lambda: ERF.replace(teacher_v=[1]),
    "Did you mean 'weight_decay'": lambda: ERF.replace(weightdecay=1),
    "Q must be a matrix": lambda: scm.State([[1, 0], [0]], EYE),
    "Q is not symmetric": lambda: scm.State([[1, 0.5], [0, 1]], EYE),
    "R contains NaN": lambda: scm.State(EYE, np.inf + EYE),
    "R must have a row for each": lambda: scm.State(EYE, [[0, 0]]),
    "v must have a weight for each": lambda: scm.State(EYE, EYE, v=[1]),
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
    "method must be None": solving(method="fast"),
    "solver must be an adaptive": solving(solver=diffrax.Euler()),
    "adjoint must be": solving(adjoint=diffrax.BacksolveAdjoint()),
    "η² term is available only.*small_eta=True": solving(scenario("tanh", small_eta=False)),
    "130 is past the limit of 128": solving(*wide(65, small_eta=False)),
    "ask for fewer times": solving(*wide(100), np.arange(10_000)),
    "C must be 3 × 3": lambda: scm.i3("erf", "erf", EYE),
    "C is not positive semidefinite": lambda: scm.i2("erf", "erf", [[1, 2], [2, 1]]),
    "I4 is available only for erf": lambda: scm.i4("erf", "erf", "erf", "relu", np.eye(4)),
    "variance is negative": lambda: scm.hermite_coefficients("erf", 3, -1),
    "dim must be a whole number from 5": lambda: scm.random_start(3, EYE, dim=4, key=0),
    "K must be a whole number": lambda: scm.saad_solla_start(10**9, 2, key=0),
    "transpose them": lambda: scm.overlaps(np.ones((5, 2)), np.ones((5, 3))),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message):
    compiled = integrate._cache_size()
    with pytest.raises(ValueError, match=message) as caught:
        MISTAKES[message]()
    assert "\n" not in str(caught.value)
    assert integrate._cache_size() == compiled


def test_plain_grad_names_the_cause_as_an_eager_call_does():
    with pytest.raises(ValueError, match="eta is negative"):
        jax.grad(lambda eta: scm.solve(ERF.replace(eta=eta), START, ALPHA).eps_g[-1])(-1.0)


def test_constants_are_checked_while_jit_traces():
    with pytest.raises(ValueError, match="alpha is not sorted"):
        jax.jit(lambda eta: scm.solve(ERF.replace(eta=eta), START, [2, 1]))(1.0)
