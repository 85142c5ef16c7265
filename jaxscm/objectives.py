"""Smooth measures of a learning curve, to minimise. A batch gives one value for each curve."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxscm._core.differentiation import nan_unless
from jaxscm._core.errors import Status
from jaxscm._core.inputs import as_array, as_flag, require
from jaxscm._core.precision import Scalar
from jaxscm._core.settings import with_default_settings
from jaxscm.curves.curve import Curve
from jaxscm.results.result import Result, rounding_floor

__all__ = ["area_under_curve", "final_log_error", "time_to_error"]


@with_default_settings
def final_log_error(curve: Result) -> Float[Array, "..."]:
    """ln ε_g at the last output time. It levels off at 100 times the rounding floor of ε_g."""
    return _log_error(_checked(curve, times=1))[..., -1]


@with_default_settings
def area_under_curve(curve: Result, *, log: bool = False) -> Float[Array, "..."]:
    """∫ ε_g dα over the output times by the trapezoid rule, or ∫ ln ε_g dα with `log`."""
    _checked(curve, times=2)
    return jnp.trapezoid(_log_error(curve) if as_flag("log", log) else curve.eps_g, curve.alpha)


@with_default_settings
def time_to_error(curve: Result, target: ArrayLike | None = None) -> Float[Array, "..."]:
    """The first α at which ε_g falls to `target`, or NaN if it does not.

    It is interpolated between output times. For the exact time, solve with `until=target` and
    leave `target` out here.
    """
    until = getattr(_checked(curve, times=1), "until", None)
    if target is None:
        if not isinstance(curve, Curve) or until is None:
            raise ValueError("Give the target ε_g, or a curve that was solved with until=target.")
        stopped = (curve.status <= Status.INACCURATE) & (curve.final.alpha < curve.alpha[..., -1])
        return nan_unless(stopped, curve.final.alpha)
    if until is not None:
        raise ValueError("This curve was solved with `until`, which is its target; give no other.")
    target = as_array("target", target, 0)
    require(lambda _, x: x > 0, "target must be above 0; give the ε_g to reach.", target)
    crossing = jnp.vectorize(_crossing, signature="(n),(n)->()")
    # Masking first keeps the NaN of a run that failed later out of the gradient.
    known = jnp.isfinite(_checked(curve, times=2).eps_g)
    errors = jnp.maximum(jnp.where(known, curve.eps_g, 1), 1e-30)
    return crossing(curve.alpha, jnp.where(known, jnp.log(errors / target), 1e30))


def _crossing(alpha: Float[Array, " n"], excess: Float[Array, " n"]) -> Scalar:
    """Where `excess` first falls to zero, on a monotone cubic whose slope has no jump."""
    after = jnp.argmax(excess <= 0)
    near = jnp.clip(after + jnp.arange(-2, 2), 0, len(alpha) - 1)
    t, y = alpha[near], excess[near]
    drop = jnp.where(after > 0, y[1] - y[2], 1)
    # The slopes at both ends, by central differences, relative to the line between the ends.
    span = t[2:] - t[:2]
    slopes = (y[:2] - y[2:]) / drop * (t[2] - t[1]) / jnp.where(span > 0, span, 1)
    first, last = 1 / jnp.where(slopes > 1 / 3, slopes, 1 / 3)
    s = y[1] / drop
    fraction = s * s * (3 - 2 * s) + s * (1 - s) * ((1 - s) * first - s * last)
    return nan_unless(excess[after] <= 0, t[1] + (t[2] - t[1]) * fraction)


def _log_error(curve: Result) -> Array:
    known = jnp.isfinite(jax.lax.stop_gradient(curve.eps_g))
    errors = jnp.where(known, curve.eps_g, 1)
    # As the fourth root of a sum, the floor leaves a slope alone until ε_g is next to it.
    levelled = jnp.log(jnp.hypot(errors**2, (100 * rounding_floor(curve)) ** 2)) / 2
    # An unreached time stays NaN, and spoils a gradient only if it is used.
    return jnp.where(known, levelled, curve.eps_g)


def _checked(curve: Result, times: int) -> Result:
    if not isinstance(curve, Result):
        raise ValueError(f"Expected the Curve that solve returns, got {type(curve).__name__}.")
    if curve.alpha.shape[-1] < times:
        raise ValueError("This needs the whole curve; solve with many times, as from np.linspace.")
    return curve
