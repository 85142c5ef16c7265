"""Keeping an implicit step true to the modes that are too small for the error control to see.

A long implicit step damps every mode with a large |hλ|, also one that grows. A run would then stay
on a saddle for ever. So the growth rate λ is measured before each step, and limits its length.

The Cayley transform (τ + J)(τ − J)⁻¹ has the eigenvalues (τ + λ)/(τ − λ), which lie outside the
unit circle just where λ has a positive real part. Its powers show such a λ within a factor of
about ten of τ, so a few shifts τ cover all rates from 1/h to the fastest.

The opposite fault is to make up a seed. A start may have an exact symmetry, such as two equal
units, which the rounding in a linear solve would break. `Ties` prevents that.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxscm._core.precision import Scalar
from jaxscm.flow.base import MOST_DENSE, Y
from jaxscm.flow.jacobians import Jacobian, KrylovJacobian, Resolvent

_SHIFTS = 5
_POWERS = 32
# Over the second half of the powers. Modes that are not orthogonal can fake a smaller gain.
_SURE_GAIN = 10


class Ties(NamedTuple):
    """The entries of y that are equal to the last bit."""

    first: Int[Array, " n"]  # For each entry, one that stands for all that equal it.
    is_zero: Array

    @classmethod
    def of(cls, y: Y) -> "Ties":
        flat = y.ravel()
        if len(flat) <= MOST_DENSE:  # A single kernel cannot sort.
            return cls(jnp.argmax(flat[:, None] == flat, axis=1), y == 0)
        order = jnp.argsort(flat)
        return cls(order[jnp.searchsorted(flat[order], flat)], y == 0)

    def kept_by(self, resolvent: Resolvent) -> Resolvent:
        """Entries that are equal in y and in the right-hand side stay so in the solution."""

        def solve(r: Array) -> Array:
            x = resolvent(r)
            return jnp.where(self._tied(r) == r, self._tied(x), x)

        return solve

    def alike(self, direction: Y) -> Y:
        """A direction with all the symmetry that y has."""
        return jnp.where(self.is_zero, 0, self._tied(direction[None])[0])

    def _tied(self, stack: Array) -> Array:
        return stack.reshape(len(stack), -1)[:, self.first].reshape(stack.shape)


def growth_rate(jacobian: Jacobian, y: Y, slowest: Scalar, ties: Ties | None) -> Scalar:
    """Of the fastest mode that grows, or 0. A rate far below `slowest` may be missed.

    With `ties`, a mode that would break them does not count, since it has no seed.
    """
    start = _generic(y.shape) if ties is None else ties.alike(_generic(y.shape))
    if isinstance(jacobian, KrylovJacobian):
        projection = jacobian.projection(start)
        return growth_rate(projection, projection.transposed[0], slowest, None)
    span = jnp.maximum(jacobian.norm() / slowest, 1)
    shifts = slowest * span ** ((np.arange(_SHIFTS) + 0.5) / _SHIFTS)
    resolvent = jacobian.resolvent(shifts)
    powers = _powers(resolvent if ties is None else ties.kept_by(resolvent), shifts, start)

    gain = jnp.sqrt(powers.sizes[-1] * powers.sizes[-2])
    eigenvalue = jnp.where(powers.has_turned, -gain, gain)
    grows = (powers.sizes[_POWERS // 2 :].prod(axis=0) > _SURE_GAIN) & (gain > 1)
    return jnp.where(grows, shifts * (eigenvalue - 1) / (eigenvalue + 1), 0).max()


class _Powers(NamedTuple):
    sizes: Float[Array, "powers shifts"]  # The factor by which each has lengthened the vector.
    has_turned: Array  # Whether the last has reversed it, for each shift.


def _powers(resolvent: Resolvent, shifts: Float[Array, " shifts"], start: Y) -> _Powers:
    axes = tuple(range(1, start.ndim + 1))

    def transform(vectors: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        images = 2 * jnp.expand_dims(shifts, axes) * resolvent(vectors) - vectors
        sizes = jnp.sqrt(jnp.sum(images * images, axes))
        return images / jnp.expand_dims(sizes, axes), (sizes, jnp.sum(images * vectors, axes) < 0)

    vectors = jnp.stack([start] * len(shifts))
    _, (sizes, turned) = jax.lax.scan(transform, vectors, length=_POWERS)
    return _Powers(sizes, turned[-1])


def _generic(shape: tuple[int, ...]) -> Y:
    return jnp.asarray(np.random.default_rng(0).normal(size=shape), float)
