"""The last few samples of a slow part of the rates, and the polynomial through them."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxscm._core.precision import Scalar
from jaxscm.flow.base import Slow

SAMPLES = 4


class History(NamedTuple):
    """Newton's form of the polynomial through the last `size` samples, the newest first."""

    times: Float[Array, " samples"]
    differences: Float[Array, "samples *slow"]
    size: Int[Array, ""]

    @classmethod
    def empty(cls, blank: Slow) -> "History":
        return cls(jnp.zeros(SAMPLES), jnp.stack([blank] * SAMPLES), jnp.zeros((), int))

    def at(self, t: Scalar) -> Slow:
        value = self.differences[-1]
        for n in reversed(range(SAMPLES - 1)):
            value = self.differences[n] + (t - self.times[n]) * value
        return value

    def extended(self, t: Scalar, value: Slow) -> "History":
        differences = [value]
        for n in range(SAMPLES - 1):
            known = n < self.size
            span = jnp.where(known, t - self.times[n], 1)
            differences.append(jnp.where(known, (differences[n] - self.differences[n]) / span, 0))
        size = jnp.minimum(self.size + 1, SAMPLES)
        return History(jnp.append(t, self.times[:-1]), jnp.stack(differences), size)
