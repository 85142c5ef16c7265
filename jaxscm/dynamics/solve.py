"""`solve`: convert, validate, integrate, and refine until the averages are accurate."""

from typing import Any

import diffrax
import jax

from jaxscm._inputs import all_of, as_flag, concrete
from jaxscm._modules import assemble
from jaxscm.averages import accuracy
from jaxscm.averages.methods import Scheme
from jaxscm.averages.quartic.choice import Method
from jaxscm.averages.refinement import Shortfall, refine
from jaxscm.dynamics.curve import Curve, Status
from jaxscm.dynamics.direct import is_top_level
from jaxscm.dynamics.integration import Outcome, integrate, integrate_directly
from jaxscm.dynamics.options import MAX_STEPS, as_error_level, as_plan
from jaxscm.dynamics.reporting import report
from jaxscm.dynamics.scenario import Scenario
from jaxscm.dynamics.seeds import warn_of_lost_seed
from jaxscm.dynamics.state import State
from jaxscm.dynamics.validation import as_request, as_times, check_problem, check_schedule
from jaxscm.dynamics.watch import watching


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
        rtol, atol: the integrator's tolerances: 1e-9 and rtol/100. rtol is 1e-6 if the η² term
            is sampled, and 1e-5 in float32.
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
        SolveError: if the run diverges or runs out of steps.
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
    undecided, promise = None if valid is True else valid, request.promise

    def attempt(scheme: Scheme) -> tuple[Outcome, Shortfall | None]:
        run = integrate_directly if is_top_level() else integrate
        outcome = run(plan, scheme, scenario, start, alpha, until, promise, undecided)
        if concrete(outcome.results["status"]) != Status.INACCURATE:
            return outcome, None
        error, pairs, eta_term = map(float, outcome.errors)
        variance = float(outcome.largest_variance)
        return outcome, Shortfall.of(error, pairs, eta_term, promise, variance)

    leaves = jax.tree.leaves((scenario, start, alpha))
    traced = any(isinstance(x, jax.core.Tracer) and concrete(x) is None for x in leaves)
    watch = watching.value if throw else None
    variance = accuracy.largest_variance(start.Q, scenario.T)
    outcome, used = refine(attempt, request, variance, traced, watch.lacked if watch else ())
    settings = plan.settings(used)
    curve = assemble(
        Curve, **outcome.results, scenario=scenario, start=start, until=until, settings=settings
    )
    warn_of_lost_seed(scenario, start, curve.final)
    if watch:
        watch.attach(outcome, settings, promise)
        return curve
    return report(curve, outcome, promise, throw)
