"""`sample`: real weights in dimension d, drawn with the weight exp(−d α ε_g).

It knows neither the entropy nor any ansatz, so it checks both. Each proposal is a short run of
Hamiltonian dynamics along great circles of the units' spheres (Byrne and Girolami 2013), and
Metropolis's rule then makes the distribution exact.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxscm._core.compiling import Jitted
from jaxscm._core.errors import AccuracyWarning, warn
from jaxscm._core.inputs import as_count, as_key, as_progress
from jaxscm._core.lazy import xarray
from jaxscm._core.precision import Scalar, dtype, full_dot
from jaxscm._core.settings import with_default_settings
from jaxscm._core.waiting import waiting
from jaxscm.averages import Request, Scheme, largest_variance
from jaxscm.equilibrium.checks import as_general
from jaxscm.model import Scenario, State, equations, unchecked_state
from jaxscm.model.pointwise import generalization_error
from jaxscm.model.validation import require_plain_call, require_small_result
from jaxscm.results.equilibrium import as_dataset

MAX_WEIGHTS, MAX_SAMPLES = 10**7, 10**6
_LEAPS, _ACCEPTANCE = 32, 0.75
Vectors = Float[Array, "K dim"]


class _Chain(NamedTuple):
    weights: Vectors  # The teacher lies along the first M axes.
    log_step: Scalar


@with_default_settings
def sample(
    scenario: Scenario,
    start: State,
    alpha: float,
    *,
    dim: int,
    samples: int = 500,
    warmup: int = 200,
    key: PRNGKeyArray | int = 0,
    progress: bool | None = None,
) -> "xarray.Dataset":
    """A Markov chain of real weights. In a large dimension it stays in the basin of its start.

    Args:
        scenario, start, alpha: as for `minimize`.
        dim: the input dimension d, above K + M. The weights number K·d, at most 1e7.
        samples: how many states to keep. Neighbours among them are correlated.
        warmup: how many to drop before that, while the length of the steps is tuned.
        key: an integer or a JAX key.
        progress: show a progress bar; by default on a terminal and in a notebook.

    Returns:
        `Q`, `R` and `eps_g` along `sample`, and whether each proposal was `accepted`.

    Example:
        ```python
        import jaxscm as scm

        scenario = scm.Scenario("erf", "erf", scm.isotropic_teacher(2))
        start = scm.random_start(2, scenario.T, dim=200, key=0)
        print(scm.equilibrium.sample(scenario, start, 40, dim=200).R.mean("sample"))
        ```
    """
    require_plain_call("sample", scenario, start, alpha, key)
    (scenario, level, _), (K, M) = as_general(scenario, start, alpha), start.R.shape
    dim = as_count("dim", dim, MAX_WEIGHTS // K, K + M + 1)
    samples = as_count("samples", samples, MAX_SAMPLES)
    warmup = as_count("warmup", warmup, MAX_SAMPLES, least=0)
    require_small_result(samples, start)
    seed, start = as_key(key), unchecked_state(start.Q, start.R, start.v, jnp.zeros(()))
    generalization_error(scenario, start)  # It warns if the averages cannot be trusted.
    largest = largest_variance(start.Q, scenario.T)
    scheme = Request(scenario._activations()).first_scheme(largest, traced=True)
    step = 0.5 * (1 + float(level) * K) ** -0.5 * dim**-0.25
    chain, kept = _Chain(_with_overlaps(start, scenario.T, dim), jnp.log(step)), []
    with waiting("sample", as_progress(progress), warmup + samples, unit=" samples") as shown:
        for n in range(warmup + samples):
            tuning = (n < warmup) * (10 + n) ** -0.5
            chain, *seen = _advance(scheme, scenario, start, level, chain, (seed, n, tuning))
            kept += [jax.device_get(seen)] * (n >= warmup)
            shown.done = n + 1
    Q, R, eps_g, accepted = map(np.stack, zip(*kept, strict=True))
    if samples >= 20 and accepted.mean() < 0.2:
        message = f"Only {accepted.mean():.0%} of the proposals were accepted; raise warmup."
        warn(message, AccuracyWarning)
    variables = {"Q": (("sample", "i", "k"), Q), "R": (("sample", "i", "n"), R), "dim": dim}
    variables |= {"eps_g": ("sample", eps_g), "accepted": ("sample", accepted)}
    places = {"sample": np.arange(samples), "alpha": float(level)}
    return as_dataset("samples", variables, scenario, places)


def _with_overlaps(start: State, T: Array, dim: int) -> Vectors:
    """Any orientation will do, since the weight of a state depends on its overlaps alone."""
    Q, along = np.asarray(start.Q), np.linalg.solve(np.linalg.cholesky(T), start.R.T).T
    variances, axes = np.linalg.eigh(Q - along @ along.T)
    vectors = np.hstack([along, axes * np.sqrt(variances.clip(0))])
    vectors *= np.sqrt(Q.diagonal() / np.sum(vectors**2, axis=1))[:, None]
    return jnp.asarray(np.pad(vectors, [(0, 0), (0, dim - vectors.shape[1])]), dtype())


@Jitted
def _advance(
    scheme: Scheme, scenario: Scenario, start: State, alpha: Scalar, chain: _Chain, when: tuple
) -> tuple[_Chain, Array, Array, Scalar, Array]:
    (key, n, tuning), dim = when, chain.weights.shape[1]
    averages, teacher = equations.averages_for(scenario, scheme), jnp.linalg.cholesky(scenario.T)
    radii = jnp.sqrt(jnp.diagonal(start.Q))[:, None]

    def state_of(w: Vectors) -> State:
        return start._with(Q=full_dot(w, w.T), R=full_dot(w[:, : len(teacher)], teacher.T))

    def error(w: Vectors) -> Scalar:
        return equations.signed_eps_g(scenario, averages, state_of(w))

    def tangent(w: Vectors, p: Vectors) -> Vectors:
        return p - w * jnp.sum(w * p, axis=1, keepdims=True) / radii**2

    def leap(moving: tuple[Vectors, Vectors, Vectors], _: None) -> tuple[tuple, None]:
        w, p, force = moving
        p += step / 2 * force
        speed = jnp.linalg.norm(p, axis=1, keepdims=True) / radii
        cos, sin = jnp.cos(step * speed), jnp.sin(step * speed)
        w, p = cos * w + sin / speed * p, cos * p - sin * speed * w
        w *= radii / jnp.linalg.norm(w, axis=1, keepdims=True)
        force = tangent(w, -alpha * jax.grad(error)(w))
        return (w, tangent(w, p) + step / 2 * force, force), None

    keys, first = jax.random.split(jax.random.fold_in(key, n), 3), chain.weights
    step = jnp.exp(chain.log_step) * jax.random.uniform(keys[0], minval=0.7, maxval=1.3)
    thrown = tangent(first, jax.random.normal(keys[1], first.shape) / dim**0.5)
    moving = first, thrown, tangent(first, -alpha * jax.grad(error)(first))
    (last, arrived, _), _ = jax.lax.scan(leap, moving, length=_LEAPS)
    loss = alpha * (error(last) - error(first)) + jnp.sum(arrived**2 - thrown**2) / 2
    chance = jnp.nan_to_num(jnp.minimum(jnp.exp(-dim * loss), 1))
    accepted = jax.random.uniform(keys[2]) < chance
    weights = jnp.where(accepted, last, first)
    log_step = jnp.minimum(chain.log_step + tuning * (chance - _ACCEPTANCE), 0)
    state = state_of(weights)
    return _Chain(weights, log_step), state.Q, state.R, error(weights), accepted
