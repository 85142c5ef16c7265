"""A few states, evenly spread along the path of a run whose length is not known beforehand."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxscm._types import Scalar

_BITS = 4
_SLOTS = 2**_BITS - 1


class Trail(NamedTuple):
    """A state is kept at each multiple of a spacing, which doubles whenever the slots run out.

    The m-th multiple of 2^k goes to slot m·2^k mod 15. Marks that survive a doubling then stay
    where they are, and new ones replace the others.
    """

    length: Scalar
    times: Float[Array, " slots"]
    states: Float[Array, "slots K columns"]

    @classmethod
    def beginning(cls, t: Scalar, y: Float[Array, "K columns"]) -> "Trail":
        t, y = jax.lax.stop_gradient((t, y))
        return cls(jnp.zeros((), y.dtype), jnp.full(_SLOTS, t), jnp.tile(y, (_SLOTS, 1, 1)))

    def after(self, t: Scalar, y: Float[Array, "K columns"], distance: Scalar) -> "Trail":
        length = self.length + distance
        k = jnp.frexp(length / _SLOTS)[1]
        before, mark = jnp.floor(jnp.ldexp(jnp.stack([self.length, length]), -k)).astype(k.dtype)
        kept = (mark > before) & ((mark << k % _BITS) % _SLOTS == np.arange(_SLOTS))
        times, states = (
            jnp.where(kept, t, self.times),
            jnp.where(kept[:, None, None], y, self.states),
        )
        return Trail(length, times, states)

    def ending(self, t: Scalar, y: Float[Array, "K columns"]) -> tuple[Array, Array]:
        """The times and states in order, up to this last one."""
        # A step that reaches `until` overshoots the end of the run.
        past = self.times > t
        times = jnp.append(jnp.where(past, t, self.times), t)
        states = jnp.concatenate([jnp.where(past[:, None, None], y, self.states), y[None]])
        by_time = jnp.argsort(times)
        return times[by_time], states[by_time]
