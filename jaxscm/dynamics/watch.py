"""Letting an optimiser hear of a failed solve inside a compiled loss, in place of an error."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxscm.averages.refinement import Shortfall
from jaxscm.dynamics.curve import Settings, Status
from jaxscm.dynamics.integration import Outcome

# Part of jit's cache key, so a watched program is never reused outside its watch.
watching = jax.make_user_context(None)


class Failure(NamedTuple):
    status: Status
    shortfall: Shortfall


@dataclasses.dataclass(eq=False)
class Watch:
    """Functions traced in `with watching(watch)` report here whenever they run."""

    lacked: tuple[Shortfall, ...] = ()  # By earlier programs. Each solve makes up for it.
    settings: list[Settings] = dataclasses.field(default_factory=list)
    _failures: list[Failure] = dataclasses.field(default_factory=list)

    def attach(self, outcome: Outcome, settings: Settings, promise: float) -> None:
        def hear(numbers: Array) -> None:
            status, error, pairs, eta_term, variance = np.asarray(numbers).tolist()
            if status != Status.SUCCESS:
                lacks = Shortfall.of(error, pairs, eta_term, promise, variance)
                self._failures.append(Failure(Status(int(status)), lacks))

        self.settings.append(settings)
        numbers = jnp.array([outcome.results["status"], *outcome.errors, outcome.largest_variance])
        jax.debug.callback(hear, _worst(jax.lax.stop_gradient(numbers)))

    def take_failure(self) -> Failure | None:
        """The worst since the last call."""
        jax.effects_barrier()
        failures, self._failures = self._failures, []
        return max(failures, key=lambda failure: failure.status, default=None)


@jax.custom_batching.custom_vmap
def _worst(numbers: Float[Array, " n"]) -> Float[Array, " n"]:
    """The largest over any `vmap`, which would otherwise compile one callback per item."""
    return numbers


@_worst.def_vmap
def _worst_of_batch(size: int, batched: Any, numbers: Array) -> tuple[Array, bool]:
    return _worst(jnp.nanmax(numbers, axis=0)), False
