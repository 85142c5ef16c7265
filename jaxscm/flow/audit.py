"""What the errors of the Gaussian averages may have cost a run, and the slope that is watched.

The pairs' averages are computed again, more finely, at the run's waypoints. The errors of a slow η²
term have been carried along the run by the solver. The slope of each error is the slope's error.
"""

import functools

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxscm._core.batching import bounded_vmap
from jaxscm._core.precision import Scalar, epsilon
from jaxscm.activations.base import Activations
from jaxscm.activations.table import ActivationTable
from jaxscm.averages import Errors, Scheme
from jaxscm.averages.accuracy import SAFETY, pairs_may_err
from jaxscm.averages.detail import with_detail_errors
from jaxscm.averages.network import NetworkAverages
from jaxscm.averages.pair import i3_of_pair
from jaxscm.flow.base import Evidence, SlopeEvidence
from jaxscm.model import Scenario, State, covariance, equations

_MOST_PILED_UP = 100  # The error of a curve over that of its rates.
# A propagated error is multiplied by this, since the guess at a series' remainder can be too low.
_SAFETY = 2.5


def errors_along(
    scenario: Scenario,
    averages: NetworkAverages,
    formulas: Activations,
    states: State,
    evidence: Evidence,
) -> Errors:
    """`states` are the waypoints of the `evidence`, along a leading axis.

    `formulas` are the activations as they were before the run made tables of them.
    """
    scheme = averages.scheme
    # An error in the rates piles up for as long as it lasts, or until the slowest mode relaxes.
    speed = jnp.maximum(*jax.vmap(scenario._speeds)(states.alpha))
    elapsed = jnp.sum(jnp.diff(states.alpha) * jnp.maximum(speed[1:], speed[:-1]))
    piled_up = jnp.clip(elapsed, 1, _MOST_PILED_UP)
    variance = jnp.maximum(states.Q.max(), scenario.T.max())

    def gaps(finer: Scheme) -> Float[Array, "waypoints n"]:
        reference = equations.averages_for(scenario, finer.without_eta_term())
        at = functools.partial(_gaps_in_pairs, scenario, averages, reference)
        return bounded_vmap(at, reference.sizes(states.Q.shape[1])[0])(states)

    may_err = pairs_may_err(scheme, scenario._activations())
    in_pairs = gaps(scheme.finer()) if may_err else jnp.zeros((len(states.Q), 1))
    in_cut = 0 if scheme.order is None else gaps(scheme.untruncated().finer())
    pairs, cut = (
        jnp.maximum(SAFETY * jnp.abs(x).max(), evidence.slack) for x in (in_pairs, in_cut)
    )
    tables = [g for g in (scenario.student, scenario.teacher) if isinstance(g, ActivationTable)]
    in_tables = _MOST_PILED_UP * sum(table.error(variance) for table in tables)
    errors = Errors(jnp.maximum(pairs, cut), pairs * piled_up, 0, variance, table=in_tables)
    if evidence.slow_errors is not None and evidence.slow_tails is not None:
        has_own = len(evidence.slow_errors) > 1  # A closed form truncates nothing.
        errors = _with_slow_errors(errors, evidence.slow_errors)._replace(
            truncation=jnp.maximum(errors.truncation, evidence.slow_errors.max() * has_own),
            tail=evidence.slow_tails[1:].max(initial=0),
        )

    if (slopes := evidence.slopes) is not None:
        gap = jnp.maximum(SAFETY * _in_slope(in_pairs, states, slopes), evidence.slack)
        of_slope = Errors(0, gap * piled_up / slopes.size, 0, variance)
        if slopes.slow_errors is not None:
            of_slope = _with_slow_errors(of_slope, slopes.slow_errors)
        if may_err:
            fields = formulas, _variances(scenario, states, len(formulas))
            of_slope = with_detail_errors(of_slope, *fields, scheme, slopes.watch, slopes.size)
        errors = errors.joined(of_slope)
    return Errors(*(jnp.asarray(x, states.Q.dtype) for x in jax.lax.stop_gradient(errors)))


def _in_slope(gaps: Float[Array, "waypoints n"], states: State, slopes: SlopeEvidence) -> Scalar:
    """A slope by a tiny norm is mostly rounding, but a run leaves that behind at once."""
    least_norms = jnp.diagonal(states.Q, axis1=1, axis2=2).min(axis=1)
    rounding = 100 * epsilon() * slopes.size / jnp.maximum(least_norms, epsilon())
    return (jnp.abs(slopes.watch.tangent(gaps)).max(axis=1) - rounding).max(initial=0)


def _with_slow_errors(errors: Errors, by_cause: Float[Array, " causes"]) -> Errors:
    own = by_cause[1:].max(initial=0)
    return errors._replace(eta_term=_SAFETY * own, extrapolation=_SAFETY * by_cause[0])


def _variances(scenario: Scenario, states: State, count: int) -> list[Scalar]:
    """The largest mean square of each activation's argument. The teacher's comes last."""

    def largest(C: Array, bias: Array | None) -> Scalar:
        return C.max() + (0 if bias is None else jnp.max(bias * bias))

    student = largest(states.Q, states.bias)
    return [*[student] * (count - 1), largest(scenario.T, scenario.teacher_bias)]


def _gaps_in_pairs(
    scenario: Scenario, one: NetworkAverages, other: NetworkAverages, state: State
) -> Float[Array, " n"]:
    """The gaps between two schemes in each weighted I2 and I3, their sums, and the terms."""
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
    return ravel_pytree((i3, i2, i2.sum() / 2, in_terms))[0]
