"""Label noise in closed form, for a loss that is made of parabolas in r = label − output.

The absolute loss and Huber's are. Then ℓ, ψ and ψ² are all quadratic between the bends, and their
means over the noise are moments of a Gaussian that is cut off there. That saves a dimension.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxscm._core.elementary import normal_cdf
from jaxscm._core.precision import Scalar, epsilon
from jaxscm.averages.grids import ascending, normal_density
from jaxscm.rules.bends import Bends
from jaxscm.rules.residuals import OfOutputAndLabel, derivatives


class SmoothedNoise(NamedTuple):
    std: Scalar
    edges: Float[Array, " bends"]  # In r, ascending.

    @classmethod
    def of(cls, std: Scalar, bends: Bends) -> "SmoothedNoise":
        return cls(jnp.sqrt(std**2 + epsilon() ** 2), ascending(-bends.offsets))

    def mean(self, function: OfOutputAndLabel, r: Array) -> Array:
        """At the noise-free r: the last piece's mean, and then what differs below each edge."""
        std, edges = self
        ends = jnp.concatenate([edges[:1] - 1, edges, edges[-1:] + 1])
        middles = jax.lax.stop_gradient((ends[:-1] + ends[1:]) / 2)
        value, slope, curvature, _ = derivatives(lambda r: function(0 * r, r), middles)

        def piece(n: int, at: Array) -> tuple[Array, Array, Array]:
            """Its value, its slope and half its curvature."""
            step = at - middles[n]
            half = curvature[n] / 2
            return value[n] + step * (slope[n] + half * step), slope[n] + 2 * half * step, half

        last, _, half = piece(-1, r)
        total = last + half * std**2
        for n, edge in enumerate(edges):
            jumps = map(jnp.subtract, piece(n, edge), piece(n + 1, edge))
            room = edge - r
            below = normal_cdf(room / std)
            on_edge = std * normal_density(room / std)
            moments = below, -room * below - on_edge, (room**2 + std**2) * below + room * on_edge
            total += sum(map(jnp.multiply, jumps, moments))
        return total
