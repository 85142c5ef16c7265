"""What a method for the η² term is given, and what it returns."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree, Shaped

from jaxscm._core.precision import Scalar, epsilon
from jaxscm.activations.base import AbstractActivation

Bias = Float[Array, " units"] | None


class Network(NamedTuple):
    student: AbstractActivation
    teacher: AbstractActivation
    C: Float[Array, "L L"]
    weights: Float[Array, " L"]  # Δ = Σ_a weights_a g_a(z_a)
    slopes: Float[Array, "K K"]  # ⟨g′_i g′_k⟩
    square: Float[Array, "*K"]  # ⟨Δ²⟩, which with dropout depends on i and k.
    backward: AbstractActivation  # Whose slope g′ is: the student, unless it has a surrogate.
    bias: Bias  # Of all L units.
    kappa: Scalar | None  # See `dropout.py`.


class Estimate(NamedTuple):
    value: Float[Array, "K K"]
    # Signed guesses at how far the value is off, each as likely as the next. Empty if it is exact.
    errors: Float[Array, "guesses K K"]


class QuarticMethod(Protocol):
    def prepare(self, teacher: AbstractActivation, T: Float[Array, "M M"], bias: Bias) -> Any:
        """What depends on the teacher alone."""

    def summed(self, network: Network, prepared: PyTree) -> Estimate:
        """⟨g′_i g′_k Δ²⟩."""

    def size(self, K: int, L: int) -> int:
        """Roughly how many numbers `summed` holds in memory, if it is not done in chunks."""

    def is_slow(self, K: int, L: int) -> bool:
        """Whether it costs so much more than the pairs that a solver should evaluate it seldom."""


def exact(value: Float[Array, "K K"]) -> Estimate:
    return Estimate(value, jnp.zeros((0, *value.shape), value.dtype))


def quadruples(K: int, L: int) -> int:
    """How many distinct I4 there are for K students among L units."""
    return K * (K + 1) * L * (L + 1) // 4


def symmetric_from_upper(entries: Shaped[Any, "*n upper"], size: int) -> Shaped[Any, "*n i k"]:
    """The matrix with these entries at `np.triu_indices`."""
    rows, columns = np.triu_indices(size)
    place = np.empty((size, size), int)
    place[rows, columns] = place[columns, rows] = np.arange(len(rows))
    return entries[..., place]


def alike_for_equal_units(D: Float[Array, "K K"], network: Network) -> Float[Array, "K K"]:
    """D with the very same entries for equal units, and with its own derivative.

    Equal units may be unstable in both directions. Rounding alone would then part them, half of
    the time towards Q_ik > Q_ii, which no real vectors have.
    """
    norms = jnp.diagonal(Q := network.C[: len(D), : len(D)])
    equal = jnp.abs(norms[:, None] + norms - 2 * Q) <= 4 * epsilon() * jnp.abs(norms)
    if (bias := network.bias) is not None:
        equal &= bias[: len(D), None] == bias[: len(D)]
    if network.kappa is not None:
        equal = (equal & (network.kappa == 0)) | np.eye(len(D), dtype=bool)
    first, fixed = jnp.argmax(equal, axis=1), jax.lax.stop_gradient(D)
    return fixed[first[:, None], first] + (D - fixed)
