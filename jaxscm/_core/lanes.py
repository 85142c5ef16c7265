"""Batching with the batch on the last axis, where a CPU's vector units can reach it.

`vmap` moves the batch to the front, and XLA vectorises only the last axis. In a small network that
axis holds three or six numbers, which leaves most lanes of a vector empty. So the rule here runs a
traced function one operation at a time, and gives each array one more axis at its end.
"""

import functools
from collections.abc import Callable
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
_MOST_UNROLLED = 16  # XLA does not vectorise a sum over an axis, but does one that is written out.


class _Value(NamedTuple):
    array: Array
    has_lanes: bool = False


def in_lanes(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which `vmap` lays out in lanes if it is traced for one kernel.

    It must take all its arrays as arguments, and its results must not be differentiated.
    """
    if not in_one_kernel.value:
        return function
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def rule(lanes: int, are_batched: list[Any], *arguments: Any) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(arguments)
        given = list(zip(leaves, jax.tree.leaves(are_batched), strict=True))
        first = structure.unflatten(x[0] if is_batched else x for x, is_batched in given)
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*first)
        inputs = [_Value(jnp.moveaxis(x, 0, -1), True) if flag else _Value(x) for x, flag in given]
        results = [jnp.moveaxis(_spread(x, lanes), -1, 0) for x in _run(program, inputs, lanes)]
        return jax.tree.structure(shapes).unflatten(results), jax.tree.map(lambda _: True, shapes)

    return wrapped


def _run(program: Any, inputs: list[_Value], lanes: int) -> list[_Value]:
    return tracing.evaluate(program, inputs, functools.partial(_apply, lanes), _Value)


def _apply(lanes: int, eqn: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    if not any(x.has_lanes for x in inputs):
        return [_Value(x) for x in tracing.bind(eqn, [x.array for x in inputs])]
    if eqn.primitive.name in {*tracing.CALLS, "custom_jvp_call"}:
        return _run(tracing.body_of(eqn), inputs, lanes)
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
    if name in ("reshape", "squeeze") and eqn.params.get("dimensions") is None:
        return [first.reshape(shape)]
    if name == "broadcast_in_dim":
        return [jax.lax.broadcast_in_dim(first, shape, (*eqn.params["broadcast_dimensions"], last))]
    if name == "transpose":
        return [first.transpose(*eqn.params["permutation"], last)]
    if name == "reduce_sum":
        return [_summed(first, eqn.params["axes"], shape)]
    if name == "scan":
        return _scanned(eqn, inputs, lanes)
    # JAX's own rule is right for any operation, and may only cost a transposition.
    axes = [-1 if x.has_lanes else None for x in inputs]
    return jax.vmap(functools.partial(tracing.bind, eqn), (axes,), -1)([x.array for x in inputs])


def _summed(x: Array, axes: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    terms = jnp.moveaxis(x, axes, range(len(axes))).reshape(-1, *shape)
    return functools.reduce(jnp.add, terms) if len(terms) <= _MOST_UNROLLED else x.sum(axes)


def _scanned(eqn: JaxprEqn, inputs: list[_Value], lanes: int) -> list[Array]:
    first_carried = eqn.params["num_consts"]
    count = eqn.params["num_carry"]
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


def _spread(value: _Value, lanes: int) -> Array:
    if value.has_lanes:
        return value.array
    return jnp.broadcast_to(jnp.expand_dims(value.array, -1), (*jnp.shape(value.array), lanes))
