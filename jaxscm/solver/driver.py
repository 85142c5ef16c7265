"""Running the compiled core from Python, so that everyday changes compile nothing.

The output times are padded to one of a few lengths, and the activations are swapped for tables.
An eager run goes in slices of about a second, between which it reports and hears Ctrl-C.
"""

import functools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxscm._compiling import Jitted
from jaxscm._inputs import is_top_level, is_traced
from jaxscm._precision import dtype
from jaxscm._status import Status
from jaxscm._types import Scalar
from jaxscm.averages.errors import Errors
from jaxscm.averages.methods import Scheme
from jaxscm.dynamics.scenario import Scenario
from jaxscm.dynamics.state import State
from jaxscm.dynamics.validation import with_tables
from jaxscm.solver.integration import OVER_TIME, fits_one_kernel, integrate
from jaxscm.solver.loop import Resumption, state_size
from jaxscm.solver.options import Plan

# Fewer numbers than this cost nothing to pad, and more than that cost too much.
_FREE_NUMBERS, _MOST_PADDED_NUMBERS = 2**13, 2**22
_SECONDS_PER_SLICE = 1.0
_WORK_OF_FIRST_SLICE = 2**26

_PROGRAMS = {one_kernel: Jitted(integrate, one_kernel=one_kernel) for one_kernel in (False, True)}


def padded(alpha: np.ndarray, numbers: int, least: int = 1) -> np.ndarray:
    """The last time repeated, up to a power of two. Each time has so many `numbers`."""
    room = 1 << (max(len(alpha), least) - 1).bit_length()
    if room * numbers > _MOST_PADDED_NUMBERS:
        return alpha
    return np.append(alpha, np.full(room - len(alpha), alpha[-1]))


def run(
    plan: Plan,
    scheme: Scheme,
    scenario: Scenario,
    start: State,
    alpha: Any,
    until: Scalar | None,
    valid: Any,
    report: Callable[[float], None],
) -> tuple[dict[str, Any], Errors]:
    """As `integrate`. `report` gets each α that an eager run has reached."""
    scenario, numbers = with_tables(scenario, scheme), start.Q.size + start.R.size
    count, eager = len(alpha), is_top_level()
    if not is_traced(alpha):
        alpha = padded(np.asarray(alpha), numbers, _FREE_NUMBERS // numbers if eager else 1)
    problem = scenario, start, alpha, until
    if not eager:
        results, errors = _PROGRAMS[False](plan, scheme, *problem, valid)
        return results | {name: results[name][:count] for name in OVER_TIME}, errors

    # An eager call cannot be differentiated, whatever its adjoint.
    plan = replace(plan, adjoint=None, progress=False)
    program = _PROGRAMS[fits_one_kernel(plan, scheme, *problem)]
    K, M = start.R.shape
    work = scheme.sizes(scenario.student, scenario.teacher, K, M)[1] + 20 * numbers + 1000
    taken, steps = 0, max(_WORK_OF_FIRST_SLICE // work, 2)
    state = _zeros(state_size(len(alpha), numbers + K), dtype())
    while True:
        began, limit = time.perf_counter(), min(taken + steps, plan.max_steps)
        results, errors = program(plan, scheme, *problem, valid, Resumption(taken, limit, state))
        state, status = results.pop("paused"), np.asarray(results["status"])
        if status != Status.MAX_STEPS or limit == plan.max_steps:
            break
        report(float(results["final"].alpha))
        if taken:  # The first slice may have waited for the compiler.
            steps = int(steps * min(_SECONDS_PER_SLICE / (time.perf_counter() - began), 4)) + 1
        taken = limit
    # Cut by NumPy, since JAX would compile a program for each length.
    cut = {name: np.asarray(results[name])[:count] for name in OVER_TIME}
    device = results["status"].sharding if results["status"].committed else None
    return results | jax.device_put(cut, device), errors


@functools.lru_cache(maxsize=4)
def _zeros(size: int, kind: np.dtype) -> np.ndarray:
    return np.zeros(size, kind)
