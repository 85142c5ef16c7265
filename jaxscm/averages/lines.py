"""Averages of a function of several Gaussian fields, which may jump or bend on curved surfaces.

No fixed grid can integrate across a jump. So the space is filled with parallel lines that cross all
those surfaces. Each line is split where it does, and its pieces get Gauss–Legendre nodes. What is
left is a continuous function of where the line lies, and a lattice averages that (Griewank, Kuo,
Leövey and Sloan 2018, "High dimensional integration of kinks and jumps").

The coordinates are standard normal. The first, u, runs along the lines, and ω picks a line.
Every array has the lines on its last axis, which is the one that a CPU vectorises.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxscm._core.batching import in_turn
from jaxscm._core.differentiation import clip_rounding
from jaxscm._core.elementary import diagonal
from jaxscm._core.precision import epsilon, full_dot, minuscule
from jaxscm.averages.grids import legendre_pieces, normal_density
from jaxscm.averages.lattice import GaussianLattice, gaussian_lattice

Points = Float[Array, "points lines"]  # Values of u.

FAR = 20  # Past the end of any line.
# Lines for each unit of resolution, by the number of coordinates across them.
_DENSITY = 0, 0.5, 4, 24, 64, 128, 256
_LEAST_ON_A_GRID = 16  # In one dimension. So many resolve the Gaussian alone.
_POINTS_PER_LINE = 4  # Where no line is needed, the lattice gets so many nodes in its place.
_MANY_POINTS = 2**17
# A break that stays put must not lie on one that moves, and those tend to be at round numbers.
OFFSET = 0.0382
STEP = np.array([-6.2, -2.6, OFFSET, 2.6, 6.2])  # Edges of panels for a step Φ(u).
_OPPOSED = -0.43  # Past this overlap with the others, a normal is turned round.
_RIDGE = 0.03  # Normals that cancel to within about its root cannot all be followed.


@dataclass(frozen=True)
class Ruling:
    """How many lines there are, and how many nodes on each."""

    resolution: int
    dim: int  # Of the whole space.
    is_smooth: bool  # Whether nothing jumps or bends, so that the lattice can take all of it.
    is_fine: bool  # For six digits, and not four.
    is_even: bool  # Whether the function is, so that half of the lines will do.
    has_steps: bool  # Whether some pieces hold a whole flank of a normal distribution function.
    has_folds: bool  # Whether a line may touch a surface, where its average then has a square root.
    crowding: float  # The number of lines over the usual one.

    @property
    def has_lines(self) -> bool:
        return self.dim == 1 or not self.is_smooth

    @property
    def count(self) -> int:
        """Of lines, roughly, before symmetry leaves half of them out."""
        across = self.dim - self.has_lines
        density = _DENSITY[min(across, len(_DENSITY) - 1)]
        count = self.crowding * density * self.resolution
        if not self.has_lines:
            count *= _POINTS_PER_LINE
            # A smooth function converges at least twice as fast, and more would fill the memory.
            count = min(count, math.sqrt(_MANY_POINTS * count))
        least = _LEAST_ON_A_GRID if across == 1 else 0
        return max(least + 2 * round(count / 2), 1)

    def lattice(self) -> GaussianLattice:
        """Of ω, or of all coordinates if there are no lines."""
        return gaussian_lattice(self.dim - self.has_lines, self.count, self.is_even)

    @property
    def is_sparse(self) -> bool:
        """Whether the lines lie so far apart that their own error is soon the smaller one."""
        return self.dim > 3

    @property
    def nodes(self) -> int:
        """On each piece of a line."""
        doublings = math.log2(self.resolution)
        if self.is_fine and not self.is_sparse:
            return round(doublings) + (3 if self.dim == 1 or self.has_steps else 1)
        if self.is_fine or not self.is_sparse:
            return round(doublings / 2 + 3.6)
        return 5 + self.has_steps

    @property
    def iterations(self) -> int:
        """Of Newton's method, for each place where a line is split."""
        if self.has_folds:
            return 2 * self.nodes
        return self.nodes if self.dim == 1 else max(self.nodes // 2, 3)

    @property
    def panels(self) -> int:
        """Of a line that meets no break. Each doubling adds some, so that their error shows."""
        if self.is_sparse:
            return max(round(math.log2(self.resolution)) - 1, 3)
        return self.most_panels

    @property
    def most_panels(self) -> int:
        return round(1.55 * self.resolution ** (1 / 3))

    @property
    def reach(self) -> float:
        """Where a line ends. It grows with the resolution, so that a lost tail shows."""
        return (7 if self.is_fine else 6) + 0.6 * math.log2(self.resolution / 32)

    def grid(self, cells: int) -> Float[np.ndarray, " edges"]:
        """Their edges lie closest where the weight is."""
        even = np.linspace(-1, 1, cells + 1)
        return self.reach * np.sinh(1.5 * even) / math.sinh(1.5) + OFFSET * (1 - even**2)

    def split(self, breaks: Float[Array, "breaks lines"]) -> tuple[Points, Points]:
        """u and its weights."""
        lines = breaks.shape[1]
        edges = jnp.broadcast_to(self.grid(self.panels)[1:-1, None], (self.panels - 1, lines))
        pieces = legendre_pieces(jnp.vstack([edges, breaks]), self.nodes, self.reach, axis=0)
        # With two short axes last, the density would not be vectorised.
        u, weights = (x.reshape(-1, lines) for x in pieces)
        return u, weights * normal_density(u)

    def split_across(self, vertices: Float[Array, " vertices"]) -> tuple[Array, Array]:
        """ω and its weights, in a plane."""
        breaks = jnp.append(self.grid(self.panels)[1:-1], vertices)
        nodes = self.nodes * (1 + self.has_folds)
        pieces = legendre_pieces(breaks, nodes, self.reach, 0, crowded=self.has_folds)
        omega, weights = map(jnp.ravel, pieces)
        return omega, weights * normal_density(omega)


class Lines(NamedTuple):
    """Some variables along each are origin + slope · u. Parallel lines share a column of slopes."""

    origins: Float[Array, "n lines"]
    slopes: Float[Array, "n #lines"]

    def part(self, variables: slice) -> "Lines":
        return Lines(self.origins[variables], self.slopes[variables])

    def at(self, u: Points) -> Float[Array, "n points lines"]:
        return self.origins[:, None] + self.slopes[:, None] * u

    def reaching(self, levels: Float[Array | np.ndarray, "levels *lines"]) -> Points:
        """The u at which each variable has each of these values, or one past a line's end."""
        if levels.ndim == 1:
            levels = levels[:, None]
        u = zeros_of(self.origins[:, None] - levels, self.slopes[:, None])
        return u.reshape(-1, self.origins.shape[1])


def zeros_of(offsets: Array, slopes: Array) -> Array:
    """The u at which offsets + slopes · u vanish, or one past a line's end."""
    slopes = jnp.where(jnp.abs(slopes) < minuscule(), minuscule(), slopes)
    return jnp.clip(-offsets / slopes, -FAR, FAR)


class Whitened(NamedTuple):
    """Gaussian variables as root · e, where e is standard normal and e = rows · z."""

    root: Float[Array, "n n"]
    rows: Float[Array, "n L"]


def whitened(
    covariance: Float[Array, "n n"], forms: Float[Array, "n L"], least: Float[np.ndarray, " n"]
) -> Whitened:
    """Of the variables forms · z, by Cholesky's method.

    Each keeps at least the part `least` of its variance for its own, so the covariance may be
    singular. That is also why LAPACK does not serve.
    """
    size = len(covariance)
    variances = jax.lax.stop_gradient(diagonal(covariance))
    floors = jnp.where(variances > minuscule() ** 2, least * variances, epsilon())

    def eliminate(rest: Array, n: Array) -> tuple[Array, Array]:
        pivot = jnp.sqrt(clip_rounding(rest[n, n], floors[n], jnp.inf))
        columns = np.arange(rest.shape[1])
        row = jnp.where(columns > n, rest[n] / pivot, jnp.where(columns == n, pivot, 0))
        return rest - jnp.outer(row[:size], row), row

    rows = jax.lax.scan(eliminate, jnp.hstack([covariance, forms]), jnp.arange(size))[1]
    return Whitened(rows[:, :size].T, rows[:, size:])


def direction_across(normals: Float[Array, "surfaces n"]) -> Float[Array, " n"]:
    """A unit vector that lies in none of the planes with these normals.

    It points along most of the normals. An average does not depend on it, so it has no derivative.
    """
    normals = _unit(jax.lax.stop_gradient(normals))
    if len(normals) == 1:
        return normals[0]

    def joined(total: Array, normal: Array) -> tuple[Array, None]:
        return total + jnp.where(jnp.sum(total * normal) < _OPPOSED, -normal, normal), None

    return _unit(jax.lax.scan(joined, normals[0], normals[1:])[0])


def direction_along(normals: Float[Array, "surfaces n"]) -> Float[Array, " n"]:
    """A unit vector at about the same acute angle to each normal, even if some of them disagree.

    It may come close to their planes, so it suits surfaces that are sums over them, and not kinks.
    """
    normals = _unit(jax.lax.stop_gradient(normals))
    if len(normals) <= 2:
        return _unit(normals.sum(axis=0))
    overlaps = full_dot(normals, normals.T) + _RIDGE * np.eye(len(normals))
    # A run and its shadow must not make batched LAPACK calls at once; see `_core/linalg.py`.
    shares = in_turn(jnp.linalg.solve, overlaps, jnp.ones(len(normals)))
    return _unit(full_dot(shares, normals))


def basis_along(direction: Float[Array, " n"]) -> Float[Array, "n n"]:
    """A symmetric orthogonal matrix whose first column is parallel to this vector."""
    direction = _unit(direction)
    first = np.eye(len(direction))[0]
    mirror = _unit(direction + jnp.where(direction[0] < 0, -first, first))
    return 2 * jnp.outer(mirror, mirror) - np.eye(len(direction))


def _unit(vectors: Float[Array, "*each n"]) -> Float[Array, "*each n"]:
    return vectors / jnp.sqrt(jnp.sum(vectors**2, axis=-1, keepdims=True) + minuscule() ** 2)
