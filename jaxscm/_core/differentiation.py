"""Derivative rules that know nothing of learning."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from jaxscm._core.settings import with_default_settings


def split_moving(inputs: PyTree, tangents: PyTree) -> tuple[Any, Any]:
    """The leaves that have a tangent in an `eqx.filter_custom_jvp` rule, and the others."""
    moves = jax.tree.map(lambda _, tangent: tangent is not None, inputs, tangents)
    return eqx.partition(inputs, moves)


def no_tangent(tree: PyTree) -> Any:
    return jax.tree.map(lambda _: None, tree)


def clip_rounding(x: Array, lowest: ArrayLike, highest: ArrayLike) -> Array:
    """Clip a value that only numerical error puts out of range, and keep its derivative."""
    fixed = jax.lax.stop_gradient(x)
    return jnp.clip(fixed, lowest, highest) + (x - fixed)


@jax.custom_jvp
def nan_unless(known: Bool[Array, "..."], x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Like `where(known, x, nan)`, but the derivative of such a NaN is NaN and not zero."""
    return jnp.where(known, x, jnp.nan)


@nan_unless.defjvp
@with_default_settings
def _nan_unless_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    known, x = primals
    return nan_unless(known, x), spoiled_unless(known, tangents[1])


def spoiled_unless(known: Bool[Array, "..."], tangent: Array) -> Array:
    """For a derivative rule: NaN where the derivative is not known, but only if it is used."""
    # A plain factor of NaN would spoil reverse mode also where the entry is unused. This product
    # keeps zero, takes all else to NaN by way of overflow, and reads the same in both directions.
    known = jax.lax.optimization_barrier(known)  # Or XLA would multiply the factors first.
    huge, zero = (jnp.where(known, 1, factor) for factor in (jnp.finfo(tangent.dtype).max, 0.0))
    return tangent * huge * huge * zero * huge * huge


def error_unless_zero(code: Array, messages: Sequence[str], values: Any) -> Any:
    """Raise `messages[code]` at run time, also in a program that keeps only the derivatives."""
    one = eqx.branched_error_if(jnp.ones((), int), code != 0, code.astype(int), messages)
    return jax.tree.map(lambda x: x * one.astype(x.dtype), values)
