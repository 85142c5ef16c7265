"""Holding a differentiated run's slopes to a tolerance, as `error_control.py` holds its values.

A slope is judged in three forms: that of y by its largest entry, that of the measure, and that of
the measure's logarithm. The last keeps its digits however far the measure has fallen.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxscm._core.precision import Scalar
from jaxscm._core.tangents import LEAST_SLOPE, Watch
from jaxscm.flow.base import Flow, Y

Forms = Float[Array, "*causes 3"]

_PART_OF_PEAK = 0.1  # A slope that has shrunk further is as accurate as one of this size.
# The measure's tolerance in units of rtol. It is relative, so it is looser than that of y.
_MEASURE = 300


class Extent(NamedTuple):
    """Of a slope or of its errors: the size at the last step, and the largest so far."""

    now: Forms
    peak: Forms

    @classmethod
    def none(cls, *causes: int) -> "Extent":
        return cls(jnp.zeros((*causes, 3)), jnp.zeros((*causes, 3)))

    def after(self, now: Forms) -> "Extent":
        return Extent(now, jnp.maximum(self.peak, now))

    @property
    def present(self) -> Forms:
        """What an error at the last step is relative to."""
        return jnp.maximum(self.now, _PART_OF_PEAK * self.peak) + LEAST_SLOPE

    def relative_to(self, slope: "Extent") -> Float[Array, " causes"]:
        """The worse of the error along the whole run, and that at its end."""
        along = self.peak / (slope.peak + LEAST_SLOPE)
        return jnp.maximum(along, self.now / slope.present).max(axis=-1)


def forms(flow: Flow, y: Y, measure: Scalar, in_y: Array, in_measure: Array) -> Forms:
    """Of changes in y and in the measure, which may have an axis of causes."""
    largest = jnp.abs(in_y).reshape(*in_measure.shape, -1).max(axis=-1)
    in_measure = jnp.abs(in_measure)
    in_logarithm = in_measure / (measure + 1e3 * flow.rounding(y))
    return jax.lax.stop_gradient(jnp.stack([largest, in_measure, in_logarithm], axis=-1))


def judged(
    flow: Flow,
    watch: Watch,
    rtol: Scalar,
    margin: float,
    slope: Extent,
    end: tuple[Scalar, Y],
    error: Y,
    noise: Scalar,
) -> tuple[Scalar, Extent]:
    """A step's error in units of the tolerance, and the slope's extent at its `end` (t, y).

    The slope of y may be off by `margin` × rtol. `noise` is the rounding that the step has gathered
    in a number of order one.
    """
    t, y = end
    measure, shift = jax.jvp(lambda y: flow.measure(t, y), [y], [error])
    dy, d_error, d_measure, d_shift = watch.tangent((y, error, measure, shift))
    flow, y, measure, shift, noise = jax.lax.stop_gradient((flow, y, measure, shift, noise))
    slope = slope.after(forms(flow, y, measure, dy, d_measure))
    size = slope.now[0] + LEAST_SLOPE
    d_noise = noise * (1 + size)
    in_y = jnp.abs(d_error).max() / (margin * rtol * size + d_noise)
    # The slope of the measure is no more accurate than the measure is, relatively.
    allowed = _MEASURE * rtol * measure
    in_measure = jnp.abs(shift) / (allowed + noise)
    d_allowed = allowed * slope.present[2] + _MEASURE * rtol * slope.now[1]
    in_its_slope = jnp.abs(d_shift) / (d_allowed + d_noise)
    return jnp.max(jnp.stack([in_y, in_measure, in_its_slope])), slope
