"""Derivative rules that know nothing of learning."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from jaxscm._precision import full_dot

# Up to this many numbers, forward mode runs faster than reverse mode and compiles in half the time.
FEW = 3

# From a pytree to float arrays, and to anything else that has no derivative.
Function = Callable[[Any], tuple[Any, Any]]


def split_moving(inputs: Any, tangents: Any) -> tuple[Any, Any]:
    """The leaves that have a tangent in an `eqx.filter_custom_jvp` rule, and the others."""
    moves = jax.tree.map(lambda _, tangent: tangent is not None, inputs, tangents)
    return eqx.partition(inputs, moves)


def no_tangent(tree: Any) -> Any:
    return jax.tree.map(lambda _: None, tree)


def in_either_mode(forward: Function, reverse: Function | None = None) -> Function:
    """One function from two forms of it, each of which allows one mode of differentiation.

    For a few numbers, the whole Jacobian is computed in forward mode. Any mode can then use it.
    """
    function = eqx.filter_custom_jvp(lambda inputs: forward(inputs))

    @function.def_jvp
    def rule(primals: Any, tangents: Any) -> Any:
        [inputs], [changes] = primals, tangents
        flat = ravel_pytree(changes)[0]
        if reverse is not None and len(flat) > FEW:
            moving, fixed = split_moving(inputs, changes)
            values, change, rest = jax.jvp(
                lambda moving: reverse(eqx.combine(moving, fixed)), [moving], [changes], True
            )
        else:
            (values, jacobian), rest = in_either_mode(_with_jacobian(forward, changes))(inputs)
            change = jax.tree.map(lambda columns: full_dot(columns, flat), jacobian)
        return (values, rest), (change, no_tangent(rest))

    return function


def _with_jacobian(function: Function, changes: Any) -> Function:
    moves = jax.tree.map(lambda _: True, changes)

    def both(inputs: Any) -> tuple[Any, Any]:
        moving, fixed = split_moving(inputs, moves)
        flat, unravel = ravel_pytree(moving)

        def along(direction: Array) -> Any:
            return jax.jvp(
                lambda flat: function(eqx.combine(unravel(flat), fixed)), [flat], [direction], True
            )

        if len(flat) == 1:  # Batching the solver's loops is slow to trace.
            values, column, rest = along(jnp.ones_like(flat))
            return (values, jax.tree.map(lambda x: x[..., None], column)), rest
        values, jacobian, rest = jax.vmap(along, out_axes=(None, -1, None))(jnp.eye(len(flat)))
        return (values, jacobian), rest

    return both


@jax.custom_jvp
def nan_unless(known: Bool[Array, "..."], x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Like `where(known, x, nan)`, but the derivative of such a NaN is NaN and not zero."""
    return jnp.where(known, x, jnp.nan)


@nan_unless.defjvp
def _nan_unless_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    known, x = primals
    # A plain factor of NaN would spoil reverse mode also where the entry is unused. This product
    # keeps zero, takes all else to NaN by way of overflow, and reads the same in both directions.
    huge, zero = (jnp.where(known, 1, factor) for factor in (jnp.finfo(x.dtype).max, 0.0))
    return nan_unless(known, x), tangents[1] * huge * huge * zero * huge * huge


def error_unless_zero(code: Array, messages: Sequence[str], values: Any) -> Any:
    """Raise `messages[code]` at run time, also in a program that keeps only the derivatives."""
    one = eqx.branched_error_if(jnp.ones((), int), code != 0, code.astype(int), messages)
    return jax.tree.map(lambda x: x * one.astype(x.dtype), values)
