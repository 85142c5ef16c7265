"""Letting a computation see its own slopes, so that it can keep them accurate.

Autodiff differentiates what was computed, with every adaptive choice made for the values alone.
A function that runs in forward mode under `along` is given a `Watch`, which turns the tangent of
any array into a plain value. Its steps and its error estimates can then answer to the slopes too.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.flatten_util import ravel_pytree
from jax.interpreters import ad, batching
from jaxtyping import Array, Float, PyTree

from jaxscm._core.precision import Scalar

SLOPE_MARGIN = 10  # A slope's relative promise over the absolute one of its value.
LEAST_SLOPE = 1e-3  # A smaller slope is as accurate as one of this size.

_DIRECTIONS = "jaxscm_directions"

# Only forward mode can run it. Its second argument always has a tangent, so the rule always acts.
_tangent = Primitive("jaxscm_tangent")
_tangent.def_abstract_eval(lambda x, _: x)
batching.primitive_batchers[_tangent] = lambda arrays, axes: (_tangent.bind(*arrays), axes[0])


def _tangent_as_value(_: tuple, tangents: tuple) -> tuple[Array, ad.Zero]:
    value = ad.instantiate_zeros(tangents[0])
    return value, ad.Zero(jax.typeof(value))


ad.primitive_jvps[_tangent] = _tangent_as_value


class Watch(eqx.Module):
    """Each direction sees its own tangents. Whatever all share must come from `worst`."""

    marker: Scalar  # Zero, with the tangent 1 in every direction.
    has_many: bool = eqx.field(static=True)

    def tangent(self, tree: PyTree) -> PyTree:
        """Zero where it is not finite: such a slope shows its own fault, and must stop no other."""

        def seen(x: Array) -> Array:
            change = jax.lax.stop_gradient(_tangent.bind(x, self.marker))
            return jnp.where(jnp.isfinite(change), change, 0)

        return jax.tree.map(seen, tree)

    def worst(self, x: Array) -> Array:
        """The largest over all directions."""
        x = jax.lax.stop_gradient(x)
        return jax.lax.pmax(x, _DIRECTIONS) if self.has_many else x

    def as_tangent(self, x: Scalar) -> Scalar:
        """Zero, whose slope is x. That takes a number for each direction to whoever asked."""
        return _scaled_tangent(self.marker, jax.lax.stop_gradient(x))


@jax.custom_jvp
def _scaled_tangent(marker: Scalar, factor: Scalar) -> Scalar:
    """Unlike a product, its value is the same array in all directions."""
    return marker


_scaled_tangent.defjvps(lambda change, _, marker, factor: change * factor, None)


# From a pytree to float arrays, and to anything else that has no derivative. The watch is None
# where nothing is differentiated.
Watched = Callable[[Any, Watch | None], tuple[Any, Any]]


def along(
    function: Watched, moving: PyTree, fixed: PyTree, directions: Float[Any, "directions numbers"]
) -> tuple[Any, Any, Any]:
    """The values, their slopes with the directions on the last axis, and the other results."""
    flat, unravel = ravel_pytree(moving)
    has_many = len(directions) > 1

    def watched(flat: Array, marker: Scalar) -> tuple[Any, Any]:
        return function(eqx.combine(unravel(flat), fixed), Watch(marker, has_many))

    def one(direction: Array) -> Any:
        return jax.jvp(watched, [flat, jnp.zeros(())], [direction, jnp.ones(())], has_aux=True)

    directions = jnp.asarray(directions, flat.dtype)
    if has_many:
        return jax.vmap(one, out_axes=(None, -1, None), axis_name=_DIRECTIONS)(directions)
    values, slopes, others = one(directions[0])  # Batching a solver's loops is slow to trace.
    return values, jax.tree.map(lambda x: x[..., None], slopes), others


def jacobian(function: Watched, moving: PyTree, fixed: PyTree) -> tuple[Any, Any, Any]:
    """`along` each of the moving numbers."""
    return along(function, moving, fixed, jnp.eye(count_numbers(moving)))


def probed(function: Watched, moving: PyTree, fixed: PyTree) -> tuple[Any, Any]:
    """The results of a run in which one direction stands for all, at a cost that does not grow."""
    values, _, others = along(function, moving, fixed, probe(count_numbers(moving))[None])
    return values, others


def probe(size: int) -> Float[np.ndarray, " size"]:
    """A direction that shares no symmetry with any problem, and leaves no number out."""
    generator = np.random.default_rng(0)
    return generator.choice([-1, 1], size) * generator.uniform(0.5, 1.5, size)


def count_numbers(tree: PyTree) -> int:
    return sum(map(jnp.size, jax.tree.leaves(tree)))
