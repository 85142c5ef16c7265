"""Nodes and weights for averages over several standard normal variables.

The nodes are a rank-1 lattice: the multiples of one vector, modulo the unit cube. That is exact for
nearly all slow waves, so it converges fast for a periodic function. The inverse distribution
function of a wider Gaussian takes the cube to the whole space. The weights then fade smoothly
towards the cube's faces, which makes the integrand periodic.

A corner of the integrand slows the convergence to about one over the number of nodes.

A program makes the nodes as it goes, a block at a time. As constants, which the compiler copies
many times, those of a fine lattice would take hundreds of megabytes.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy.special import ndtri

from jaxscm._core.precision import dtype, full_dot

_SHORTLIST = 0.02  # The part of all candidates for an entry that are good along the axes.


class GaussianLattice(NamedTuple):
    """A node's coordinates are entries of `values`, at a multiple of `stride` past the first."""

    values: Float[np.ndarray, " count"]
    first: int
    stride: Int[np.ndarray, " dim"]
    size: int  # The number of nodes.
    fading: float  # The precision of the Gaussian that gives their weights.
    first_share: float  # Of the first node's weight, which is a half if it is its own mirror image.
    scale: float  # Of all weights.
    whitening: Float[np.ndarray, "dim dim"]

    def blocks(self, most: int) -> int:
        return math.ceil(self.size / most)

    def map(self, function: Callable[..., Any], most: int, *each: Any) -> Any:
        """`function(points, weights, *own)` for each block of at most so many nodes, stacked.

        The points have the nodes on their last axis. `each` has a first axis for the blocks.
        """
        length = math.ceil(self.size / self.blocks(most))
        firsts = length * np.arange(self.blocks(most))
        count = len(self.values)
        # The products would overflow in a program of single precision, and their sums do not.
        starts = ((self.first + np.outer(firsts, self.stride)) % count).astype(np.int32)
        steps = (np.outer(self.stride, np.arange(length)) % count).astype(np.int32)

        @jax.checkpoint  # Reverse mode then holds only one block at a time.
        def of_block(block: tuple[Any, ...]) -> Any:
            first, start, *own = block
            places = start[:, None] + steps
            places = jnp.where(places < count, places, places - count)
            return function(*self._nodes(first + jnp.arange(length), places), *own)

        return jax.lax.map(of_block, (firsts, starts, *each))

    def _nodes(self, index: Int[Array, " n"], places: Int[Array, "dim n"]) -> tuple[Array, Array]:
        """Those past the last have no weight, so that all blocks can be equally long."""
        points = jnp.asarray(self.values, dtype()).at[places].get(mode="promise_in_bounds")
        squares = sum(x * x for x in points)  # XLA vectorises this sum, and not `jnp.sum`.
        weights = self.scale * jnp.exp(-self.fading / 2 * squares)
        weights *= jnp.where(index == 0, self.first_share, index < self.size)
        return full_dot(self.whitening, points), weights


@functools.lru_cache(maxsize=16)
def gaussian_lattice(dim: int, count: int, is_even: bool = False) -> GaussianLattice:
    """About `count` nodes, which are exact up to the third moments. More of them reach further.

    They come in pairs ±z, so for an even function it is enough to keep every other one. Those cover
    the whole space, and so serve roughly for any function.
    """
    if dim == 0:
        return GaussianLattice(np.zeros(1), 0, np.zeros(0, int), 1, 0, 1, 1, np.eye(0))
    if dim == 1:
        values = (4 + math.log2(count) / 2) * ((2 * np.arange(count) + 1) / count - 1)
        first = 0
        fading = 1.0
    else:
        count = _prime_from(count)
        # A wider Gaussian is smoother at the faces, but leaves fewer nodes where the weight is.
        width = min(count ** (0.27 / dim), 2.2)
        values = width * ndtri((np.arange(count) + 0.5) / count)
        first = count // 2
        fading = 1 - width**-2
    stride = (1 + is_even) * (_generator(dim, count) if dim > 1 else np.ones(1, int))
    size = math.ceil(count / (1 + is_even))
    first_share = 1 / 2 if is_even and dim > 1 else 1

    points = values[(first + np.outer(stride, np.arange(size))) % count]
    weights = np.exp(-fading / 2 * np.sum(points**2, axis=0))
    weights[0] *= first_share
    scale = float(1 / weights.sum())
    whitening = np.linalg.inv(np.linalg.cholesky(scale * (weights * points) @ points.T))
    return GaussianLattice(values, first, stride, size, fading, first_share, scale, whitening)


def _generator(dim: int, count: int) -> Int[np.ndarray, " dim"]:
    """Each entry is the best beside those before it.

    The cube's faces call for a lattice that suits waves along the axes. Among the best of those, we
    take the one for waves in any direction, since a network's corners lie at any angle.
    """
    powers = _powers_of_a_primitive_root(count)
    x = powers / count
    importance = min(0.5, 3 / dim)  # Of each variable. With more, many would see only their sum.
    of_one_derivative = 1 + importance * 2 * math.pi**2 * (x * x - x + 1 / 6)
    shortlist = _SHORTLIST if dim > 2 else 0  # In a plane, the best for one is good for both.
    chosen = [0]
    for axes in range(2, dim + 1):
        # The best lattice first errs at about three times this frequency.
        frequency = count ** (1 / axes) / 3
        bumps = np.exp(-2 * (math.pi * frequency * np.add.outer([-2, -1, 0, 1], x)) ** 2)
        along_axes = _errors(of_one_derivative, chosen)
        is_good = _is_at_most(along_axes, np.quantile(along_axes, shortlist))
        at_any_angle = _errors(bumps.sum(axis=0), chosen)
        is_best = _is_at_most(at_any_angle, at_any_angle[is_good].min())
        chosen.append(int(np.argmax(is_good & is_best)))
    return powers[chosen]


def _errors(kernel: Float[np.ndarray, " n"], chosen: list[int]) -> Float[np.ndarray, " n"]:
    """Of each candidate for the next entry, up to a constant, if waves count as in this kernel.

    Ordered by the powers of a primitive root, they are one circular convolution (Nuyens and Cools
    2006, "Fast algorithms for component-by-component construction").
    """
    product = np.ones_like(kernel)
    for index in chosen:
        product *= np.roll(kernel, -index)
    return np.fft.irfft(np.fft.rfft(kernel) * np.fft.rfft(product).conj(), len(kernel))


def _is_at_most(errors: Float[np.ndarray, " n"], level: float) -> Bool[np.ndarray, " n"]:
    """Candidates tie by symmetry, and rounding must not choose among them."""
    return errors <= level + 1e-13 * np.abs(errors).max()


def _powers_of_a_primitive_root(prime: int) -> Int[np.ndarray, " n"]:
    order = prime - 1
    divisors = np.flatnonzero(order % np.arange(1, order) == 0) + 1
    root = next(g for g in range(2, prime) if all(pow(g, int(n), prime) != 1 for n in divisors))
    powers = itertools.accumulate(range(order - 1), lambda last, _: last * root % prime, initial=1)
    return np.fromiter(powers, np.int64)


def _prime_from(n: int) -> int:
    return next(p for p in itertools.count(n) if all(p % k for k in range(2, math.isqrt(p) + 1)))
