"""From the saved part of a `ScatterFlow` to the covariance that users get, and how far it holds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxscm._core.compiling import jitted
from jaxscm._core.differentiation import nan_unless
from jaxscm._core.elementary import diagonal
from jaxscm._core.precision import Scalar, epsilon, full_dot
from jaxscm.flow.coordinates import Rows, Vector
from jaxscm.model import equations
from jaxscm.results.fluctuations import entries
from jaxscm.scatter.flow import QUIET, ScatterFlow, slope_and_curvature


class Reading(NamedTuple):
    """Each may have a first axis for the times."""

    covariance: Float[Array, "*time n n"]
    error: Float[Array, "*time"]  # The largest relative one of the rough copy's deviations.
    distortion: Float[Array, "*time"]  # Of ε_g, in the sense of `ScatterFlow.goal`.


@jitted()
def read(
    flow: ScatterFlow,
    times: Float[Array, " time"],
    saved: Float[Array, "time K saved"],
    is_reached: Bool[Array, " time"],
) -> Reading:
    flow, _, first = flow.begun(True)
    # The NaN of an unreached time would spoil the gradients of the others.
    saved = jnp.where(is_reached[:, None, None], saved, flow.saved(first))
    found = jax.lax.map(lambda point: _at(flow, *point), (times, saved))
    return jax.tree.map(lambda x: nan_unless(is_reached, x.T).T, found)


def _at(flow: ScatterFlow, t: Scalar, saved: Rows) -> Reading:
    z, spread, state_at = flow.from_saved(saved)

    def reported(z: Vector) -> Float[Array, " n"]:
        state = state_at(t, z)
        bias = jnp.zeros_like(state.v) if state.bias is None else state.bias
        eps_g = equations.signed_eps_g(flow.scenario, flow.averages, state)
        return entries(state.Q, state.R, state.v, bias, eps_g)

    slopes, curvature = slope_and_curvature(reported, z, spread.S, flow.work_of_pairs)
    # Until the first example, S is zero, and ε_g may have no slope.
    slopes = jnp.where(jnp.isfinite(slopes) | spread.S.any(), slopes, 0)

    def covariance(S: Array) -> Array:
        product = full_dot(slopes, full_dot(S, slopes.T))
        return (product + product.T) / 2

    found = covariance(spread.S)
    shift = full_dot(slopes[-1], spread.m) + curvature[-1]
    checked = found, covariance(spread.S + spread.rough), reported(z)[-1], shift
    error, distortion = _judged(*jax.lax.stop_gradient((*checked, flow.scale(z[None]))))
    return Reading(found / flow.dim, error, distortion / jnp.sqrt(flow.dim))


def _judged(
    found: Array, rough: Array, eps_g: Scalar, shift: Scalar, scale: Scalar
) -> tuple[Scalar, Scalar]:
    """The error, and the distortion as it would be at d = 1."""
    std, rough_std = (jnp.sqrt(jnp.maximum(diagonal(x), 0)) for x in (found, rough))
    rounding = epsilon() ** 0.6 * scale
    floors = jnp.full_like(std, QUIET * std[:-1].max() + rounding**0.5).at[-1].set(rounding)
    error = jnp.max(jnp.abs(rough_std - std) / (std + floors))
    # ε_g cannot be negative, so a scatter that rivals it is far from Gaussian.
    distortion = jnp.fmax(jnp.abs(shift) / (std[-1] + rounding), std[-1] / (eps_g + rounding))
    return error, distortion
