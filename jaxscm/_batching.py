"""A `vmap` that falls back to a loop over chunks when it would need too much memory."""

from collections.abc import Callable
from typing import Any

import jax

_ELEMENTS_AT_ONCE = 2**22


def bounded_vmap(function: Callable[..., Any], elements_per_item: int) -> Callable[..., Any]:
    """Map over the leading axis of all arguments, given the size of one item's temporaries."""

    def mapped(*arguments: Any) -> Any:
        items = len(jax.tree.leaves(arguments)[0])
        at_once = max(1, _ELEMENTS_AT_ONCE // elements_per_item)
        if items <= at_once:
            return jax.vmap(function)(*arguments)
        one_item = jax.checkpoint(lambda item: function(*item))
        return jax.lax.map(one_item, arguments, batch_size=at_once)

    return mapped
