"""What the errors of the Gaussian averages may have cost a run.

The pairs' averages are computed again, more finely, at the run's waypoints. The errors of a slow η²
term have been carried along the run by the solver.
"""

import functools

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxscm._core.batching import bounded_vmap
from jaxscm._core.precision import Scalar
from jaxscm.activations.table import ActivationTable
from jaxscm.averages import Errors, Scheme
from jaxscm.averages.accuracy import estimate_errors, pairs_may_err
from jaxscm.averages.network import NetworkAverages
from jaxscm.averages.pair import i3_of_pair
from jaxscm.flow.base import Evidence
from jaxscm.model import Scenario, State, covariance, equations

_MOST_PILED_UP = 100  # The error of a curve over that of its rates.
# A propagated error is multiplied by this, since the guess at a series' remainder can be too low.
_SAFETY = 2.5


def errors_along(
    scenario: Scenario, averages: NetworkAverages, states: State, evidence: Evidence
) -> Errors:
    """`states` are the waypoints of the `evidence`, along a leading axis."""
    errors = _in_pairs(scenario, averages, states, evidence.slack)
    if evidence.slow_errors is not None and evidence.slow_tails is not None:
        extrapolation = evidence.slow_errors[0]
        own = evidence.slow_errors[1:]
        shown = evidence.slow_errors.max() if len(own) else 0  # A closed form truncates nothing.
        errors = errors._replace(
            truncation=jnp.maximum(errors.truncation, shown),
            eta_term=_SAFETY * own.max(initial=0),
            extrapolation=_SAFETY * extrapolation,
            tail=evidence.slow_tails[1:].max(initial=0),
        )
    return Errors(*(jnp.asarray(x, states.Q.dtype) for x in errors))


def _in_pairs(
    scenario: Scenario, averages: NetworkAverages, states: State, slack: Scalar
) -> Errors:
    def gap(finer: Scheme) -> Scalar:
        reference = equations.averages_for(scenario, finer.without_eta_term())
        at = functools.partial(_gap_in_pairs, scenario, averages, reference)
        return bounded_vmap(at, reference.sizes(states.Q.shape[1])[0])(states).max()

    variance = jnp.maximum(states.Q.max(), scenario.T.max())
    may_err = pairs_may_err(averages.scheme, scenario._activations())
    errors = estimate_errors(averages.scheme, gap if may_err else None, None, variance)
    # An error in the rates piles up for as long as it lasts, or until the slowest mode relaxes.
    speed = jnp.maximum(*jax.vmap(scenario._speeds)(states.alpha))
    elapsed = jnp.sum(jnp.diff(states.alpha) * jnp.maximum(speed[1:], speed[:-1]))
    tables = [g for g in (scenario.student, scenario.teacher) if isinstance(g, ActivationTable)]
    return errors._replace(
        table=_MOST_PILED_UP * sum(table.error(variance) for table in tables),
        truncation=jnp.maximum(errors.truncation, slack),
        pairs=jnp.maximum(errors.pairs, slack) * jnp.clip(elapsed, 1, _MOST_PILED_UP),
    )


def _gap_in_pairs(
    scenario: Scenario, one: NetworkAverages, other: NetworkAverages, state: State
) -> Scalar:
    """The largest gap between two schemes in a weighted I2 or I3, their sums, or the terms."""
    K = len(state.Q)
    C = covariance(state.Q, state.R, scenario.T)
    w = scenario._signed_weights(state.v)
    ours = one.pairs(state.Q, state.R, state.bias)
    theirs = other.pairs(state.Q, state.R, state.bias)
    gap = jax.tree.map(jnp.subtract, ours, theirs)
    i2 = jnp.outer(w, w) * (one.i2(ours) - other.i2(theirs))

    # I3 sees its middle field only through the outer two, so those two cases stand for all.
    norms = jnp.diagonal(C)
    like_first = i3_of_pair(gap, norms[:K, None], C[:K])
    like_last = i3_of_pair(gap, C[:K], norms)
    i3 = jnp.stack([w * like_first, w * like_last, one.summed_i3(gap, C, w)]) * state.v[:, None]

    def added_by_terms(averages: NetworkAverages) -> jax.Array:
        # The state stands in for the rates that the terms are given, and cancels in the difference.
        now = equations.context(scenario, averages.rough(), state)
        return ravel_pytree(equations.with_terms(state, now))[0]

    speed = jnp.maximum(*scenario._speeds(state.alpha))
    in_terms = (added_by_terms(one) - added_by_terms(other)) / jnp.where(speed > 0, speed, 1)
    return jnp.max(jnp.array([jnp.abs(x).max() for x in (i3, i2, i2.sum() / 2, in_terms)]))
