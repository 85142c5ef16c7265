"""The three averages over a pair of fields, from which I2 and every I3 follow."""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxscm._core.differentiation import clip_rounding
from jaxscm._core.precision import Scalar, epsilon
from jaxscm.activations.base import AbstractActivation


class Moments(NamedTuple):
    """The averages of functions f and g of two correlated Gaussian fields x and y.

    By Stein's lemma, they also give ⟨f′(x) z g(y)⟩ = C_xz `curvature` + C_yz `slopes` for any
    third field z.

    Attributes:
        values: ⟨f(x) g(y)⟩, which is I2.
        slopes: ⟨f′(x) g′(y)⟩.
        curvature: ⟨f″(x) g(y)⟩.
    """

    values: Float[Array, "*pairs"]
    slopes: Float[Array, "*pairs"]
    curvature: Float[Array, "*pairs"]


class BiasedMoments(NamedTuple):
    """What a method gives for `Shifted` functions. A bias learns from `mixed`, ⟨f′(x) g(y)⟩."""

    values: Float[Array, "*pairs"]
    slopes: Float[Array, "*pairs"]
    curvature: Float[Array, "*pairs"]
    mixed: Float[Array, "*pairs"]


class PairMethod(Protocol):
    """A way to compute `Moments`. Work that needs only one field is done once, in `prepare`."""

    def prepare(self, g: AbstractActivation, variance: Float[Array, " units"]) -> Any:
        """A pytree with one entry per unit."""

    def moments(
        self, f: AbstractActivation, g: AbstractActivation, x: Any, y: Any, covariance: Scalar
    ) -> Moments | BiasedMoments:
        """The averages of one pair, from the two units' entries."""

    def size(self, f: AbstractActivation, g: AbstractActivation) -> int:
        """Roughly how many numbers one pair holds in memory."""


def i3_of_pair(pair: Moments, C12: Scalar, C23: Scalar) -> Scalar:
    """I3 = ⟨f′(z1) z2 g(z3)⟩ = C12 ⟨f″ g⟩ + C23 ⟨f′ g′⟩, by Stein's lemma.

    `pair` belongs to z1 and z3, so the middle field costs two products and no new average.
    """
    return C12 * pair.curvature + C23 * pair.slopes


def standard_deviation(g: AbstractActivation, variance: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """√variance, kept above zero so that a unit with Q_ii = 0 is the limit of small ones."""
    if len(g.kinks):
        return jnp.sqrt(jnp.maximum(variance, epsilon() ** 2))
    # Smooth averages depend on σ², not σ, so a floor at the rounding error is free. Their
    # derivatives by σ² carry rounding divided by σ², which it bounds.
    return jnp.sqrt(clip_rounding(variance, epsilon(), jnp.inf))
