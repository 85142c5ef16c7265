"""The first weights of each run.

They are drawn, and factored, in NumPy. JAX's batched LAPACK calls wait for XLA's thread pool, so
two groups of runs that made them at once could deadlock.
"""

import dataclasses
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxscm._core.precision import dtype
from jaxscm.model import Scenario, State, covariance
from jaxscm.model.state import with_momentum
from jaxscm.model.terms import Weights, gathered
from jaxscm.simulation.optimized import MOMENTUM_WEIGHTS
from jaxscm.simulation.spaces import Space


def factor(C: Float[np.ndarray, "*runs L L"]) -> Float[np.ndarray, "*runs L L"]:
    """Rows of coordinates that have the overlaps C, which may be singular."""
    variances, axes = np.linalg.eigh(C)
    return axes * np.sqrt(np.maximum(variances, 0))[..., None, :]


def draw(scenario: Scenario, starts: list[State], space: Space, seeds: list[list[int]]) -> Weights:
    """For each start and its seed, vectors with exactly those overlaps."""
    K, M = starts[0].R.shape
    first = scenario._at(starts[0].alpha)._chain()
    terms = {name: first[name] for name in scenario._chain(switched_on=True)}  # Even if 0 at first.
    T = np.asarray(scenario.T)[None]
    fixed = {}
    if (spectrum := jax.device_get(scenario._spectrum)) is not None:
        shares = spectrum._teacher_shares
        T = shares[:, None, None] * T
        directions = np.asarray(space.directions)
        power = shares * directions.sum() / directions.clip(1)
        fixed["_input_std"] = np.repeat(spectrum.eigenvalues, space.axes) ** 0.5
        fixed["_teacher_std"] = np.repeat(power, space.axes) ** 0.5

    def one(start: State, seed: list[int]) -> Weights:
        bands = (
            (start.Q[None], start.R[None]) if spectrum is None else (start.Q_bands, start.R_bands)
        )
        C = covariance(*bands, T, np)
        # A momentum of zero is not drawn, so that all optimisers start from the same weights.
        if is_moving := has_momentum(start):
            C = with_momentum(C, start, np)
        vectors = space.placed(factor(np.asarray(C + C.mT, float) / 2), np.random.default_rng(seed))
        student, teacher, m = cast(Any, np.split(vectors / fixed.get("_input_std", 1), [K, K + M]))
        own = start.extra | fixed
        if scenario._has_momentum:
            own[MOMENTUM_WEIGHTS] = m if is_moving else np.zeros_like(student)
        if scenario.spherical:
            own["_length"] = np.linalg.norm(student, axis=1, keepdims=True)
        weights = Weights(student, start.v, teacher, own, start.bias)
        return dataclasses.replace(weights, extra=own | gathered(terms, "init_weights", weights))

    return jax.tree.map(lambda *x: jnp.asarray(np.stack(x), dtype()), *map(one, starts, seeds))


def has_momentum(start: State) -> bool:
    return start.m_m is not None and bool(np.any(start.m_m))
