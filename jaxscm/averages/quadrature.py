"""Two-dimensional quadrature for two kinked activations, where the series converges like N^(-1/2).

The fields are x = σ_x (c u + s v) and y = ±σ_y (c u − s v), with u and v independent and
c², s² = (1 ± |ρ|)/2.
"""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxscm._core.differentiation import clip_rounding
from jaxscm._core.precision import Scalar, epsilon
from jaxscm.activations.base import AbstractActivation
from jaxscm.activations.shifted import Shifted
from jaxscm.averages.grids import Mesh, normal_density, split_plane, split_rule
from jaxscm.averages.pair import BiasedMoments, Moments, standard_deviation


@dataclass(frozen=True)
class SplitQuadrature:
    mesh: Mesh

    @property
    def _plain_nodes(self) -> int:
        return max(8, math.ceil(2.1 * math.sqrt(self.mesh.resolution)))

    @property
    def _nodes(self) -> int:
        return max(self._plain_nodes, 2 * self.mesh.detail)

    def _rule(self, breaks: Float[Array, "*batch breaks"]) -> tuple[Array, Array]:
        return split_rule(breaks, self._nodes, 6.5 * (self._plain_nodes / 24) ** 0.3)

    def prepare(self, g: AbstractActivation, variance: Float[Array, " units"]) -> Array:
        return standard_deviation(g, variance)

    def moments(
        self, f: AbstractActivation, g: AbstractActivation, x: Scalar, y: Scalar, covariance: Scalar
    ) -> Moments | BiasedMoments:
        # Shrinking every ρ alike keeps s differentiable, and the learned state a fixed point.
        # If both functions jump, the average is off by the root of that, so they get the least.
        both_jump = jnp.any(f._jumps()) & jnp.any(g._jumps())
        shrinkage = jnp.where(both_jump, epsilon(), epsilon() ** (2 / 3))
        rho = clip_rounding(covariance / (x * y), -1, 1) * (1 - shrinkage)
        side = jnp.where(rho < 0, -1.0, 1.0)
        c, s = jnp.sqrt((1 + side * rho) / 2), jnp.sqrt((1 - side * rho) / 2)
        u, u_weights, v, v_weights = split_plane(f.kinks / x, side * g.kinks / y, c, s, self._rule)
        shift, weights = s * v[:, None], v_weights[:, None] * u_weights
        z = c * u + shift
        f_value, f_slope = f._value_and_slope(x * z)
        g_value, g_slope = g._value_and_slope(side * y * (c * u - shift))

        def mean(samples: Array) -> Scalar:
            return jnp.sum(weights * samples) / jnp.sum(weights)

        slopes = mean(f_slope * g_slope) + self._slopes_at_jumps(f, g, x, y, rho)
        # Stein's lemma gives ⟨f″ g⟩ without the delta functions in f″.
        curvature = (mean(f_slope * z * g_value) - rho * y * slopes) / x
        moments = Moments(mean(f_value * g_value), slopes, curvature)
        if isinstance(f, Shifted):
            return BiasedMoments(*moments, mean(f_slope * g_value))
        return moments

    def _slopes_at_jumps(
        self, f: AbstractActivation, g: AbstractActivation, x: Scalar, y: Scalar, rho: Scalar
    ) -> Scalar:
        """What jumps of g add to ⟨f′ g′⟩: Σ_k jump_k p(y = k) ⟨f′(x) | y = k⟩."""
        jumps = g._jumps()
        if isinstance(jumps, np.ndarray) and not jumps.any():
            return jnp.zeros(())
        centre, spread = rho * g.kinks[:, None] / y, jnp.sqrt(1 - rho * rho)
        z, weights = self._rule((f.kinks / x - centre) / spread)
        _, slope = f._value_and_slope(x * (centre[..., None] + spread * z))
        density = normal_density(g.kinks / y) / y
        return jnp.sum(jumps * density * jnp.sum(weights * slope, axis=(1, 2)))

    def size(self, f: AbstractActivation, g: AbstractActivation) -> int:
        m, n = len(f.kinks), len(g.kinks)
        return (m * n + 1) * (m + n + 1) * self._nodes**2
