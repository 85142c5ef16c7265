"""Quadrature rules for averages over a standard normal variable."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import roots_legendre

from jaxscm._core.batching import in_one_kernel
from jaxscm._core.precision import Scalar

_MOST_RANKED = 64
_legendre = functools.cache(roots_legendre)


def normal_density(z: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.exp(-0.5 * z * z) * (2 * math.pi) ** -0.5


def reach(resolution: int) -> float:
    """Where a rule ends. It grows with the resolution, so that refining reveals a lost tail."""
    return 8 * (resolution / 32) ** 0.2


class Mesh(NamedTuple):
    """How finely to sample: for so many terms, and for waves up to the frequency `detail`."""

    resolution: int
    detail: int = 0

    @property
    def frequency(self) -> float:
        """2π over the spacing, which resolves the product of He_N with what is expanded.

        He_N oscillates with frequency √N, and so does whatever N terms can represent.
        """
        own = math.sqrt(self.resolution)
        return max(2 * own + 4, own + self.detail + 1)


@functools.cache
def even_rule(resolution: int, detail: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Equally spaced nodes and their weights, which converge exponentially for smooth integrands.

    No node lies at zero, the usual place of a kink.
    """
    spacing = 2 * math.pi / Mesh(resolution, detail).frequency
    half = math.ceil(reach(resolution) / spacing)
    z = spacing * (np.arange(-half, half) + 0.5)
    weights = np.exp(-0.5 * z * z)
    return z, weights / weights.sum()


def split_rule(
    breaks: Float[Array, "*batch breaks"], nodes: int, end: float
) -> tuple[Float[Array, "*batch pieces nodes"], Float[Array, "*batch pieces nodes"]]:
    """Nodes and weights for a Gaussian average, on each piece of [−end, end] between the breaks."""
    z, weights = legendre_pieces(breaks, nodes, end, axis=-1)
    return z, weights * normal_density(z)


def legendre_pieces(
    breaks: Float[Array, "..."], nodes: int, end: float, axis: int, crowded: bool = False
) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """The same for a plain integral. The breaks' `axis` becomes those of pieces and of nodes.

    Nodes that are `crowded` at the breaks make a square root there smooth.
    """
    axis %= breaks.ndim
    breaks = ascending(jnp.clip(breaks, -end, end), axis)
    edge = jnp.full((*breaks.shape[:axis], 1, *breaks.shape[axis + 1 :]), end)
    lower = jnp.concatenate([-edge, breaks], axis)
    width = jnp.concatenate([breaks, edge], axis) - lower
    # Without the barrier, XLA sorts the breaks again for every node.
    lower, width = jax.lax.optimization_barrier(
        (jnp.expand_dims(lower, axis + 1), jnp.expand_dims(width, axis + 1))
    )
    points, weights = (_along(x, axis + 1, lower.ndim) for x in _legendre(nodes))
    if crowded:
        weights = weights * 3 * (1 - points**2) / 2
        points = points * (3 - points**2) / 2
    return lower + width * ((points + 1) / 2), width * (weights / 2)


def split_plane(
    first: Float[Array, " m"],
    second: Float[Array, " n"],
    c: Scalar,
    s: Scalar,
    rule: Callable[[Array], tuple[Array, Array]],
) -> tuple[Float[Array, "v u"], Float[Array, "v u"], Float[Array, " v"], Float[Array, " v"]]:
    """u, v and their weights, for kinks where c u + s v is in `first` or c u − s v in `second`.

    With s ≤ c, splitting u at those lines, and v where they cross, leaves smooth pieces also as
    s → 0.
    """
    v, v_weights = (part.ravel() for part in rule((first[:, None] - second).ravel() / (2 * s)))
    lines = jnp.hstack([first - s * v[:, None], second + s * v[:, None]]) / c
    u, u_weights = (part.reshape(len(v), -1) for part in rule(lines))
    return u, u_weights, v, v_weights


def ascending(breaks: Float[Array, "*shape"], axis: int = -1) -> Float[Array, "*shape"]:
    """For a few entries, comparing them all is far quicker than XLA's sort."""
    axis %= breaks.ndim
    count = breaks.shape[axis]
    if count == 0 or (count > _MOST_RANKED and not in_one_kernel.value):
        return jnp.sort(breaks, axis)
    if count > 4:
        return _by_ranks(breaks, axis)
    entries = list(jnp.unstack(breaks, axis=axis))
    for last in range(len(entries)):
        for i in reversed(range(last)):
            a, b = entries[i : i + 2]
            entries[i : i + 2] = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    return jnp.stack(entries, axis)


def _by_ranks(breaks: Float[Array, "*shape"], axis: int) -> Float[Array, "*shape"]:
    """An entry's place is the number of those before it."""
    places = np.arange(breaks.shape[axis], dtype=np.int32)
    ours = jnp.expand_dims(breaks, axis)
    others = jnp.expand_dims(breaks, axis + 1)
    our_place = _along(places, axis + 1, ours.ndim)
    other_place = _along(places, axis, ours.ndim)
    is_before = jnp.where(other_place >= our_place, others < ours, others <= ours)
    ranks = is_before.sum(axis, np.int32, keepdims=True)
    return jnp.where(ranks == other_place, ours, 0).sum(axis + 1)


def _along(vector: np.ndarray, axis: int, ndim: int) -> np.ndarray:
    """It broadcasts along this axis of an array."""
    return vector.reshape(-1, *[1] * (ndim - axis - 1))
