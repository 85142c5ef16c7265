"""Nodes and weights for averages over several standard normal variables.

The nodes are a rank-1 lattice: the multiples of one vector, modulo the unit cube. That is exact for
nearly all slow waves, so it converges fast for a periodic function. The inverse distribution
function of a wider Gaussian takes the cube to the whole space. The weights then fade smoothly
towards the cube's faces, which makes the integrand periodic.

A corner of the integrand slows the convergence to about one over the number of nodes.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import ndtri

_SHORTLIST = 0.02  # The part of all candidates for an entry that are good along the axes.


class Nodes(NamedTuple):
    points: Float[np.ndarray, "n dim"]
    weights: Float[np.ndarray, " n"]


@functools.lru_cache(maxsize=16)
def gaussian_lattice(dim: int, count: int, is_even: bool = False) -> Nodes:
    """About `count` nodes, which are exact up to the third moments. More of them reach further.

    They come in pairs ±z, so for an even function it is enough to keep one of each.
    """
    if dim == 0:
        return Nodes(np.zeros((1, 0)), np.ones(1))
    points, weights = _half_grid(count) if dim == 1 else _half_lattice(dim, _prime_from(count))
    weights = weights / weights.sum()
    root = np.linalg.cholesky((weights * points.T) @ points)
    points = np.linalg.solve(root, points.T).T
    if is_even:
        return Nodes(points, weights)
    return Nodes(np.vstack([points, -points]), np.tile(weights / 2, 2))


def _half_grid(count: int) -> Nodes:
    """Every other node. They cover the whole line, and so serve roughly for any function."""
    reach = 4 + math.log2(count) / 2
    points = reach * ((2 * np.arange(0, count, 2) + 1) / count - 1)
    return Nodes(points[:, None], np.exp(-0.5 * points**2))


def _half_lattice(dim: int, count: int) -> Nodes:
    multiples = np.outer(np.arange(0, count, 2), _generator(dim, count))
    in_cube = ((multiples + count // 2) % count + 0.5) / count
    # A wider Gaussian is smoother at the faces, but leaves fewer nodes where the weight is.
    width = min(count ** (0.27 / dim), 2.2)
    points = width * ndtri(in_cube)
    weights = np.exp(-0.5 * (1 - width**-2) * np.sum(points**2, axis=1))
    weights[0] /= 2  # The origin is its own mirror image.
    matters = weights > 1e-10 / count * weights.mean()
    return Nodes(points[matters], weights[matters])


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
