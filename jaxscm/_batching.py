"""A `vmap` that falls back to a loop over chunks when it would need too much memory."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def bounded_vmap(function: Callable[..., Any], elements_per_item: int) -> Callable[..., Any]:
    """Map over the leading axis of all arguments, given the size of one item's temporaries."""
    return in_chunks(jax.vmap(function), elements_per_item)


def in_chunks(batched: Callable[..., Any], elements_per_item: int) -> Callable[..., Any]:
    """The same for a function that takes a leading axis itself."""
    # A CPU is fastest within its cache, and a GPU when it is full.
    budget = 2**19 if jax.default_backend() == "cpu" else 2**24

    def mapped(*arguments: Any) -> Any:
        items = len(jax.tree.leaves(arguments)[0])
        chunks = math.ceil(items / max(1, budget // elements_per_item))
        if chunks == 1:
            return batched(*arguments)
        # Repeating the last item evens the chunks out, so the function is compiled only once.
        size = math.ceil(items / chunks)
        index = np.minimum(np.arange(chunks * size), items - 1).reshape(chunks, size)
        one_chunk = jax.checkpoint(lambda chunk: batched(*chunk))
        results = jax.lax.map(one_chunk, jax.tree.map(lambda x: x[index], arguments))
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:items], results)

    return mapped
