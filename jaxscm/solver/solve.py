"""`solve`: convert, validate, integrate, and refine until the averages are accurate."""

import functools
from dataclasses import replace
from typing import Any

import diffrax
import jax

from jaxscm._inputs import all_of, as_flag, concrete, is_top_level
from jaxscm._modules import assemble
from jaxscm._status import Status
from jaxscm.averages import accuracy
from jaxscm.averages.errors import Errors
from jaxscm.averages.methods import Scheme
from jaxscm.averages.quartic.choice import Method
from jaxscm.averages.refinement import refine
from jaxscm.dynamics.scenario import Scenario
from jaxscm.dynamics.seeds import warn_of_lost_seed
from jaxscm.dynamics.state import State
from jaxscm.dynamics.validation import (
    as_error_level,
    as_request,
    as_times,
    check_problem,
    check_schedule,
    scheme_for_curve,
)
from jaxscm.solver.curve import Curve
from jaxscm.solver.integration import fits_one_kernel, integrate, integrate_in_one_kernel
from jaxscm.solver.options import MAX_STEPS, as_plan
from jaxscm.solver.reporting import report
from jaxscm.solver.watch import watching


def solve(
    scenario: Scenario,
    start: State,
    alpha: Any,
    *,
    order: int | None = None,
    method: Method | str | None = None,
    resolution: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_steps: int = MAX_STEPS,
    until: Any = None,
    throw: bool = True,
    progress: bool = False,
    solver: diffrax.AbstractSolver | None = None,
    adjoint: diffrax.AbstractAdjoint | None = None,
) -> Curve:
    """Integrate the learning dynamics from `start`. Works under `jit`, `vmap` and `grad`.

    Args:
        scenario: the learning problem.
        start: the first state, at the time `start.alpha`.
        alpha: the output times, ascending, in examples per input dimension.
        order: use exactly this many terms of the Hermite series, as the 2024 paper does. By
            default each pair of activations gets the most accurate fast method.
        method: how the η² term is computed. See `jaxscm.methods`; `curve.method` shows
            which was chosen. `PairSeries(tolerance=1e-6)` asks for more than the default 1e-4.
        resolution: fixes how finely the averages are computed. By default an eager call raises
            it until the curve is accurate, which a call under `jit` or `vmap` cannot do.
        rtol, atol: the integrator's tolerances: 1e-9 and rtol/100. Where the η² term has no
            closed form, rtol is a thousandth of its tolerance, and at most 1e-6. In float32, 1e-5.
        max_steps: the most steps to try.
        until: stop where ε_g falls to this value. `final` is the state there.
        throw: if False, a failed run returns the part that it reached, and `status` says why.
        progress: show a progress bar.
        solver: an adaptive diffrax solver; by default a stabilised pair of order 6, and
            `Dopri8` where the run is differentiated.
        adjoint: how diffrax differentiates. `jax.jacfwd` and `jax.jvp` need
            `diffrax.ForwardMode()`; see docs/gradients.md.

    Raises:
        ValueError: for bad input, before anything is compiled.
        SolveError: if the run diverges, runs out of steps or fails numerically.
    """
    valid = check_problem(scenario, start)
    request = as_request(scenario, start, order, method, resolution, not scenario.small_eta)
    alpha, times_valid = as_times(alpha, start)
    with jax.ensure_compile_time_eval():
        last = alpha[-1] if callable(scenario.eta) else None
    until, until_valid = as_error_level("until", until)
    valid = all_of(valid, times_valid, until_valid, check_schedule(scenario, start.alpha, last))
    throw = as_flag("throw", throw)
    plan = as_plan(
        request,
        rtol=rtol,
        atol=atol,
        max_steps=max_steps,
        solver=solver,
        adjoint=adjoint,
        # A traced rate may be swept or differentiated away from zero.
        trains_v=isinstance(scenario.eta_v, jax.core.Tracer) or bool(concrete(scenario.eta_v)),
        progress=progress,
    )
    problem = scenario, start, alpha, until

    def attempt(scheme: Scheme) -> tuple[tuple[dict[str, Any], Errors], Errors | None]:
        # An eager call cannot be differentiated, whatever its adjoint.
        chosen = replace(plan, adjoint=None) if is_top_level() else plan
        fused = is_top_level() and fits_one_kernel(plan, scheme, *problem)
        run = integrate_in_one_kernel if fused else integrate
        results, errors = run(chosen, scheme, *problem, None if valid is True else valid)
        status = concrete(results["status"])
        # An accurate curve may still need a higher order for its tail.
        doubtful = status == Status.SUCCESS and request.chooses_order
        return (results, errors), errors if doubtful or status == Status.INACCURATE else None

    leaves = jax.tree.leaves((scenario, start, alpha))
    traced = any(isinstance(x, jax.core.Tracer) and concrete(x) is None for x in leaves)
    watch = watching.value if throw else None
    variance = accuracy.largest_variance(start.Q, scenario.T)
    first = scheme_for_curve(request, scenario, start, variance, traced)
    first = functools.reduce(request.next_scheme, watch.earlier if watch else (), first)
    (results, errors), used = refine(attempt, request, first)
    settings = plan.settings(request, used)
    curve = assemble(
        Curve, **results, scenario=scenario, start=start, until=until, settings=settings
    )
    warn_of_lost_seed(scenario, start, curve.final)
    if watch:
        watch.attach(curve.status, errors, used)
        return curve
    return report(curve, errors, request, used, throw)
