"""A slow part of the rates near the points of an implicit step: a sample at each, and a slope."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxscm._core.batching import bounded_vmap
from jaxscm._core.precision import FULL, Scalar
from jaxscm.flow.base import Flow, Slow, Y


class SlowPlane(NamedTuple):
    slope: Float[Array, "saved *slow"]  # By each entry of the saved part of y, flattened.
    anchors: Float[Array, "points *saved"]
    values: Float[Array, "points *slow"]
    errors: Float[Array, "points guesses *slow"]

    @classmethod
    def touching(cls, flow: Flow, t: Scalar, y: Y, points: int) -> "SlowPlane | None":
        """A rough plane at y, for all points alike. None if no part of the rates is slow."""
        if flow.blank_slow() is None:
            return None
        saved = flow.saved(y)
        twins = flow.twins(saved)

        def along(direction: Array) -> tuple[Slow, Slow]:
            return jax.jvp(lambda x: flow.rough_slow(t, x), [saved], [direction])

        values, slopes = bounded_vmap(along, flow.work // 8 + 1)(twins.directions())
        slope = jnp.zeros((saved.size, *slopes.shape[1:])).at[twins.kept].set(slopes)
        errors = jnp.zeros(jax.eval_shape(flow.slow, t, saved)[1].shape)
        return cls(slope, *(jnp.stack([x] * points) for x in (saved, values[0], errors)))

    def at(self, saved: Float[Array, "points *saved"]) -> Float[Array, "points *slow"]:
        return self.values + self._rise(saved - self.anchors)

    def first(self, points: int) -> "SlowPlane":
        return SlowPlane(self.slope, *(x[:points] for x in self[1:]))

    def near_first(self, saved: Float[Array, "*saved"]) -> Slow:
        return self.values[0] + self._rise(saved[None] - self.anchors[0])[0]

    def _rise(self, changes: Float[Array, "points *saved"]) -> Float[Array, "points *slow"]:
        return jnp.tensordot(changes.reshape(len(changes), -1), self.slope, 1, precision=FULL)

    def through(
        self, flow: Flow, times: Float[Array, " points"], states: Float[Array, "points *y"]
    ) -> "SlowPlane":
        """With the same slope, through samples at these points."""
        saved = flow.saved(states)
        sample = jax.checkpoint(lambda point: flow.slow(*point), prevent_cse=False)
        return SlowPlane(self.slope, saved, *jax.lax.map(sample, (times, saved)))

    def moved(
        self, flow: Flow, times: Array, states: Array, wanted: Bool[Array, ""]
    ) -> "SlowPlane":
        """`through` these points if that is `wanted`."""
        # A loop and not a `cond`, which under vmap would run in any case.
        return jax.lax.while_loop(
            lambda last: last[0],
            lambda last: (jnp.array(False), last[1].through(flow, times, states)),
            (wanted, self),
        )[1]
