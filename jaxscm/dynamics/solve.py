"""`solve`: convert, validate, integrate, and refine until the averages are accurate."""

from typing import Any

import diffrax
import jax

from jaxscm._inputs import (
    all_of,
    as_array,
    as_count,
    as_flag,
    as_positive,
    concrete,
    require,
)
from jaxscm._modules import assemble
from jaxscm._precision import by_precision, epsilon
from jaxscm.averages import accuracy
from jaxscm.averages.methods import Scheme
from jaxscm.averages.quartic.choice import Method, Sobol
from jaxscm.averages.refinement import Shortfall, refine
from jaxscm.dynamics.curve import Curve, Settings, Status
from jaxscm.dynamics.integration import Outcome, Plan, integrate
from jaxscm.dynamics.reporting import report
from jaxscm.dynamics.scenario import Scenario
from jaxscm.dynamics.seeds import warn_of_lost_seed
from jaxscm.dynamics.state import State
from jaxscm.dynamics.validation import as_request, as_times, check_problem, check_schedule
from jaxscm.dynamics.watch import watching

_SOLVER = diffrax.Dopri8()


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
    max_steps: int = 100_000,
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
        solver: an adaptive diffrax solver; `Dopri8` by default.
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
    valid = all_of(valid, times_valid, check_schedule(scenario, start.alpha, last))
    if until is not None:
        until = as_array("until", until, 0)
        message = "until must be above 0; give the ε_g at which to stop."
        valid = all_of(valid, require(lambda _, until: until > 0, message, until))
    rtol, atol = _as_tolerances(rtol, atol, sampled=isinstance(request.method, Sobol))
    max_steps = as_count("max_steps", max_steps, 10**8)
    throw, progress = as_flag("throw", throw), as_flag("progress", progress)
    solver, adjoint = _as_diffrax(solver, adjoint)
    # A traced rate may be swept or differentiated away from zero.
    trains_v = isinstance(scenario.eta_v, jax.core.Tracer) or bool(concrete(scenario.eta_v))
    plan = Plan(solver, adjoint, rtol, atol, max_steps, trains_v, progress)
    undecided, promise = None if valid is True else valid, request.promise

    def attempt(scheme: Scheme) -> tuple[Outcome, Shortfall | None]:
        outcome = integrate(plan, scheme, scenario, start, alpha, until, promise, undecided)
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
    assert used.resolution is not None
    names = type(solver).__name__, "automatic" if adjoint is None else type(adjoint).__name__
    settings = Settings(used.order, used.resolution, rtol, atol, max_steps, *names, used.method)
    curve = assemble(
        Curve, **outcome.results, scenario=scenario, start=start, until=until, settings=settings
    )
    warn_of_lost_seed(scenario, start, curve.final)
    if watch:
        watch.attach(outcome, settings, promise)
        return curve
    return report(curve, outcome, promise, throw)


def _as_tolerances(rtol: Any, atol: Any, sampled: bool) -> tuple[float, float]:
    def number(name: str, value: Any, least: float) -> float:
        if not least <= (known := as_positive(name, value)) < 1:
            raise ValueError(f"{name} must be a plain number from {least:.0e} to 1, got {value}.")
        return known

    if rtol is None:
        rtol = by_precision(float64=1e-6 if sampled else 1e-9, float32=1e-5)
    rtol = number("rtol", rtol, 4.5 * epsilon())
    return rtol, number("atol", rtol / 100 if atol is None else atol, 1e-30)


def _as_diffrax(solver: Any, adjoint: Any) -> tuple[Any, Any]:
    if not isinstance(solver, diffrax.AbstractAdaptiveSolver | None):
        raise ValueError("solver must be an adaptive diffrax solver, such as diffrax.Tsit5().")
    # Solving backwards in time, as BacksolveAdjoint does, is unstable for these equations.
    usable = diffrax.RecursiveCheckpointAdjoint | diffrax.ForwardMode | diffrax.DirectAdjoint
    if not isinstance(adjoint, usable | None):
        raise ValueError(
            "adjoint must be diffrax.RecursiveCheckpointAdjoint, ForwardMode or DirectAdjoint."
        )
    return solver or _SOLVER, adjoint
