"""Averages over a plane of two Gaussian variables, where a function is nearly one of a single form.

The signs of the two variables cut the plane into four sectors. In each, the function may depend in
any way on a form r that is linear there, and must be linear along the lines on which r is constant.
So the centre of mass of such a line's part in the sector stands for all of it, exactly. That leaves
a quadrature over r, and takes a twentieth of the nodes that `vertices.py` would place.

The coordinates are standard normal: t runs across those lines, and w along them.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxscm._core.batching import looped_vmap
from jaxscm._core.elementary import normal_cdf
from jaxscm._core.precision import epsilon, full_dot, minuscule
from jaxscm.averages.grids import normal_density
from jaxscm.averages.lines import FAR, STEP, Ruling, zeros_of

Pair = Float[Array, " 2"]
PerLine = Float[Array, " lines"]

_SIGNS = np.array([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])  # Of both variables, in each sector.


def centres_of_mass(
    mean: Pair,
    axes: Float[Array, "2 2"],
    form: Callable[[Float[Array, "2 n"]], Float[Array, " n"]],
    bends: Float[Array, " bends"],
    ruling: Ruling,
) -> tuple[Float[Array, "2 nodes"], Float[Array, " nodes"]]:
    """The nodes z and their weights, for the variables mean + axes · z.

    `form` gives r from the variables, and the function may jump where r is one of the `bends`.
    """
    at_apex = form(jnp.zeros((2, 1)))

    def in_sector(signs: Pair) -> tuple[PerLine, PerLine, PerLine]:
        slopes = signs * (form(signs * np.eye(2)) - at_apex)
        gradient = full_dot(slopes, axes)
        t_axis = _heading(gradient, fallback=axes[0])
        w_axis = _quarter_turned(t_axis)
        sides = _Sides(*(signs * x for x in (mean, full_dot(axes, t_axis), full_dot(axes, w_axis))))
        at_bends = zeros_of(at_apex + full_dot(slopes, mean) - bends, full_dot(gradient, t_axis))
        t, weights = map(jnp.ravel, ruling.split(jnp.hstack([at_bends, sides.breaks()])[:, None]))
        chance, w = sides.between(t)
        return t_axis[0] * t + w_axis[0] * w, t_axis[1] * t + w_axis[1] * w, weights * chance

    # In a loop, XLA stores the nodes, and vectorises along each sector's.
    *nodes, weights = map(jnp.ravel, looped_vmap(in_sector)(_SIGNS))
    return jnp.stack(nodes), weights


class _Sides(NamedTuple):
    """The sector is where both entries of offsets + by_t · t + by_w · w are positive."""

    offsets: Pair
    by_t: Pair
    by_w: Pair

    def breaks(self) -> Float[Array, " breaks"]:
        """The t at which the sides meet, and those at which each passes through the bulk of w."""
        offsets, by_t, by_w = self
        without_w = _quarter_turned(by_w)
        apex = zeros_of(full_dot(without_w, offsets), full_dot(without_w, by_t))
        return jnp.append(apex, zeros_of(offsets + by_w * STEP[:, None], by_t))

    def between(self, t: PerLine) -> tuple[PerLine, PerLine]:
        """The chance that w is between the sides, and its mean if it is."""
        low = jnp.full_like(t, -FAR)
        high = jnp.full_like(t, FAR)
        for offset, by_t, by_w in zip(*self, strict=True):
            bound = zeros_of(offset + by_t * t, by_w)
            low = jnp.where((by_w >= 0) & (bound > low), bound, low)
            high = jnp.where((by_w < 0) & (bound < high), bound, high)
        high = jnp.maximum(high, low)
        chance = normal_cdf(high) - normal_cdf(low)
        moment = normal_density(low) - normal_density(high)
        return chance, jnp.clip(moment / jnp.maximum(chance, epsilon()), low, high)


def _heading(gradient: Pair, fallback: Pair) -> Pair:
    """A unit vector along the gradient, if there is one.

    It is turned by a hair. Else a side would run along the lines wherever r is one variable alone.
    """
    heading = jnp.where(jnp.abs(gradient).max() < minuscule(), fallback, gradient)
    heading += epsilon() ** 0.6 * _quarter_turned(heading)
    return heading / jnp.sqrt(jnp.sum(heading**2))


def _quarter_turned(vector: Pair) -> Pair:
    return jnp.stack([-vector[1], vector[0]])
