"""Ending steps exactly where a schedule jumps.

A step ends a few rounding errors before a jump, and the next begins as many after it, so it does
not matter which side owns the time itself. Step ends follow the jump's time, which gives it its
gradient. A user's own function is searched for its next switch before each step.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxscm._core.differentiation import clip_rounding
from jaxscm._core.precision import Scalar, epsilon
from jaxscm.schedules.base import AbstractSchedule
from jaxscm.schedules.custom import Schedule


def _margin(t: Array) -> Array:
    return jax.lax.stop_gradient(8 * epsilon() * jnp.abs(t) + 1e-30)


class Approach(NamedTuple):
    """Of the step that is under way."""

    stop: Scalar  # Where it must end at the latest.
    wanted: Scalar  # Its length before that cut it short.

    def cross(self, t: Scalar, step: Scalar, kept: Array) -> tuple[Scalar, Scalar, Bool[Array, ""]]:
        """The next step's start and length, and whether it has crossed a jump."""
        crossed = kept & (t == self.stop)
        # The step that reached the jump may have been cut to almost nothing.
        step = jnp.where(crossed, jnp.maximum(step, jnp.fmax(self.wanted, 100 * _margin(t))), step)
        return t + jnp.where(crossed, 2 * _margin(t), 0), step, crossed


class Jumps(NamedTuple):
    first: Scalar  # The run's first and last time.
    last: Scalar
    declared: Float[Array, " jumps"]
    searched: list[Schedule]

    @classmethod
    def of(cls, schedules: list[AbstractSchedule], first: Scalar, last: Scalar) -> "Jumps":
        times = jnp.concatenate([x.jumps for x in schedules])
        inside = (times > first + 2 * _margin(first)) & (times < last - 2 * _margin(last))
        own = [x for x in schedules if isinstance(x, Schedule)]
        return cls(first, last, jnp.where(inside, times, jnp.inf), own)

    def inside(self, t: Scalar) -> Scalar:
        """The time at which to read the schedule, past any jump at either end of the run."""
        first, last = jax.lax.stop_gradient((self.first, self.last))
        latest = jnp.maximum(last - 4 * _margin(last), first)
        return clip_rounding(t, first + 4 * _margin(first), latest)

    def shorten(self, start: Scalar, end: Scalar, differentiated: bool) -> tuple[Scalar, Approach]:
        ahead = self.declared - _margin(self.declared) > start
        time = jnp.min(jnp.where(ahead, self.declared, jnp.inf), initial=jnp.inf)
        reach = end + 4 * _margin(end) if self.searched else end + _margin(end)
        for schedule in self.searched:
            latest = jnp.minimum(reach, self.last - 2 * _margin(self.last))
            found = _next_switch(schedule, start + 2 * _margin(start), latest, self[:2])
            time = jnp.where(found + _margin(found) / 2 < time, found, time)
        is_reached = time <= reach
        time = jnp.where(is_reached, time, end)
        if differentiated:
            for schedule in self.searched:
                time = _following(schedule, time)
        stop = jnp.where(is_reached, time - _margin(time), jnp.inf)
        approach = jax.lax.stop_gradient(Approach(stop, end - start))
        return jnp.where(is_reached, stop, end), approach


# The first step and the loop both trace these; jit makes the second a cache hit.
_next_switch = jax.jit(Schedule._next_switch)
_following = jax.jit(Schedule._following)
