"""What small errors in a slow term cost the whole curve.

An error δW in the rates f(y, W) moves the curve by e, where de/dα = (∂f/∂y) e + (∂f/∂W) δW. This
may be far less than ∫ δW, if the run forgets it, or far more, if it shifts the end of a plateau.
So e is integrated beside the run. It needs a digit or two, but is as stiff as the run itself, which
suits the Legendre method of Meyer, Balsara and Aslam (2014, doi:10.1016/j.jcp.2013.08.021).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxscm._types import Scalar
from jaxscm.dynamics.system import Rows, System
from jaxscm.solver.multirate import StepReport

_MOST_STAGES = 64


class Drift(NamedTuple):
    """For each cause of error: e now, its largest entry so far, and the same of δε_g/ε_g."""

    now: Float[Array, "causes K columns"]
    largest: Float[Array, " causes"]
    tail: Float[Array, " causes"]

    @classmethod
    def none(cls, causes: int, y: Rows) -> "Drift":
        return cls(jnp.zeros((causes, *y.shape)), jnp.zeros(causes), jnp.zeros(causes))

    @jax.jit  # diffrax traces its loop several times; jit makes all but the first a cache hit.
    def after(
        self, system: System, t: Scalar, y: Rows, step: Scalar, radius: Scalar, report: StepReport
    ) -> "Drift":
        """(t, y) is the middle of the step, and `radius` is the Jacobian's spectral radius."""
        (_, eps_g), linear = jax.linearize(
            lambda y, W: (system.rough_rates(t, y, W), system.eps_g(t, y)), y, report.slow
        )
        # s stages are stable up to step × radius = (s² + s − 2)/2.
        s = jnp.clip(jnp.ceil(jnp.sqrt(2.6 * step * radius + 2)), 2, _MOST_STAGES)

        def stage(j: Array, last_two: tuple[Array, Array]) -> tuple[Array, Array]:
            before, last = last_two
            slope = jax.vmap(linear)(last, report.slow_errors)[0]
            # The Jacobian is not finite at a kinked unit of zero norm, which the run soon leaves.
            moved = last + 4 * step / (s * s + s - 2) * jnp.where(jnp.isfinite(slope), slope, 0)
            return last, ((2 * j - 1) * moved - (j - 1) * before) / j

        end = jax.lax.fori_loop(1, s.astype(int) + 1, stage, (self.now, self.now))[1]
        now = self.now + (s * s + s - 2) / (2 * s * (s + 1)) * (end - self.now)
        in_eps_g = jax.vmap(linear)(now, report.slow_errors)[1]
        tail = jnp.abs(in_eps_g) / (eps_g + 1e3 * system.rounding(y))
        largest = jnp.abs(now).max(axis=(1, 2))
        return Drift(now, jnp.maximum(self.largest, largest), jnp.fmax(self.tail, tail))
