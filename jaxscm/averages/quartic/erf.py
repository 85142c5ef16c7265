"""The closed form for erf, from Saad and Solla (1995)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxscm._batching import bounded_vmap
from jaxscm._types import Scalar
from jaxscm.activations.base import AbstractActivation
from jaxscm.averages.quartic.term import Network, quadruples, symmetric_from_upper


@dataclass(frozen=True)
class ErfTerm:
    def prepare(self, teacher: AbstractActivation, T: Float[Array, "M M"]) -> None:
        return None

    def summed(self, network: Network, prepared: None) -> Float[Array, "K K"]:
        C, K, both = network.C, len(network.slopes), jnp.outer(network.weights, network.weights)
        upper = bounded_vmap(lambda i, k: jnp.sum(both * _i4(C, i, k)), C.size)(*np.triu_indices(K))
        return symmetric_from_upper(upper, K)

    def size(self, K: int, L: int) -> int:
        return 2 * quadruples(K, L)

    def single(self, g: Sequence[AbstractActivation], C: Array, means: Scalar) -> Scalar:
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
