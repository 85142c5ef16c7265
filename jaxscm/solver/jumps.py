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
        return past(t, crossed), step, crossed


def past(stop: Scalar, crosses: Bool[Array, ""]) -> Scalar:
    """Where the step begins that follows one up to `stop`."""
    return stop + jnp.where(crosses, 2 * _margin(stop), 0)


class Jumps(NamedTuple):
    first: Scalar  # The run's first and last time.
    last: Scalar
    declared: Float[Array, " jumps"]
    schedules: list[AbstractSchedule]

    @classmethod
    def of(cls, schedules: list[AbstractSchedule], first: Scalar, last: Scalar) -> "Jumps":
        times = jnp.concatenate([x.jumps for x in schedules])
        inside = (times > first + 2 * _margin(first)) & (times < last - 2 * _margin(last))
        return cls(first, last, jnp.where(inside, times, jnp.inf), schedules)

    def inside(self, t: Scalar) -> Scalar:
        """The time at which to read the schedule, past any jump at either end of the run."""
        first, last = jax.lax.stop_gradient((self.first, self.last))
        latest = jnp.maximum(last - 4 * _margin(last), first)
        return clip_rounding(t, first + 4 * _margin(first), latest)

    def shorten(self, start: Scalar, end: Scalar) -> tuple[Scalar, Approach]:
        """The step's end, without a derivative."""
        (first, last, declared, schedules), start, end = jax.lax.stop_gradient((self, start, end))
        searched = [x for x in schedules if isinstance(x, Schedule)]
        ahead = declared - _margin(declared) > start
        time = jnp.min(jnp.where(ahead, declared, jnp.inf), initial=jnp.inf)
        reach = end + 4 * _margin(end) if searched else end + _margin(end)
        for schedule in searched:
            latest = jnp.minimum(reach, last - 2 * _margin(last))
            found = _next_switch(schedule, start + 2 * _margin(start), latest, (first, last))
            time = jnp.where(found + _margin(found) / 2 < time, found, time)
        is_reached = time <= reach
        stop = jnp.where(is_reached, time - _margin(time), jnp.inf)
        return jnp.where(is_reached, stop, end), Approach(stop, end - start)

    def moving(self, stop: Scalar) -> Scalar:
        """The time of the switch that follows `stop`, with its derivatives."""
        switches = [x._switch_at(stop + _margin(stop)) for x in self.schedules]
        times, are_here, are_jumps = map(jnp.stack, zip(*switches, strict=True))
        # Where a jump meets a mere corner, only the motion of the jump counts to first order.
        return times[jnp.argmax(are_here.astype(int) + are_jumps)]


# The first step and the loop both trace this; jit makes the second a cache hit.
_next_switch = jax.jit(Schedule._next_switch)
