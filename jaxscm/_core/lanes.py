"""Batching with the batch on the last axis, where a CPU's vector units can reach it.

`vmap` moves the batch to the front, and XLA vectorises only the last axis. In a small network that
axis holds three or six numbers, which leaves most lanes of a vector empty. So the rule here runs a
traced function one operation at a time, and gives each array one more axis at its end.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.extend.core import JaxprEqn
from jaxtyping import Array

from jaxscm._core import tracing
from jaxscm._core.batching import in_one_kernel

_ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "select_n"),
    *("sqrt", "square", "integer_pow", "gt", "lt", "ge", "le", "eq", "ne", "and", "or", "not"),
}
_WEIGHTED_SUM = ((0,), (0,)), ((), ())  # A product over the first axes, with no batch.
_MATRIX_TIMES_VECTOR = ((1,), (0,)), ((), ())
_MOST_UNROLLED = 16  # XLA does not vectorise a sum over an axis, but does one that is written out.


class _Value(NamedTuple):
    array: Array
    has_lanes: bool = False


def in_lanes(function: Callable[..., Any]) -> Callable[..., Any]:
    """`with_lanes_last(function)`, if it is traced for one kernel."""
    return with_lanes_last(function) if in_one_kernel.value else function


def with_lanes_last(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which `vmap` lays out in lanes.

    It must take all its arrays as arguments, and its results must not be differentiated.
    """
    function = jax.jit(function)  # It is traced twice.
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def rule(lanes: int, are_batched: list[Any], *arguments: Any) -> tuple[Any, Any]:
        given = zip(jax.tree.leaves(arguments), jax.tree.leaves(are_batched), strict=True)
        first = jax.tree.map(lambda x, flag: x[0] if flag else x, list(arguments), are_batched)
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*first)
        inputs = [
            _Value(stored(jnp.moveaxis(x, 0, -1)), True) if flag else _Value(x) for x, flag in given
        ]
        results = [
            jnp.moveaxis(stored(_spread(x, lanes)), -1, 0) for x in _run(program, inputs, lanes)
        ]
        all_batched = jax.tree.map(lambda _: True, shapes)
        return jax.tree.unflatten(jax.tree.structure(shapes), results), all_batched

    return wrapped


@jax.custom_jvp
def stored(x: Array) -> Array:
    """x itself, by way of a loop that never runs.

    XLA would merge a transposition or a concatenation with the arithmetic beside it, which then
    runs one number at a time. It ignores a barrier in that, but merges nothing across a loop.
    """
    if not (tracing.is_float(x) and x.ndim > 1 and x.size):
        return x
    return jax.lax.while_loop(lambda x: x.ravel()[0] < -jnp.inf, jnp.negative, x)


stored.defjvps(lambda change, *_: change)


def _run(program: Any, inputs: list[_Value], lanes: int) -> list[_Value]:
    return tracing.evaluate(program, inputs, functools.partial(_apply, lanes), _Value)


def _apply(lanes: int, eqn: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    if not any(x.has_lanes for x in inputs):
        return [_Value(x) for x in tracing.bind(eqn, [x.array for x in inputs])]
    if eqn.primitive.name in {*tracing.CALLS, "custom_jvp_call"}:
        return _run(tracing.body_of(eqn), inputs, lanes)
    if eqn.primitive.name == "while":
        return _looped(eqn, inputs, lanes)
    return [_Value(x, True) for x in _with_lanes(eqn, inputs, lanes)]


def _with_lanes(eqn: JaxprEqn, inputs: list[_Value], lanes: int) -> list[Array]:
    name = eqn.primitive.name
    first = inputs[0].array
    own_shape: Any = getattr(eqn.outvars[0].aval, "shape", ())
    shape = (*own_shape, lanes)
    last = len(own_shape)
    if name in _ELEMENTWISE:
        return tracing.bind(eqn, [jnp.broadcast_to(_spread(x, lanes), shape) for x in inputs])
    if name == "concatenate":
        return tracing.bind(eqn, [_spread(x, lanes) for x in inputs])
    if name == "squeeze" or (name == "reshape" and eqn.params["dimensions"] is None):
        return [first.reshape(shape)]
    if name == "broadcast_in_dim":
        return [jax.lax.broadcast_in_dim(first, shape, (*eqn.params["broadcast_dimensions"], last))]
    if name == "transpose":
        return [first.transpose(*eqn.params["permutation"], last)]
    if name == "reduce_sum":
        return [_summed(first, eqn.params["axes"], shape)]
    if name == "dot_general" and eqn.params["dimension_numbers"] == _WEIGHTED_SUM:
        weights, terms = (_spread(x, lanes) for x in inputs)
        if weights.ndim == 2:
            return [_summed(jnp.expand_dims(weights, range(1, last + 1)) * terms, (0,), shape)]
    if name == "dot_general" and eqn.params["dimension_numbers"] == _MATRIX_TIMES_VECTOR:
        matrix, vector = (_spread(x, lanes) for x in inputs)
        if matrix.ndim == 3 and vector.ndim == 2:
            return [_summed(matrix * vector[None], (1,), shape)]
    if name == "dynamic_update_slice" and not any(x.has_lanes for x in inputs[2:]):
        whole, part = (_spread(x, lanes) for x in inputs[:2])
        places = [x.array for x in inputs[2:]]
        return [jax.lax.dynamic_update_slice(whole, part, [*places, jnp.zeros_like(places[0])])]
    if name == "scan":
        return _scanned(eqn, inputs, lanes)
    # JAX's own rule is right for any operation, and may only cost a transposition.
    axes = [-1 if x.has_lanes else None for x in inputs]
    return jax.vmap(functools.partial(tracing.bind, eqn), (axes,), -1)([x.array for x in inputs])


def _summed(x: Array, axes: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    terms = jnp.moveaxis(x, axes, range(len(axes))).reshape(-1, *shape)
    return functools.reduce(jnp.add, terms) if len(terms) <= _MOST_UNROLLED else x.sum(axes)


def _scanned(eqn: JaxprEqn, inputs: list[_Value], lanes: int) -> list[Array]:
    # The body sees one item of each stack, and so an axis fewer.
    inner = getattr(eqn.params["jaxpr"], "jaxpr", eqn.params["jaxpr"])
    count = _count_alike(eqn.outvars, inner.outvars)
    first_carried = _count_alike(eqn.invars, inner.invars) - count
    constants = inputs[:first_carried]
    initial = [_spread(x, lanes) for x in inputs[first_carried : first_carried + count]]
    stacks = inputs[first_carried + count :]

    def body(carried: list[Array], items: list[Array]) -> tuple[list[Array], list[Array]]:
        given = [*constants, *(_Value(x, True) for x in carried)]
        given += [_Value(x, stack.has_lanes) for x, stack in zip(items, stacks, strict=True)]
        results = [_spread(x, lanes) for x in _run(eqn.params["jaxpr"], given, lanes)]
        return results[:count], results[count:]

    arrays = [x.array for x in stacks]
    last, made = jax.lax.scan(body, initial, arrays, eqn.params["length"], eqn.params["reverse"])
    return [*last, *made]


def _count_alike(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))


def _looped(eqn: JaxprEqn, inputs: list[_Value], lanes: int) -> list[_Value]:
    """For a loop whose count is the same in all lanes, and whose other numbers are floats."""
    test = eqn.params["cond_jaxpr"]
    body = eqn.params["body_jaxpr"]
    for_test = inputs[: eqn.params["cond_nconsts"]]
    for_body = inputs[len(for_test) :][: eqn.params["body_nconsts"]]
    initial = inputs[len(for_test) + len(for_body) :]
    flags = [tracing.is_float(x.array) for x in initial]

    def arrays(values: list[_Value]) -> list[Array]:
        pairs = zip(values, flags, strict=True)
        return [_spread(x, lanes) if flag else x.array for x, flag in pairs]

    def run(program: Any, constants: list[_Value], carried: list[Array]) -> list[_Value]:
        return _run(program, [*constants, *map(_Value, carried, flags)], lanes)

    last = jax.lax.while_loop(
        lambda carried: run(test, for_test, carried)[0].array,
        lambda carried: arrays(run(body, for_body, carried)),
        arrays(initial),
    )
    return [*map(_Value, last, flags)]


def _spread(value: _Value, lanes: int) -> Array:
    if value.has_lanes:
        return value.array
    return jnp.broadcast_to(jnp.expand_dims(value.array, -1), (*jnp.shape(value.array), lanes))
