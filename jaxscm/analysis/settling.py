"""Where a specialised student settles if no symmetry can be assumed, from the full equations."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxscm._core.errors import RUNAWAY, Status
from jaxscm._core.inputs import concrete
from jaxscm.analysis.attraction import repels
from jaxscm.analysis.iteration import Iteration, descend, relax
from jaxscm.analysis.points import STEPS, as_system
from jaxscm.analysis.roots import Settled, failed_if, settle
from jaxscm.analysis.specialized import end_of_run, specialized_start
from jaxscm.averages import largest_variance
from jaxscm.model import Scenario, State
from jaxscm.model.schemes import as_request

RELAXING_STEPS = 1000


def attractor(
    scenario: Scenario, K: int, trains_v: object, accuracy: dict[str, Any]
) -> tuple[Settled, State]:
    """`accuracy` holds the options of the averages."""
    system, valid = as_system(scenario, specialized_start(scenario, K), trains_v)
    system.unknowns.require_free_units()
    scenario, start = system.scenario, system.start
    request = as_request(scenario, start, **accuracy)

    def from_guess(iterate: Iteration, guess: State, steps: int) -> tuple[Settled, Any]:
        variance = largest_variance(guess.Q, scenario.T)
        settled, _ = settle(iterate, system, guess, request, variance, steps, valid)
        return settled, repels(*jax.lax.stop_gradient((system, settled)))

    if len(scenario.T) >= K and system.unknowns.coordinates.fields == ("Q", "R"):
        settled, is_saddle = from_guess(relax, start, RELAXING_STEPS)
    else:
        # A run is cheaper than `relax` for many unknowns. Spare units fade or merge ever more
        # slowly, and a root finder takes that last part best.
        end = end_of_run(scenario, start, **accuracy)
        settled, is_saddle = from_guess(descend, end, STEPS)
        settled = failed_if(~(end.Q.max() < RUNAWAY / 10), Status.DIVERGED, settled)
        if concrete(is_saddle | (settled.status == Status.MAX_STEPS)):
            settled, is_saddle = from_guess(relax, end, RELAXING_STEPS)
    settled = failed_if(jnp.asarray(is_saddle), Status.MAX_STEPS, settled)
    return settled, system.unpack(settled.z)
