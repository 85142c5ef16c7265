"""A student whose units have each taken one of the teacher's, and where its run leads."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import linear_sum_assignment

from jaxscm._core.precision import Scalar
from jaxscm.analysis.learned import slope_moments
from jaxscm.analysis.unknowns import teacher_lengths, with_lengths
from jaxscm.curves.solve import solve
from jaxscm.model import Scenario, State, symmetric
from jaxscm.model.validation import check_shapes

MOST_UNITS_IN_FULL = 24  # Of student and teacher together.
LONG = 20_000  # A run's length, in units of 1/(η `pace`).


def require_few_units(units: int) -> None:
    if units > MOST_UNITS_IN_FULL:
        raise ValueError(
            f"K + M = {units:,} is past the limit of {MOST_UNITS_IN_FULL} for a state that has no "
            "formula; solve from a start of your own."
        )


def specialized_start(scenario: Scenario, K: int, **held: Any) -> State:
    """The first units are near the longest teachers, and any others are short and random.

    Each has its teacher's `v`, `bias` and `lengths`, unless they are `held`. A unit then takes the
    teacher that it is most like.
    """
    T, u = scenario.T, jnp.asarray(scenario._teacher_weights())
    M, random = len(T), np.random.default_rng(0)
    taken = jnp.argsort(-jnp.diagonal(T) * u * u, stable=True)[:K]
    is_spare = np.arange(K) >= M
    inside = jnp.eye(K, M) if K >= M else jnp.eye(M)[jnp.sort(taken)]
    usual_weight = jnp.where(u.sum() < 0, -1, 1) * jnp.abs(u).mean()
    lengths = teacher_lengths(scenario)
    own = {
        "v": jnp.where(is_spare, usual_weight, inside @ u),
        "bias": jnp.zeros(K) if scenario.teacher_bias is None else inside @ scenario.teacher_bias,
        "lengths": jnp.where(is_spare, lengths.mean(), inside @ lengths),
    }
    held = {name: x * np.ones(K) for name, x in held.items() if x is not None}
    order = _matched(held, own)
    own = {name: x[order] for name, x in own.items()} | held
    sizes = np.where(is_spare, 0.2, 0.02)[:, None]
    inside = (inside + sizes * random.uniform(0.2, 1, (K, M)))[order]
    Q = inside @ T @ inside.T + np.diagflat(sizes[order] ** 2) * jnp.diagonal(T).mean()
    has_biases = "bias" in held or scenario.teacher_bias is not None
    start = State(symmetric(Q), inside @ T, own["v"], bias=own["bias"] if has_biases else None)
    check_shapes(scenario, start)
    return with_lengths(scenario, start, own["lengths"]) if scenario.spherical else start


def _matched(held: dict[str, Any], own: dict[str, Any]) -> np.ndarray:
    K = len(own["v"])
    costs = 1e-9 * (1 - np.eye(K))  # Where all are as good, the order stays.
    for name, values in held.items():
        costs += np.square(np.subtract.outer(np.asarray(values), np.asarray(own[name])))
    return linear_sum_assignment(costs)[1]


def pace(scenario: Scenario, state: State) -> Scalar:
    """The order of a mode's rate over η. In the plain model it is ⟨g′²⟩ v²."""
    rule = scenario._rule()
    variance = jnp.diagonal(scenario.T).mean()[None]
    slopes = slope_moments(rule.backward, variance, False)[0, 2, 0]
    weights = jnp.abs(state.v * rule.backward_weights(state.v)).mean()
    return slopes * weights * scenario._inputs._mean_variance()


def end_of_run(scenario: Scenario, start: State, length: float = 0.1, **options: Any) -> State:
    """A guess at where a run ends, which is not differentiated."""
    scenario, start = jax.lax.stop_gradient((scenario, start))
    speed = jnp.max(jnp.asarray(scenario.eta)) * pace(scenario, start)
    speed = jnp.where(speed > 0, speed, scenario._speeds(start.alpha)[1])
    end = start.alpha + length * LONG / speed
    with warnings.catch_warnings(action="ignore"):
        return solve(scenario, start, end[None], throw=False, **options).final
