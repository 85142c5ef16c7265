"""Letting an optimiser learn of a failed solve inside a compiled loss, in place of an error."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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
    _failures: list[tuple[Status, Errors]] = dataclasses.field(default_factory=list)

    def attach(self, status: Array, errors: Errors, scheme: Scheme) -> None:
        def record(numbers: Array) -> None:
            code, *rest = np.asarray(numbers).tolist()
            if code != Status.SUCCESS:
                self._failures.append((Status(int(code)), Errors(*rest)))

        self.schemes.append(scheme)
        jax.debug.callback(record, _worst(jax.lax.stop_gradient(jnp.array([status, *errors]))))

    def take_failure(self) -> tuple[Status, Errors] | None:
        """The worst since the last call."""
        jax.effects_barrier()
        failures, self._failures = self._failures, []
        return max(failures, key=lambda failure: failure[0], default=None)


@jax.custom_batching.custom_vmap
def _worst(numbers: Float[Array, " n"]) -> Float[Array, " n"]:
    """The largest over any `vmap`, which would otherwise compile one callback per item."""
    return numbers


@_worst.def_vmap
def _worst_of_batch(size: int, batched: Any, numbers: Array) -> tuple[Array, bool]:
    return _worst(jnp.nanmax(numbers, axis=0)), False
