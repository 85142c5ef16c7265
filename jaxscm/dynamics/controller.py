"""Step-size control that keeps an explicit solver inside its region of stability.

On a plateau and near the learned state, an error-controlled solver lets its step grow until the
fastest mode is on the edge of stability. Q and R still look fine, but that mode then neither
decays nor grows, which ruins gradients and the tail of ε_g.
"""

import functools
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxscm._precision import epsilon

Rows = Float[Array, "K columns"]


@functools.cache
def stable_reach(solver_type: type[diffrax.AbstractSolver]) -> float | None:
    """The largest step × decay rate to allow: 70% of the stability limit. None for no limit."""
    if issubclass(solver_type, diffrax.AbstractImplicitSolver):
        return None
    if not issubclass(solver_type, diffrax.AbstractERK):
        return 0.7 * 2
    tableau = solver_type.tableau
    z = -np.arange(0.01, 30, 0.01)
    stages = [z]
    for row in tableau.a_lower:
        stages.append(z * (1 + row @ stages))
    unstable = np.abs(1 + tableau.b_sol @ stages) > 1
    return -0.7 * float(z[unstable.argmax()])


class StableController(diffrax.AbstractAdaptiveStepSizeController):
    """diffrax's error control, capped by the Jacobian's spectral radius, and stopping a runaway.

    The radius comes from one power iteration per step, since the Jacobian changes slowly.
    """

    rtol: Float[Array, ""]
    atol: Float[Array, ""]
    largest: Float[Array, ""]
    field: Callable[[Any, Rows, Any], Rows] = eqx.field(static=True)
    reach: float | None = eqx.field(static=True)

    @property
    def norm(self) -> Callable[[Any], Array]:
        # The largest entry, not the mean: in a wide network few entries may be moving.
        return lambda y: jnp.abs(y).max()

    @property
    def _error_control(self) -> diffrax.PIDController:
        return diffrax.PIDController(self.rtol, self.atol, norm=self.norm)

    def wrap(self, direction: Any) -> "StableController":
        return self

    def init(
        self, terms: Any, t0: Any, t1: Any, y0: Any, dt0: Any, args: Any, func: Any, error_order: Any
    ) -> tuple[Any, Any]:
        t1, control = self._error_control.init(terms, t0, t1, y0, dt0, args, func, error_order)
        return t1, (control, _generic_direction(y0))

    def adapt_step_size(
        self,
        t0: Any,
        t1: Any,
        y0: Any,
        y1_candidate: Any,
        args: Any,
        y_error: Any,
        error_order: Any,
        controller_state: Any,
    ) -> tuple[Any, Any, Any, Any, Any, diffrax.RESULTS]:
        control, mode = controller_state
        keep, start, end, jumped, control, _ = self._error_control.adapt_step_size(
            t0, t1, y0, y1_candidate, args, y_error, error_order, control
        )
        y = jax.lax.stop_gradient(jnp.where(keep, y1_candidate, y0))
        step = jax.lax.stop_gradient(end - start)
        if self.reach is not None:
            radius, mode = self._power_step(start, y, args, mode)
            step = jnp.minimum(step, self.reach / radius)
        # Divergence is usually exponential growth, which would "succeed" up to 1e308.
        lost = ~(jnp.abs(y).max() <= self.largest) | ~(step > 4 * epsilon() * start + 1e-30)
        result = diffrax.RESULTS.where(
            lost, diffrax.RESULTS.dt_min_reached, diffrax.RESULTS.successful
        )
        return keep, start, start + step, jumped, (control, mode), result

    def _power_step(self, t: Any, y: Rows, args: Any, mode: Rows) -> tuple[Array, Rows]:
        t, args, mode = jax.lax.stop_gradient((t, args, mode))
        _, image = jax.jvp(lambda y: self.field(t, y, args), (y,), (mode,))
        radius = jnp.sqrt(jnp.sum(image * image))
        usable = (radius > 0) & (radius < jnp.inf)
        return jnp.where(usable, radius, 0), jnp.where(usable, image / radius, mode)


def _generic_direction(y: Rows) -> Rows:
    """A unit vector that shares no symmetry with any state."""
    direction = np.random.default_rng(0).uniform(0, 1, y.shape)
    return jnp.asarray(direction / np.linalg.norm(direction), y.dtype)
