"""What a method for the η² term is given, and what it returns."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Array, Float

from jaxscm._types import Scalar
from jaxscm.activations.base import AbstractActivation


class Network(NamedTuple):
    student: AbstractActivation
    teacher: AbstractActivation
    C: Float[Array, "L L"]
    weights: Float[Array, " L"]  # Δ = Σ_a weights_a g_a(z_a)
    slopes: Float[Array, "K K"]  # ⟨g′_i g′_k⟩
    square: Scalar  # ⟨Δ²⟩


class Term(Protocol):
    def prepare(self, teacher: AbstractActivation, T: Float[Array, "M M"]) -> Any:
        """What depends on the teacher alone."""

    def summed(self, network: Network, prepared: Any) -> Float[Array, "K K"]:
        """⟨g′_i g′_k Δ²⟩."""

    def size(self, K: int, L: int) -> int:
        """Roughly how many numbers `summed` holds in memory, if it is not done in chunks."""


def quadruples(K: int, L: int) -> int:
    """How many distinct I4 there are for K students among L units."""
    return K * (K + 1) * L * (L + 1) // 4


def symmetric_from_upper(entries: Float[Array, " upper"], size: int) -> Float[Array, "size size"]:
    """The matrix with these entries at `np.triu_indices`."""
    rows, columns = np.triu_indices(size)
    place = np.empty((size, size), int)
    place[rows, columns] = place[columns, rows] = np.arange(len(rows))
    return entries[place]
