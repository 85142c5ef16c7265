"""Giving NaN for a derivative that does not exist, and for no other.

At a cusp or a corner of a function, autodiff follows whichever branch the code takes, and returns a
number that means nothing. So a zero is added to the results, whose own derivative is NaN in just
those directions that cross it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from jaxscm._core.differentiation import spoiled_unless
from jaxscm._core.errors import DerivativeWarning, warn
from jaxscm._core.inputs import all_concrete, concrete, is_traced
from jaxscm._core.internals import in_any_lane
from jaxscm._core.settings import with_default_settings


class Cusp(NamedTuple):
    """Several of one kind. The derivative exists along what keeps each `position` as it is."""

    position: Float[Array, "*n"]
    is_here: Bool[Array, "*n"]
    # From a number for each position to one for each result. By default all count for all.
    spread: Callable[[Array], Array] = jnp.sum


class CuspKind(NamedTuple):
    find: Callable[..., Cusp]
    message: str
    order: int = 1  # Of the lowest derivative that is missing.


Marks = list[tuple[int, Array]]  # Zeros, each with the order of its kind.


def marks(kinds: Sequence[CuspKind], problem: tuple, may_call_host: bool) -> Marks:
    """Of the cusps that `find(*problem)` gives.

    Where a cusp shows only at run time, its warning needs a call to the host.
    """
    if not (kinds and is_traced(problem)):
        return []
    known = all_concrete(problem)
    found = []
    for kind in kinds:
        with jax.ensure_compile_time_eval():
            if known is not None and not _is_met(kind.find, known):
                continue
        position, is_here, spread = kind.find(*problem)
        message = kind.message if may_call_host or known is not None else ""
        found.append((kind.order, spread(_zero_at(kind.order, message, is_here, position))))
    return found


def marked(results: PyTree, marks: Marks) -> PyTree:
    """Each array with the zeros added along its first axes."""

    def add(x: Array) -> Array:
        for order, zeros in marks:
            each = jnp.expand_dims(zeros, range(zeros.ndim, jnp.ndim(x)))
            x += _kept_apart(jnp.broadcast_to(each, jnp.shape(x))) if order == 1 else each
        return x

    return jax.tree.map(add, results) if marks else results


@functools.partial(jax.jit, static_argnums=0)
def _is_met(find: Callable[..., Cusp], problem: tuple) -> Bool[Array, ""]:
    return find(*problem).is_here.any()


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _zero_at(order: int, message: str, is_here: Array, position: Array) -> Array:
    """The `where` makes `vmap` batch it as it does the rule's results. XLA removes it."""
    zeros = jnp.zeros_like(position)
    return jnp.where(is_here & (position > 0), zeros, zeros)


@_zero_at.defjvp
@with_default_settings
def _zero_at_jvp(order: int, message: str, primals: PyTree, tangents: PyTree) -> PyTree:
    is_here, position = primals
    change = jnp.where(is_here, tangents[1], 0)
    if order > 1:
        return _zero_at(order, message, *primals), _zero_at(order - 1, message, *primals) * change
    if message:
        _warn_if(is_here.any(), message)
    return _zero_at(order, "", is_here, position), spoiled_unless(~is_here, change)


@jax.custom_jvp
def _kept_apart(zeros: Array) -> Array:
    return zeros


@_kept_apart.defjvp
@with_default_settings
def _kept_apart_jvp(primals: PyTree, tangents: PyTree) -> PyTree:
    """In reverse mode the weights of two results might cancel, so each becomes NaN by itself."""
    return _kept_apart(*primals), spoiled_unless(jnp.array(False), tangents[0])


def _warn_if(is_met: Bool[Array, ""], message: str) -> None:
    def say(*_: Any) -> None:
        warn(message, DerivativeWarning)

    known = concrete(is_met)
    if known is None:
        jax.lax.cond(in_any_lane(is_met), lambda: jax.debug.callback(say), lambda: None)
    elif known:
        say()
