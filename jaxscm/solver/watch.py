"""Letting an optimiser learn of a failed solve inside a compiled loss, in place of an error."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxscm._status import Status
from jaxscm.averages.errors import Errors
from jaxscm.averages.methods import Scheme

# Part of jit's cache key, so a watched program is never reused outside its watch.
watching = jax.make_user_context(None)


@dataclasses.dataclass(eq=False)
class Watch:
    """Functions traced in `with watching(watch)` report here whenever they run."""

    earlier: tuple[Errors, ...] = ()  # Of earlier programs. Each solve refines to remove them.
    schemes: list[Scheme] = dataclasses.field(default_factory=list)
    worst: Any = None  # A mutable array: the largest status and errors of any solve that failed.

    def begun(self) -> "Watch":
        """To be called inside the program, which then returns `worst`. No callback is needed."""
        self.worst = jax.new_ref(jnp.zeros(1 + len(Errors._fields)))
        return self

    def attach(self, status: Array, errors: Errors, scheme: Scheme) -> None:
        self.schemes.append(scheme)
        numbers = jax.lax.stop_gradient(jnp.array([status, *errors]))
        failure = _worst(jnp.where(status == Status.SUCCESS, 0, numbers))
        self.worst[...] = jnp.maximum(self.worst[...], failure)


@jax.custom_batching.custom_vmap
def _worst(numbers: Float[Array, " n"]) -> Float[Array, " n"]:
    """The largest over any `vmap`."""
    return numbers


@_worst.def_vmap
def _worst_of_batch(size: int, batched: Any, numbers: Array) -> tuple[Array, bool]:
    return _worst(jnp.nanmax(numbers, axis=0)), False
