"""Derivative rules that know nothing of learning."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.flatten_util import ravel_pytree
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from jaxscm._core.internals import has_forward_tangent
from jaxscm._core.precision import full_dot
from jaxscm._core.settings import with_default_settings
from jaxscm._core.waiting import waiting

# Up to this many numbers, forward mode runs faster than reverse mode and compiles in half the time.
FEW = 3

# From a pytree to float arrays, and to anything else that has no derivative.
Function = Callable[[Any], tuple[Any, Any]]


def split_moving(inputs: PyTree, tangents: PyTree) -> tuple[Any, Any]:
    """The leaves that have a tangent in an `eqx.filter_custom_jvp` rule, and the others."""
    moves = jax.tree.map(lambda _, tangent: tangent is not None, inputs, tangents)
    return eqx.partition(inputs, moves)


def no_tangent(tree: PyTree) -> Any:
    return jax.tree.map(lambda _: None, tree)


def in_the_faster_mode(plain: Function, forward: Function, reverse: Function) -> Function:
    """From a function and two forms of it that allow one mode each.

    Only the first derivative by many numbers takes reverse mode. All others take forward mode.
    """
    function = eqx.filter_custom_vjp(lambda inputs: _batched_like(inputs, plain(inputs)))

    @function.def_fwd
    @with_default_settings
    def record(perturbed: PyTree, inputs: PyTree) -> PyTree:
        few = _are_few(perturbed, inputs)
        moving, fixed = eqx.partition(inputs if few else jax.lax.stop_gradient(inputs), perturbed)
        chosen = any_mode if few else reverse
        values, pull_back, rest = jax.vjp(
            lambda moving: chosen(eqx.combine(moving, fixed)), moving, has_aux=True
        )
        if not few:
            values = _with_derivatives_of(lambda inputs: any_mode(inputs)[0], inputs, values)
        return _batched_like(inputs, (values, rest)), (values, pull_back)

    @function.def_bwd
    @with_default_settings
    def replay(recorded: PyTree, cotangents: PyTree, perturbed: PyTree, inputs: PyTree) -> PyTree:
        def pulled_back(given: PyTree) -> PyTree:
            moving, fixed = eqx.partition(given[0], perturbed)
            return jax.vjp(lambda x: any_mode(eqx.combine(x, fixed))[0], moving)[1](given[1])[0]

        values, pull_back = recorded
        filled = jax.tree.map(
            lambda x, given: jnp.zeros_like(x) if given is None else given, values, cotangents[0]
        )
        with waiting("gradient"):
            if _are_few(perturbed, inputs):
                return pull_back(filled)[0]
            gradient = pull_back(jax.lax.stop_gradient(filled))[0]
        return _with_derivatives_of(pulled_back, (inputs, filled), gradient)

    any_mode = in_any_mode(forward)
    return lambda inputs: function(_for_reverse_mode(inputs))


def is_in_forward_mode(tree: PyTree) -> bool:
    """As far as can be seen: `jit`, `vmap` and loops hide it."""
    return any(map(has_forward_tangent, jax.tree.leaves(tree)))


def _are_few(perturbed: PyTree, inputs: PyTree) -> bool:
    return sum(map(jnp.size, jax.tree.leaves(eqx.filter(inputs, perturbed)))) <= FEW


def _with_derivatives_of(function: Callable, inputs: PyTree, value: PyTree) -> PyTree:
    """`value` equals `function(inputs)`, which runs only if it is differentiated."""
    known = eqx.filter_custom_jvp(lambda both: _batched_like(both, both[1]))

    @known.def_jvp
    @with_default_settings
    def rule(primals: PyTree, tangents: PyTree) -> PyTree:
        [both] = primals
        [(changes, _)] = tangents
        moving, fixed = split_moving(both[0], changes)
        change = jax.jvp(lambda x: function(eqx.combine(x, fixed)), [moving], [changes])[1]
        return known(both), change

    return known((inputs, value))


def _refuse_forward_mode(*_: object) -> NoReturn:
    raise ValueError(
        "Forward mode around jit, vmap or a loop needs solve(..., adjoint=diffrax.ForwardMode())."
    )


def _batch_only_transposed(arrays: tuple, axes: tuple) -> tuple:
    if axes[1] is None:  # Many tangents of one value, as in `jacfwd`.
        _refuse_forward_mode()
    return _only_transposed.bind(*arrays), axes[0]


# The identity on a tangent, which is given beside its value. Reverse mode transposes it away, so
# only forward mode ever runs it.
_only_transposed = Primitive("jaxscm_only_transposed")
_only_transposed.def_impl(_refuse_forward_mode)
_only_transposed.def_abstract_eval(lambda tangent, _: tangent)
mlir.register_lowering(_only_transposed, _refuse_forward_mode)
ad.defjvp(_only_transposed, lambda change, _, value: _only_transposed.bind(change, value), None)
ad.primitive_transposes[_only_transposed] = lambda cotangent, *_: [cotangent, None]
batching.primitive_batchers[_only_transposed] = _batch_only_transposed
_for_reverse_mode = eqx.filter_custom_jvp(lambda inputs: inputs)


@_for_reverse_mode.def_jvp
def _mark_tangents(primals: PyTree, tangents: PyTree) -> PyTree:
    [inputs] = primals
    [changes] = tangents
    return inputs, jax.tree.map(_only_transposed.bind, changes, split_moving(inputs, changes)[0])


def in_any_mode(forward: Function) -> Function:
    """Computes the whole Jacobian in forward mode, which any mode can then use, to any order."""
    function = eqx.filter_custom_jvp(lambda inputs: _batched_like(inputs, forward(inputs)))

    @function.def_jvp
    @with_default_settings
    def rule(primals: PyTree, tangents: PyTree) -> PyTree:
        [inputs] = primals
        [changes] = tangents
        (values, jacobian), rest = in_any_mode(_with_jacobian(forward, changes))(inputs)
        flat = ravel_pytree(changes)[0]
        change = jax.tree.map(lambda columns: full_dot(columns, flat), jacobian)
        return _batched_like(inputs, (values, rest)), (change, no_tangent(rest))

    return function


def _batched_like(inputs: PyTree, outputs: PyTree) -> PyTree:
    """The same outputs, which `vmap` now batches on their first axis if it batches any input.

    JAX assumes that `vmap` batches the same outputs of a function and of its derivative rule, and
    gives wrong numbers if it does not. The `where` ties each output to all inputs; XLA removes it.
    """
    either = jnp.any(
        jnp.array([jnp.any(leaf) for leaf in jax.tree.leaves(inputs) if _is_number(leaf)])
    )
    return jax.tree.map(lambda x: jnp.where(either, x, x), outputs)


def _is_number(leaf: Array) -> bool:
    return not jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)


def _with_jacobian(function: Function, changes: PyTree) -> Function:
    moves = jax.tree.map(lambda _: True, changes)

    def both(inputs: PyTree) -> tuple[Any, Any]:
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
    huge, zero = (jnp.where(known, 1, factor) for factor in (jnp.finfo(tangent.dtype).max, 0.0))
    return tangent * huge * huge * zero * huge * huge


def error_unless_zero(code: Array, messages: Sequence[str], values: Any) -> Any:
    """Raise `messages[code]` at run time, also in a program that keeps only the derivatives."""
    one = eqx.branched_error_if(jnp.ones((), int), code != 0, code.astype(int), messages)
    return jax.tree.map(lambda x: x * one.astype(x.dtype), values)
