"""Marking a curve's derivatives that do not exist."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxscm._core.cusps import Cusp, CuspKind, marked, marks
from jaxscm._core.precision import Scalar
from jaxscm.model import Scenario, State, cusps
from jaxscm.model.cusps import Times
from jaxscm.solver.integration import Trajectory

_GRAZING = CuspKind(
    lambda time, is_grazing: Cusp(time, is_grazing),
    "ε_g barely reaches `until`, so the time at which it does may jump. The derivatives of `final` "
    "are NaN; choose a higher target.",
)


def with_cusps(
    trajectory: Trajectory, scenario: Scenario, start: State, times: Times, may_call_host: bool
) -> Trajectory:
    over_time, final = trajectory.over_time, trajectory.final
    if kinds := cusps.of_curve(scenario):
        all_times = _with_the_end(times, trajectory.end)
        found = marks(kinds, (scenario, start, all_times), may_call_host)
        found = [(order, jnp.broadcast_to(x, all_times.shape)) for order, x in found]
        over_time = marked(over_time, [(order, x[:-1]) for order, x in found])
        final = marked(final, [(order, x[-1]) for order, x in found])
    is_grazing: Bool[Array, ""] | None = trajectory.is_grazing
    if is_grazing is not None:
        final = marked(final, marks([_GRAZING], (final["alpha"], is_grazing), may_call_host))
    return trajectory._replace(over_time=over_time, final=final)


@jax.jit
def _with_the_end(times: Times, end: Scalar) -> Times:
    return jnp.append(times, jnp.where(end == times[-1], times[-1], jax.lax.stop_gradient(end)))
