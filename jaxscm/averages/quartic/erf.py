"""The closed form for erf, from Saad and Solla (1995).

g′ is a Gaussian, so g′ g′ only reweights the fields. With B = I + C_{12,12}, they then have the
covariance S = C − C_{·,12} B⁻¹ C_{12,·}, and

    I4 = 4/(π² √det B) · arcsin(S_34/√((1 + S_33)(1 + S_44)))
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxscm._core.batching import summed_map
from jaxscm._core.elementary import arcsin, diagonal, rsqrt
from jaxscm._core.precision import Scalar
from jaxscm.activations.base import AbstractActivation, Activations
from jaxscm.averages import dropout
from jaxscm.averages.quartic.base import (
    Bias,
    Estimate,
    Network,
    exact,
    quadruples,
    symmetric_from_upper,
)

# Up to this many, as for K = M = 8, evaluating the term in every stage is the faster way.
_FEW_QUADRUPLES = 5000


@dataclass(frozen=True)
class ErfI4:
    def prepare(self, teacher: AbstractActivation, T: Float[Array, "M M"], bias: Bias) -> None:
        return None

    def summed(self, network: Network, prepared: None) -> Estimate:
        """Σ_ab w_a w_b `_i4`, over i ≤ k and a ≤ b only, with the pairs (i, k) on the last axis."""
        C, w, K = network.C, network.weights, len(network.slopes)
        (i, k), (a, b) = np.triu_indices(K), np.triu_indices(len(C))
        # The two reweightings take C_ab to C_ab − first_a first_b − second_a second_b.
        by_first = rsqrt(1 + C[i, i])
        first, shared = C[:, i] * by_first, C[k, i] * by_first
        by_second = rsqrt(1 + C[k, k] - shared * shared)
        second = (C[:, k] - shared * first) * by_second
        scale = rsqrt(1 + diagonal(C)[:, None] - first * first - second * second)
        first, second = first * scale, second * scale

        def term(a: Array, b: Array, weight: Scalar, C_ab: Scalar) -> Float[Array, " pairs"]:
            sine = C_ab * scale[a] * scale[b] - first[a] * first[b] - second[a] * second[b]
            return weight * dropout.factor(network.kappa, K, (i, k), (a, b)) * arcsin(sine)

        weights = np.where(a == b, 1, 2) * w[a] * w[b]
        total = summed_map(term, len(i))(a.astype(np.uint32), b.astype(np.uint32), weights, C[a, b])
        return exact(symmetric_from_upper((2 / math.pi) ** 2 * by_first * by_second * total, K))

    def size(self, K: int, L: int) -> int:
        return 2 * quadruples(K, L)

    def is_slow(self, K: int, L: int) -> bool:
        return quadruples(K, L) > _FEW_QUADRUPLES

    def single(self, g: Activations, C: Array, means: Scalar) -> Scalar:
        return _i4(C, 0, 1)[2, 3]


def _i4(C: Float[Array, "L L"], i: Any, k: Any) -> Float[Array, "L L"]:
    """I4 = ⟨g′(z_i) g′(z_k) g(z_a) g(z_b)⟩ for all a and b.

    g′ is a Gaussian, so each factor g′(z) only reweights the fields: it takes C to
    C − C_{·z} C_{z·} / (1 + C_zz), with a factor √(2/π) / √(1 + C_zz). What is left is erf's I2.
    """
    factor = jnp.asarray(2 / math.pi)
    for field in (i, k):
        row = C[field]
        widened = 1 + row[field]
        C = C - jnp.outer(row, row / widened)
        factor = factor * jax.lax.rsqrt(widened)
    scale = jax.lax.rsqrt(1 + jnp.diagonal(C))
    return factor * 2 / math.pi * jnp.arcsin(C * jnp.outer(scale, scale))
