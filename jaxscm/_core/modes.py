"""Giving a function that watches its slopes (see `tangents.py`) the modes of differentiation.

By a few numbers, the whole Jacobian is computed in forward mode, and each column is watched. By
many, one direction is watched, and a rule of the function's own goes back over that run.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.flatten_util import ravel_pytree
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from jaxscm._core.compiling import Jitted
from jaxscm._core.differentiation import no_tangent, split_moving
from jaxscm._core.inputs import all_concrete, is_traced, is_under_plain_grad
from jaxscm._core.internals import has_forward_tangent
from jaxscm._core.precision import full_dot
from jaxscm._core.settings import with_default_settings
from jaxscm._core.tangents import Watch, Watched, count_numbers, jacobian, probed
from jaxscm._core.waiting import waiting

# Up to this many numbers, forward mode runs faster than reverse mode and compiles in half the time.
FEW = 3

Function = Callable[[Any], tuple[Any, Any]]  # As `Watched`, without the watch.
Replay = Callable[[Any, Any], Any]  # From the inputs and a tape to the same values again.


def _pulled_back(replay: Replay, moving: PyTree, fixed: PyTree, tape: Any, weights: Any) -> PyTree:
    return jax.vjp(lambda x: replay(eqx.combine(x, fixed), tape), moving)[1](weights)[0]


_JACOBIAN = Jitted(jacobian, static=1)
_PROBED = Jitted(probed, static=1)
_PULLED_BACK = Jitted(_pulled_back, static=1)


def _compiled(program: Jitted, function: Callable, *arguments: Any) -> Any:
    """A rule that plain `grad` calls has plain numbers, so its program can be ours alone."""
    if is_traced(arguments):
        return program.inlined(function, *arguments)
    with jax.core.eval_context():
        return program(function, *arguments)


def _compile_both_ways(taped: Watched, replay: Replay, parts: tuple[PyTree, PyTree]) -> None:
    """Under plain `grad`, the way back compiles beside the way forward."""
    if not is_traced(parts):
        with jax.core.eval_context():
            values, (_, tape) = _PROBED.begin_compiling(taped, *parts)
            _PULLED_BACK.begin_compiling(replay, *parts, tape, values)


def wants_jacobian(tree: PyTree) -> bool:
    """Whether `in_any_mode` is known to be the way. `jit`, `vmap` and loops hide that."""
    traced = [*filter(is_traced, jax.tree.leaves(tree))]
    are_few = count_numbers(traced) <= FEW and is_under_plain_grad(traced)
    return are_few or any(map(has_forward_tangent, traced))


def _with_rule(function: Watched, linearized: Callable[[PyTree, PyTree], tuple]) -> Function:
    """`linearized(inputs, changes)` gives the values, their change and the other results."""
    wrapped = eqx.filter_custom_jvp(lambda inputs: _batched_like(inputs, function(inputs, None)))

    @wrapped.def_jvp
    @with_default_settings
    def rule(primals: PyTree, tangents: PyTree) -> PyTree:
        [inputs] = primals
        [changes] = tangents
        values, change, rest = linearized(inputs, changes)
        return _batched_like(inputs, (values, rest)), (change, no_tangent(rest))

    return wrapped


def in_any_mode(function: Watched) -> Function:
    """Computes the whole Jacobian in forward mode, which any mode can then use, to any order."""

    def linearized(inputs: PyTree, changes: PyTree) -> tuple:
        (values, columns), rest = in_any_mode(_with_jacobian(function, changes))(inputs)
        return values, _times(columns, changes), rest

    return _with_rule(function, linearized)


@jax.jit  # Under plain `grad`, each operation would take longer than a short solve.
def _times(columns: PyTree, changes: PyTree) -> PyTree:
    flat = ravel_pytree(changes)[0]
    return jax.tree.map(lambda x: full_dot(x, flat), columns)


def _with_jacobian(function: Watched, changes: PyTree) -> Watched:
    """Only the first derivative is watched."""
    moves = jax.tree.map(lambda _: True, changes)

    def both(inputs: PyTree, _: object) -> tuple[Any, Any]:
        values, columns, rest = _compiled(_JACOBIAN, function, *split_moving(inputs, moves))
        return (values, columns), rest

    return both


def in_forward_mode(function: Watched) -> Function:
    """Like `in_any_mode`, but a slope along one direction of many numbers costs only that one."""

    def linearized(inputs: PyTree, changes: PyTree) -> tuple:
        moving, fixed = split_moving(inputs, changes)

        def run(moving: PyTree) -> tuple[Any, Any]:
            if count_numbers(moving) <= FEW:
                return in_any_mode(function)(eqx.combine(moving, fixed))
            return probed(function, moving, fixed)

        return jax.jvp(run, [moving], [changes], has_aux=True)

    return _with_rule(function, linearized)


def judging_slopes(judge: Callable[[Any, Watch | None], Any]) -> Callable[[Any], Any]:
    """For an error estimate, which has no derivative, but sees a slope wherever one is taken."""

    def without_values(inputs: PyTree, watch: Watch | None) -> tuple[None, Any]:
        return None, judge(inputs, watch)

    def linearized(inputs: PyTree, changes: PyTree) -> tuple:
        parts = split_moving(jax.lax.stop_gradient(inputs), changes)
        return None, None, probed(without_values, *parts)[1]

    return lambda inputs: _with_rule(without_values, linearized)(inputs)[1]


def in_reverse_mode(function: Watched, taped: Watched, replay: Replay, few: int = FEW) -> Function:
    """`taped` is the same function, with a tape for `replay` beside its other results.

    A first derivative by `few` numbers or less, and any higher one, comes from `in_any_mode`.
    """
    any_mode = in_any_mode(function)
    wrapped = eqx.filter_custom_vjp(lambda inputs: _batched_like(inputs, function(inputs, None)))

    def are_few(perturbed: PyTree, inputs: PyTree) -> bool:
        return count_numbers(eqx.filter(inputs, perturbed)) <= few

    def linearized(function: Callable, perturbed: PyTree, inputs: PyTree, **options: Any) -> Any:
        moving, fixed = eqx.partition(inputs, perturbed)
        return jax.vjp(lambda x: function(eqx.combine(x, fixed)), moving, **options)

    @wrapped.def_fwd
    @with_default_settings
    def record(perturbed: PyTree, inputs: PyTree) -> PyTree:
        if are_few(perturbed, inputs):
            values, kept, rest = linearized(any_mode, perturbed, inputs, has_aux=True)
        else:
            parts = eqx.partition(jax.lax.stop_gradient(inputs), perturbed)
            _compile_both_ways(taped, replay, parts)
            values, (rest, kept) = _compiled(_PROBED, taped, *parts)
            values = _with_derivatives_of(lambda inputs: any_mode(inputs)[0], inputs, values)
        return _batched_like(inputs, (values, rest)), (values, kept)

    @wrapped.def_bwd
    @with_default_settings
    def go_back(recorded: PyTree, cotangents: PyTree, perturbed: PyTree, inputs: PyTree) -> PyTree:
        def by_jacobian(given: PyTree) -> PyTree:
            return linearized(lambda x: any_mode(x)[0], perturbed, given[0])[1](given[1])[0]

        values, kept = recorded
        filled = _filled(values, cotangents[0])
        with waiting("gradient"):
            if are_few(perturbed, inputs):
                return kept(filled)[0]
            point, weights = jax.lax.stop_gradient((inputs, filled))
            parts = eqx.partition(point, perturbed)
            gradient = _compiled(_PULLED_BACK, replay, *parts, kept, weights)
        return _with_derivatives_of(by_jacobian, (inputs, filled), gradient)

    return lambda inputs: wrapped(_for_reverse_mode(inputs))


@jax.jit
def _filled(values: PyTree, weights: PyTree) -> PyTree:
    """With zeros for None, and with no weak type."""

    def fill(x: Array, weight: Array | None) -> Array:
        return jnp.zeros(x.shape, x.dtype) if weight is None else weight.astype(x.dtype)

    return jax.tree.map(fill, values, weights)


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


def _batched_like(inputs: PyTree, outputs: PyTree) -> PyTree:
    """The same outputs, which `vmap` now batches on their first axis if it batches any input.

    JAX assumes that `vmap` batches the same outputs of a function and of its derivative rule, and
    gives wrong numbers if it does not. The `where` ties each output to all inputs; XLA removes it.
    """
    traced = filter(is_traced, jax.tree.leaves(inputs))
    if all_concrete([*filter(_is_number, traced)]) is not None:
        return outputs
    either = jnp.any(
        jnp.array([jnp.any(leaf) for leaf in jax.tree.leaves(inputs) if _is_number(leaf)])
    )
    return jax.tree.map(lambda x: jnp.where(either, x, x), outputs)


def _is_number(leaf: Array) -> bool:
    return not jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)
