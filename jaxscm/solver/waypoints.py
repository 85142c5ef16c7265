"""A few states, evenly spread along the path of a run whose length is not known beforehand.

After a run, the error of the rates is measured at these states. The output times would not do,
since a user may ask for the last one alone.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxscm._core.batching import in_one_kernel
from jaxscm._core.precision import Scalar
from jaxscm.flow.base import Y

_BITS = 4
_SLOTS = 2**_BITS - 1


class Waypoints(NamedTuple):
    """A state is kept at each multiple of a spacing, which doubles whenever the slots run out.

    The m-th multiple of 2^k goes to slot m·2^k mod 15. Marks that survive a doubling then stay
    where they are, and new ones replace the others.
    """

    length: Scalar
    times: Float[Array, " slots"]
    states: Float[Array, "slots *y"]

    @classmethod
    def beginning(cls, t: Scalar, y: Y) -> "Waypoints":
        states = jnp.broadcast_to(y, (_SLOTS + 1, *y.shape))
        return cls(jnp.zeros((), y.dtype), jnp.full(_SLOTS + 1, t), states)

    def after(self, t: Scalar, y: Y, distance: Scalar) -> "Waypoints":
        length = self.length + jax.lax.stop_gradient(distance)
        fraction, k = jnp.frexp(length / _SLOTS)
        spacing = length / _SLOTS / fraction
        before, mark = (jnp.floor(x / spacing).astype(k.dtype) for x in (self.length, length))
        # A step that passes no mark writes to a spare slot, which costs less than a branch.
        slot = jnp.where(mark > before, (mark << k % _BITS) % _SLOTS, _SLOTS)

        def written(slots: Array, value: Array) -> Array:
            if in_one_kernel.value:  # Faster for one run, and slower under vmap.
                return jax.lax.dynamic_update_index_in_dim(slots, value, slot, 0)
            return jnp.where(slot == np.indices(slots.shape, sparse=True)[0], value, slots)

        return Waypoints(length, written(self.times, t), written(self.states, y))

    def ending(self, t: Scalar, y: Y) -> tuple[Array, Array]:
        """The times and states in order, up to this last one."""
        # A step that reaches `until` overshoots the end of the run.
        last = (self.times > t) | (np.arange(_SLOTS + 1) == _SLOTS)
        times = jnp.where(last, t, self.times)
        states = jnp.where(jnp.expand_dims(last, range(1, y.ndim + 1)), y, self.states)
        by_time = jnp.argsort(times)
        return times[by_time], states[by_time]
