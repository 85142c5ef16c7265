"""Letting an optimiser learn of a failed solve inside a compiled loss, in place of an error.

A user's loss returns one number, so the status of each solve in it has no way out. While the loss
is traced, `active_log` therefore holds a mutable array. Each solve writes its status and its errors
there, and the compiled program returns the array beside the loss.
"""

import copy
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxscm._core.errors import Status
from jaxscm.averages import Errors, Scheme

# Part of jit's cache key, so a program that writes to one log is never reused with another.
active_log = jax.make_user_context(None)
_NUMBERS = 1 + len(Errors._fields)


@dataclasses.dataclass(eq=False)
class FailureLog:
    """Functions traced in `with active_log(log)` report here whenever they run."""

    earlier: tuple[Errors, ...] = ()  # Of earlier programs. Each solve refines to remove them.
    is_strict: bool = False  # Whether each solve is to be finer than it was asked to be.
    schemes: list[Scheme] = dataclasses.field(default_factory=list)
    worst: Any = None  # A mutable array: the largest status and errors of any solve that failed.
    by_callback: list[np.ndarray] = dataclasses.field(default_factory=list)  # Or those, instead.

    def begun(self, uses_callback: bool) -> "FailureLog":
        """To be called inside the program, which then returns `ended()`."""
        self.worst = None if uses_callback else jax.new_ref(jnp.zeros(_NUMBERS))
        return copy.copy(self)  # A new key for jit's cache. The lists are shared.

    def ended(self) -> Float[Array, " n"]:
        return jnp.zeros(_NUMBERS) if self.worst is None else self.worst[...]

    def attach(self, status: Array, errors: Errors, scheme: Scheme) -> None:
        # A term that calls the host has another digest at every trace, which is no refinement.
        self.schemes.append(dataclasses.replace(scheme, terms=""))
        # A rough slope is no fault of the point, so it shows in the errors alone.
        is_usable = (status == Status.INACCURATE) & errors.spoil_only_slopes(scheme.promise)
        numbers = jax.lax.stop_gradient(jnp.array([jnp.where(is_usable, 0, status), *errors]))
        failure = jnp.where(status == Status.SUCCESS, 0, numbers)
        if self.worst is None:
            jax.debug.callback(self.by_callback.append, failure)
        else:
            self._record(failure)

    def _record(self, failure: Float[Array, " n"]) -> None:
        """JAX refuses to write to the array under `vmap`. A batching rule runs outside of it."""
        identity = jax.custom_batching.custom_vmap(lambda x: x)
        is_batched = False

        @identity.def_vmap
        def record_worst(size: int, batched: Any, batch: Array) -> tuple[Array, bool]:
            nonlocal is_batched
            is_batched = True
            self._record(jnp.nanmax(batch, axis=0))
            return batch, True

        identity(failure)
        if not is_batched:
            self.worst[...] = jnp.maximum(self.worst[...], failure)

    def outcome(self, ended: Float[Array, " n"]) -> tuple[Status, Errors]:
        """Of the run that returned `ended`."""
        jax.effects_barrier()
        code, *causes = np.nanmax([np.asarray(ended), *self.by_callback], axis=0).tolist()
        self.by_callback.clear()
        return Status(int(code)), Errors(*causes)
