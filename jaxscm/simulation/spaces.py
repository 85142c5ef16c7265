"""Where a run keeps its vectors: in all d dimensions, or in the few that they span.

Within a band, Gaussian inputs look the same in every basis. So the n vectors of a run can be given
in a basis of their own span, where they have n coordinates. An example has n standard normal
coordinates there, and points out of the span along one more axis, with a length of √χ²(d − n).
The same step of SGD then serves both spaces. After it the vectors have n + 1 coordinates, and a
rotation takes them back to n. Nothing is inverted, so the overlaps may be singular.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxscm._core.draws import INPUTS, Chi, gaussian
from jaxscm._core.lanes import with_lanes_last
from jaxscm._core.precision import Scalar, dtype, minuscule
from jaxscm.model.terms import Weights
from jaxscm.simulation.optimized import MOMENTUM_WEIGHTS

# Examples are drawn in blocks of about this many numbers, which stay in the cache.
BLOCK = 2**15
_MOST_IN_A_BLOCK = 256
_LANES = 64  # Fewer runs take about as long.

Counts = Int[np.ndarray, " bands"]
Coordinates = Float[np.ndarray, "bands n n"]  # A row for each of w, w* and any m.
Vectors = Float[np.ndarray, "n axes"]


class Space(eqx.Module):
    """The vectors have a column for each axis, and the axes of a band lie side by side."""

    directions: eqx.AbstractVar[Any]  # How many of the d directions each band has.

    @property
    @abc.abstractmethod
    def dim(self) -> Any: ...

    @property
    @abc.abstractmethod
    def axes(self) -> Counts:
        """How many each band has."""

    @abc.abstractmethod
    def work(self, runs: int, units: int) -> int:
        """The cost of one example for all runs, in updates of a weight."""

    @abc.abstractmethod
    def placed(self, coordinates: Coordinates, random: np.random.Generator) -> Vectors:
        """Vectors with the same overlaps."""

    @abc.abstractmethod
    def inputs(self, key: PRNGKeyArray) -> Float[Array, "examples axes"]:
        """A block of white ones."""

    def settled(self, weights: Weights) -> Weights:
        """After a step: in the form in which they meet the next example."""
        return weights

    def for_many_runs(self, steps: Callable[..., Weights]) -> Callable[..., Weights]:
        """A loop over examples, in the form that `vmap` does best with."""
        return steps


def block_size(axes: int) -> int:
    return max(1, min(BLOCK // axes, _MOST_IN_A_BLOCK))


class WeightSpace(Space):
    directions: tuple[int, ...] = eqx.field(static=True)
    kind: str = eqx.field(static=True)  # Of the inputs.

    @property
    def dim(self) -> int:
        return sum(self.directions)

    @property
    def axes(self) -> Counts:
        return np.array(self.directions)

    def work(self, runs: int, units: int) -> int:
        return runs * units * max(self.dim, 100)

    def placed(self, coordinates: Coordinates, random: np.random.Generator) -> Vectors:
        """They are oriented at random within each band."""

        def oriented(band: Any) -> np.ndarray:
            size = self.directions[band], coordinates.shape[-1]
            basis, triangle = np.linalg.qr(random.normal(size=size))
            return coordinates[band] @ (basis * np.sign(triangle.diagonal())).T

        return np.hstack([oriented(band) for band in np.flatnonzero(self.directions)])

    def inputs(self, key: PRNGKeyArray) -> Float[Array, "examples axes"]:
        return INPUTS[self.kind](key, (block_size(self.dim), self.dim))


class OverlapSpace(Space):
    """In each band, the teacher spans the first M axes, and the last axis is empty between steps.

    d is traced, so all dimensions share one program.
    """

    directions: Float[Array, " bands"]
    outside: Chi  # For each band, an example's length outside the span.
    K: int = eqx.field(static=True)
    M: int = eqx.field(static=True)
    vectors: int = eqx.field(static=True)

    def __init__(self, directions: Counts, K: int, M: int, vectors: int) -> None:
        self.directions = jnp.asarray(directions, dtype())
        self.outside = Chi.of(np.maximum(directions - vectors, 0))
        self.K = K
        self.M = M
        self.vectors = vectors

    @property
    def dim(self) -> Scalar:
        return self.directions.sum()

    @property
    def axes(self) -> Counts:
        return np.full(len(self.directions), self.vectors + 1)

    def work(self, runs: int, units: int) -> int:
        return max(runs, _LANES) * len(self.directions) * (self.vectors + 2) ** 3 // 8

    def placed(self, coordinates: Coordinates, random: np.random.Generator) -> Vectors:
        teacher = coordinates[:, self.K : self.K + self.M]
        basis = np.linalg.qr(teacher.mT, mode="complete")[0]
        spare = self.vectors + 1 - coordinates.shape[-1]
        return np.hstack([*np.pad(coordinates @ basis, ((0, 0), (0, 0), (0, spare)))])

    def inputs(self, key: PRNGKeyArray) -> Float[Array, "examples axes"]:
        shape = len(self.directions), self.vectors + 1
        size = block_size(shape[0] * shape[1])
        # With the examples last, a CPU computes many lengths at once.
        normal = gaussian(key, (*shape, size))
        lengths = self.outside.at(normal[:, -1])
        inputs = jnp.concatenate([normal[:, :-1], lengths[:, None]], axis=1)
        is_used = self.directions[:, None, None] > 0
        return (is_used * inputs).reshape(-1, size).T

    def settled(self, weights: Weights) -> Weights:
        momentum = weights.extra.get(MOMENTUM_WEIGHTS)
        moving = weights.student if momentum is None else jnp.vstack([weights.student, momentum])
        bands = moving.reshape(len(moving), -1, self.vectors + 1)
        along, across = bands[..., : self.M], bands[..., self.M :]
        moving = jnp.concatenate([along, _triangular(across)], axis=-1).reshape(moving.shape)
        extra = weights.extra | ({} if momentum is None else {MOMENTUM_WEIGHTS: moving[self.K :]})
        return dataclasses.replace(weights, student=moving[: self.K], extra=extra)

    def for_many_runs(self, steps: Callable[..., Weights]) -> Callable[..., Weights]:
        return with_lanes_last(steps)


def _triangular(rows: Float[Array, "n bands axes"]) -> Float[Array, "n bands axes"]:
    """With the same overlaps, and none past its own axis, by Gram and Schmidt's modified method.

    That keeps the overlaps to rounding even if the rows are dependent (Björck and Paige 1992).
    """
    count, bands, axes = rows.shape
    columns = []
    for done in range(count):
        products = jnp.sum(rows * rows[:1], axis=-1, keepdims=True)
        square = products[:1]
        # A row that has all but underflowed has no direction, and counts as zero.
        shares = products / jnp.where(square < minuscule() ** 2, jnp.inf, square)
        above = jnp.zeros((done, bands, 1))
        columns.append(jnp.concatenate([above, shares * jnp.sqrt(square)]))
        rows = rows[1:] - shares[1:] * rows[:1]
    return jnp.concatenate([*columns, jnp.zeros((count, bands, axes - count))], axis=-1)
