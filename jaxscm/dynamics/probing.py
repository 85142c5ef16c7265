"""Estimating the error of the averages along a curve, by computing them again more finely."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxscm._batching import bounded_vmap
from jaxscm._types import Scalar
from jaxscm.averages import accuracy
from jaxscm.averages.methods import Scheme
from jaxscm.averages.network import NetworkAverages
from jaxscm.averages.pair import i3_of_pair
from jaxscm.averages.quartic.sampling import SampledTerm
from jaxscm.dynamics.equations import averages_for
from jaxscm.dynamics.scenario import Scenario
from jaxscm.dynamics.state import State, covariance


class Errors(NamedTuple):
    truncation: Scalar  # The largest error of any average.
    # What the curve may lose through I2 and I3, beyond what `order` asked for, and through I4.
    from_pairs: Scalar
    from_eta_term: Scalar


def is_needed(scenario: Scenario, scheme: Scheme) -> bool:
    return _pairs_may_err(scenario, scheme) or scheme.with_finer_eta_term() is not None


def _pairs_may_err(scenario: Scenario, scheme: Scheme) -> bool:
    return scheme.order is not None or not accuracy.is_exact((scenario.student, scenario.teacher))


def errors(scenario: Scenario, averages: NetworkAverages, states: State, slack: Scalar) -> Errors:
    """`states` lie along the curve, in order from the first to the last."""
    scheme, K = averages.scheme, states.Q.shape[1]

    def gaps(disagreement: Callable[..., Scalar], other: Scheme) -> Float[Array, " probes"]:
        reference = averages_for(scenario, other)
        size = reference.sizes(K)[disagreement is _in_eta_term]
        at = functools.partial(disagreement, scenario, averages, reference)
        return bounded_vmap(at, size)(states)

    unresolved = truncation = slack
    if _pairs_may_err(scenario, scheme):
        unresolved = jnp.maximum(accuracy.SAFETY * gaps(_in_pairs, scheme.finer()).max(), slack)
        truncation = unresolved
    if scheme.order is not None:
        cut = gaps(_in_pairs, scheme.untruncated().finer())
        truncation = jnp.maximum(accuracy.SAFETY * cut.max(), slack)
    eta_term = jnp.zeros_like(states.alpha)
    if (finer := scheme.with_finer_eta_term()) is not None:
        # Two samples are independent, so their gap shows the whole error.
        safety = 1 if isinstance(scheme.eta_term, SampledTerm) else accuracy.SAFETY
        eta_term = safety * gaps(_in_eta_term, finer)

    # An error in the rates piles up for as long as it lasts, or until the slowest mode relaxes.
    speed = jnp.maximum(jax.vmap(scenario._eta_at)(states.alpha), scenario.eta_v)
    elapsed = jnp.cumsum(jnp.diff(states.alpha) * jnp.maximum(speed[1:], speed[:-1]))
    elapsed = jnp.append(elapsed, elapsed[-1])  # Each state stands for the time up to the next.
    return Errors(
        jnp.maximum(truncation, eta_term.max()),
        unresolved * jnp.clip(elapsed[-1], 1, 100),
        jnp.max(eta_term * jnp.clip(elapsed, 1, 50)),
    )


def _in_pairs(
    scenario: Scenario, one: NetworkAverages, other: NetworkAverages, state: State
) -> Scalar:
    """The largest gap between two schemes in any weighted I2 or I3, or in a sum of them."""
    Q, R, v = state.Q, state.R, state.v
    C, w = covariance(Q, R, scenario.T), scenario._signed_weights(v)
    ours, theirs = one.pairs(Q, R), other.pairs(Q, R)
    i2 = jnp.outer(w, w) * (one.i2(ours) - other.i2(theirs))
    gap = jax.tree.map(jnp.subtract, ours, theirs)
    # I3 sees its middle field only through the outer two, so those two cases stand for all.
    K, norms = len(Q), jnp.diagonal(C)
    first, last = i3_of_pair(gap, norms[:K, None], C[:K]), i3_of_pair(gap, C[:K], norms)
    i3 = jnp.stack([w * first, w * last, one.summed_i3(gap, C, w)]) * v[:, None]
    gaps = [i3, i2, i2.sum() / 2]
    if not scenario.small_eta:
        noise = scenario._eta_at(state.alpha) * scenario.noise_std**2
        gaps.append(noise * jnp.outer(v, v) * gap.slopes[:, :K])
    return jnp.max(jnp.array([jnp.abs(gap).max() for gap in gaps]))


def _in_eta_term(
    scenario: Scenario, one: NetworkAverages, other: NetworkAverages, state: State
) -> Scalar:
    """The same in η ⟨δ_i δ_k⟩, which enters the rates as I3 does."""
    C, w = covariance(state.Q, state.R, scenario.T), scenario._signed_weights(state.v)
    pairs = one.pairs(state.Q, state.R)
    gap = one.summed_i4(pairs, C, w, 0.0) - other.summed_i4(pairs, C, w, 0.0)
    return scenario._eta_at(state.alpha) * jnp.abs(jnp.outer(state.v, state.v) * gap).max()
