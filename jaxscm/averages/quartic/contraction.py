"""Σ_{n ≥ 1} ⟨F_n, A^⊗n G_n⟩: the covariance of functions on two planes with the coupling A.

Both planes are rotated until A is diagonal. Mehler's formula then holds along each axis, and the
sum is Σ_pq F_pq G_pq A_00^p A_11^q. Rotations are orthogonal, so this is stable at any order.
Derivatives come from Price's theorem and not through the rotations, so they hold at R = 0 and at
the learned state.

Arrays are indexed by the degree n = p + q, then by q as [q % 2, q // 2], and last by the pair of
planes.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree
from scipy.special import comb

from jaxscm._core.elementary import powers
from jaxscm._core.precision import FULL, full_dot
from jaxscm._core.settings import with_default_settings
from jaxscm.averages.quartic.planes import align, product

Degrees = Float[Array, "order 2 half items"]
Couplings = Float[Array, "2 2 items"]

_BLOCK = 0.7  # Where a block of degrees begins, over where it ends.


def covariances(
    F: Float[Array, "I order order"], G: Float[Array, "J order order"], A: Float[Array, "I J 2 2"]
) -> Float[Array, "order I J"]:
    """Each degree's term for every F with every G, given by their coefficients [p, q].

    The order must be even.
    """
    first, strengths, second = jax.vmap(align)(A.reshape(-1, 2, 2))
    turned = jax.vmap(lambda U, A, V: product(product(U.T, A), V), out_axes=-1)(
        first, A.reshape(-1, 2, 2), second
    )
    diagonal = np.eye(2)[..., None] * strengths.T + turned - jax.lax.stop_gradient(turned)
    F = _rotated(_polar(F)[..., None], first.reshape(A.shape))
    G = _rotated(_polar(G)[..., None, :], second.reshape(A.shape))
    return _overlap(F, G, diagonal).reshape(-1, *A.shape[:2])


def covariances_on_a_line(
    F: Float[Array, "I order order"],
    G: Float[Array, "J order order"],
    A: Float[Array, "I J 2 2"],
    weights: Float[Array, "I J"],
) -> Float[Array, "order I"]:
    """The same, in a weighted sum over G, where F depends on its first coordinate alone:

    Σ_pq F_{p+q} G_pq √binom(p + q, p) A_00^p A_01^q
    """
    order = F.shape[-1]
    p, q = np.indices((order, order))
    kept = (p + q > 0) & (p + q < order)
    spread = F[:, (p + q) * kept, 0] * (kept * np.sqrt(comb(p + q, p)))
    # Only a trial step or rounding puts a correlation past 1, where its powers would explode.
    fixed = jax.lax.stop_gradient(row := A[:, :, 0])
    row += fixed / jnp.maximum(jnp.linalg.norm(fixed, axis=-1, keepdims=True), 1) - fixed
    # Stored by a loop, as in `_rotated`.
    first, second = jax.lax.map(lambda x: powers(x[..., None], np.arange(order)), row.T.mT)
    terms = (first[..., None] * G * second[..., None, :]).reshape(len(F), len(G), -1)
    terms = jnp.matmul(weights[:, None], terms, precision=FULL)
    terms = terms.reshape(spread.shape) * spread
    return _by_degree(terms).T


def remainder(
    terms: Float[Array, "order I"], F: Float[Array, "I p q"], G: Float[Array, "J p q"]
) -> Float[Array, " I"]:
    """A guess at the degrees that are left out: the last block, continued as a geometric series.

    Each block ends a fixed factor higher than it begins, which suits terms that fall like a power
    and is safe for those that fall faster. The terms may be changing sign. So the ratio comes from
    the bound ‖F_n‖ ‖G_n‖, and the block counts as the largest sum of its last terms, or as half
    of what the block before predicts.
    """
    half = len(terms) // 2  # Degrees count in twos, since symmetry often cancels the odd ones.
    above = np.clip(np.arange(1, half + 1) - half * _BLOCK ** np.array([[2], [1]]), 0, 1)
    blocks = np.repeat([above[0] - above[1], above[1]], 2, axis=1)
    # As products with ones, for the reason given in `_total`.
    squares = [jnp.tensordot(jnp.ones(len(x)), x * x, 1, precision=FULL) for x in (F, G)]
    bound = jnp.sqrt(_by_degree(squares[0]) * _by_degree(squares[1]))
    before, last = full_dot(blocks, bound)
    ratio = jnp.fmin(last / before, _BLOCK)
    ends = np.triu(np.tile(blocks[1], (len(terms), 1)))[::2]
    sums = full_dot(jnp.vstack([ends, blocks[0] * ratio / 2]), terms)
    return sums[jnp.abs(sums).max(axis=1).argmax()] * ratio / (1 - ratio)


def _by_degree(terms: Float[Array, "*items p q"]) -> Float[Array, "*items order"]:
    """The sums over p + q = n."""
    n, p = np.indices(terms.shape[-2:])
    return jnp.sum(terms[..., p, np.maximum(n - p, 0)] * (p <= n), axis=-1)


@functools.lru_cache(maxsize=8)
def _modes(order: int) -> Float[np.ndarray, "order 2 half half"]:
    """For each degree, the functions cos mθ (even q) and sin mθ (odd q), with m = n, n − 2, …

    They are the singular vectors of the generator of rotations, which links even q with odd q.
    """
    modes = np.zeros((order, 2, order // 2, order // 2))
    for n in range(1, order):  # Degree 0 is the product of the means, and is left out.
        q = np.arange(n)
        raising = np.diag(np.sqrt((q + 1) * (n - q)), -1)
        sines, _, cosines = np.linalg.svd((raising - raising.T)[1::2, ::2])
        even, odd = len(cosines), len(sines)
        modes[n, 0, :even, :even] = cosines[::-1].T
        modes[n, 1, :odd, even - odd : even] = sines[:, ::-1]
    return modes


def _by_parity(order: int) -> Int[np.ndarray, "2 half"]:
    return np.arange(order).reshape(-1, 2).T


def _polar(coefficients: Float[Array, "pairs order order"]) -> Float[Array, "order 2 half pairs"]:
    order = coefficients.shape[-1]
    n, q = np.arange(order)[:, None, None], _by_parity(order)
    by_degree = jnp.moveaxis(coefficients, 0, -1)[np.maximum(n - q, 0), q]
    return jnp.matmul(_modes(order).swapaxes(2, 3), by_degree, precision=FULL)


def _rotated(polar: Array, rotations: Float[Array, "I J 2 2"]) -> Degrees:
    """A rotation only shifts the phase of each mode."""
    order, half = len(polar), len(polar) // 2
    m = _by_parity(order)[:, None, :, None, None]
    phase = powers(jax.lax.complex(rotations[..., 0, 0], rotations[..., 1, 0]), m)
    # A loop makes XLA store the phases, which it would otherwise compute anew for each use.
    cos, sin = jax.lax.map(lambda phase: (phase.real, phase.imag), phase)
    polar = polar.reshape(half, 2, *polar.shape[1:])
    swapped = polar[:, :, ::-1] * np.reshape([1.0, -1.0], (2, 1, 1, 1))
    shifted = (polar * cos + swapped * sin).reshape(order, 2, half, -1)
    return jnp.matmul(_modes(order), shifted, precision=FULL)


# The rotations are held fixed, so A is diagonal in value but not in its derivatives. The rules
# below supply those by Price's theorem, which also holds where the rotations are not unique.


@jax.custom_jvp
def _overlap(F: Degrees, G: Degrees, A: Couplings) -> Float[Array, "order items"]:
    by_degree, by_q = _factors(A[0, 0], A[1, 1], len(G))
    return _total(F * G * by_q) * by_degree


@_overlap.defjvp
@with_default_settings
def _overlap_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    (F, G, A), (dF, dG, dA) = primals, tangents
    change = _total(dF * _carried(G, A) + dG * _carried(F, A.swapaxes(0, 1)))
    for i, j in np.ndindex(2, 2):
        change += dA[i, j] * _slid(_overlap(_derivative(F, i), _derivative(G, j), A), 1, 0)
    return _overlap(F, G, A), change


@jax.custom_jvp
def _carried(G: Degrees, A: Couplings) -> Degrees:
    """The coefficients of G's conditional mean on the other plane."""
    return G * _damping(A[0, 0], A[1, 1], len(G))


@_carried.defjvp
@with_default_settings
def _carried_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    (G, A), (dG, dA) = primals, tangents
    change = _carried(dG, A)
    for i, j in np.ndindex(2, 2):
        change += dA[i, j] * _raised(_carried(_derivative(G, j), A), i)
    return _carried(G, A), change


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _damping(larger: Array, smaller: Array, order: int) -> Degrees:
    by_degree, by_q = _factors(larger, smaller, order)
    return by_degree[:, None, None] * by_q


def _factors(larger: Array, smaller: Array, order: int) -> tuple[Array, Array]:
    """larger^p smaller^q, as a factor for each degree and one for each q."""
    bases = jnp.stack([larger, smaller / jnp.where(larger > 0, larger, 1)])
    # Stored by a loop, as in `_rotated`.
    by_degree, by_q = jax.lax.map(lambda x: powers(x, np.arange(order)[:, None]), bases)
    return by_degree, by_q.reshape(order // 2, 2, -1).swapaxes(0, 1)


@_damping.defjvp
def _damping_jvp(*_: object) -> Any:
    # For a third derivative, reverse mode would skip the rules above and give a wrong number.
    raise NotImplementedError("Past the second derivative, the η² term needs jax.jacfwd.")


def _total(terms: Degrees) -> Float[Array, "order items"]:
    """As a product with ones, which is several times faster than XLA's sum."""
    order = len(terms)
    ones = jnp.ones((order, 1, order))
    return jnp.matmul(ones, terms.reshape(order, order, -1), precision=FULL)[:, 0]


def _derivative(G: Degrees, axis: int) -> Degrees:
    """h_p′ = √p h_{p−1}."""
    return _shifted(_roots(len(G), axis) * G, -1, axis)


def _raised(G: Degrees, axis: int) -> Degrees:
    """The transpose of `_derivative`."""
    return _roots(len(G), axis) * _shifted(G, 1, axis)


def _shifted(G: Degrees, by: int, axis: int) -> Degrees:
    """Each entry moved to the next higher or lower p, or q."""
    if axis:  # Even and odd q change places, and one of the two moves along its row.
        even, odd = G[:, :1], G[:, 1:]
        parts = (odd, _slid(even, by, 2)) if by < 0 else (_slid(odd, by, 2), even)
        G = jnp.concatenate(parts, axis=1)
    return _slid(G, by, 0)


def _slid(G: Array, by: int, axis: int) -> Array:
    return jax.lax.pad(G, 0.0, [(by, -by, 0) if n == axis else (0, 0, 0) for n in range(G.ndim)])


def _roots(order: int, axis: int) -> Float[np.ndarray, "order 2 half 1"]:
    n, q = np.broadcast_arrays(np.arange(order)[:, None, None], _by_parity(order))
    return np.sqrt(np.maximum(q if axis else n - q, 0))[..., None]
