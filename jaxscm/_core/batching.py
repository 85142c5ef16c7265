"""Maps that suit the device, and that loop over chunks where memory would run short."""

import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap

from jaxscm._core.precision import FULL

_FEW_TERMS = 2**13  # To store them all costs little.

# True while tracing a program that a CPU will run as one kernel. There a loop costs nothing to
# launch, so some functions take another form. The value is part of jit's cache key.
in_one_kernel = jax.make_user_context(False)


def bounded_vmap(function: Callable[..., Any], elements_per_item: int) -> Callable[..., Any]:
    """Map over the leading axis of all arguments, given the size of one item's temporaries."""
    return in_chunks(jax.vmap(function), elements_per_item)


def in_chunks(batched: Callable[..., Any], elements_per_item: int) -> Callable[..., Any]:
    """The same for a function that takes a leading axis itself."""

    def mapped(*arguments: Any) -> Any:
        items = len(jax.tree.leaves(arguments)[0])
        chunks = math.ceil(items / _items_at_once(elements_per_item))
        if chunks == 1:
            return batched(*arguments)
        # Repeating the last item evens the chunks out, so the function is compiled only once.
        size = math.ceil(items / chunks)
        index = np.minimum(np.arange(chunks * size), items - 1).reshape(chunks, size)
        one_chunk = jax.checkpoint(lambda chunk: batched(*chunk))
        results = jax.lax.map(one_chunk, jax.tree.map(lambda x: x[index], arguments))
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:items], results)

    return mapped


def leading_vmap(
    function: Callable[..., Any], elements_per_item: int, count: Any
) -> Callable[..., Any]:
    """For a function that gives one number. Items from `count` on repeat the result before them."""

    def mapped(*arguments: Any) -> Any:
        items = len(arguments[0])
        size = min(items, _items_at_once(elements_per_item), 32 if on_cpu() else items)

        def chunk(n: Any, results: Any) -> Any:
            taken = (jax.lax.dynamic_slice_in_dim(x, n * size, size) for x in arguments)
            found = jax.vmap(function)(*taken)
            return jax.lax.dynamic_update_slice_in_dim(results, found, n * size, 0)

        results = jax.lax.fori_loop(0, (count + size - 1) // size, chunk, jnp.zeros(items))
        return jnp.where(np.arange(items) < count, results, results[count - 1])

    return mapped


def _items_at_once(elements_per_item: int) -> int:
    """A CPU is fastest within its cache, and a GPU when it is full."""
    return max(1, (2**19 if on_cpu() else 2**24) // elements_per_item)


def looped_vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """A `vmap`, but a loop on a CPU, where XLA then stores the items and vectorises each."""
    if not on_cpu():
        return jax.vmap(function)
    return lambda *arguments: jax.lax.map(lambda item: function(*item), arguments)


def summed_map(function: Callable[..., Any], elements_per_item: int) -> Callable[..., Any]:
    """The sum of `function` over the leading axis of all arguments."""

    def summed(*arguments: Any) -> Any:
        if not on_cpu():
            return bounded_vmap(function, elements_per_item)(*arguments).sum(axis=0)
        # On a CPU, XLA vectorises the body of a loop, but not the terms of a fused sum.
        term = jax.checkpoint(function, prevent_cse=False)
        items = len(arguments[0])
        if items * elements_per_item <= _FEW_TERMS and not in_one_kernel.value:
            # A kernel of its own that adds in place may fall back to one number at a time.
            terms = jax.lax.map(lambda item: term(*item), arguments)
            return jnp.tensordot(jnp.ones(items), terms, 1, precision=FULL)
        zero = jnp.zeros_like(jax.eval_shape(term, *(x[0] for x in arguments)))
        return jax.lax.scan(lambda total, item: (total + term(*item), None), zero, arguments)[0]

    return summed


def in_turn(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, with no derivative. Under `vmap`, a CPU takes one item at a time."""
    arguments = jax.lax.stop_gradient(arguments)
    return sequential_vmap(lambda x: function(*x))(arguments) if on_cpu() else function(*arguments)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def on_cpu() -> bool:
    return platform() == "cpu"


def platform() -> str:
    """Where a program would run now."""
    chosen = default_device()
    return getattr(chosen, "platform", chosen) or jax.default_backend()


def default_device() -> Any:
    """What `jax.default_device` has set in this thread: a device, a platform's name or None."""
    return jax.default_device.value
