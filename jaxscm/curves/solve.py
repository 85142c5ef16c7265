"""`solve`: check the input, integrate until the averages are accurate, and report a failure."""

import functools
from typing import Any

import diffrax
import jax
from jaxtyping import ArrayLike

from jaxscm._core import inputs
from jaxscm._core.errors import (
    RUNAWAY,
    AccuracyWarning,
    SolveError,
    Status,
    describe,
    raise_at_run_time,
    warn,
)
from jaxscm._core.inputs import Numbers
from jaxscm._core.modules import assemble, parameters
from jaxscm._core.settings import with_default_settings
from jaxscm._core.waiting import waiting
from jaxscm.averages import Errors, Method, Request, Scheme, accuracy, refine
from jaxscm.averages.refinement import is_doubtful
from jaxscm.model import Scenario, State, validation
from jaxscm.model.coverage import has_tables, warn_beyond_tables
from jaxscm.model.seeds import warn_of_lost_seed
from jaxscm.model.switching import as_computed
from jaxscm.solver.curve import Curve
from jaxscm.solver.driver import run
from jaxscm.solver.failures import active_log
from jaxscm.solver.integration import OVER_TIME
from jaxscm.solver.options import MAX_STEPS, Job, as_plan

_BAR = "{l_bar}{bar}| [{elapsed}{postfix}]"


@with_default_settings
def solve(
    scenario: Scenario,
    start: State,
    alpha: Numbers,
    *,
    order: int | None = None,
    method: Method | str | None = None,
    resolution: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_steps: int = MAX_STEPS,
    until: ArrayLike | None = None,
    throw: bool = True,
    progress: bool | None = None,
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
        progress: show what it is doing; by default on a terminal and in a notebook, if it is slow.
        solver: an adaptive diffrax solver; by default a stabilised pair of order 6, and
            `Dopri8` where the run is differentiated. Inputs with a spectrum get an implicit one.
        adjoint: how diffrax differentiates. `jax.jacfwd` and `jax.jvp` around a `jit` or a
            `vmap` need `diffrax.ForwardMode()`.

    Raises:
        ValueError: for bad input, before anything is compiled.
        SolveError: if the run diverges, runs out of steps or fails numerically.

    Example:
        ```python
        import numpy as np

        import jaxscm as scm

        scenario = scm.Scenario("erf", "erf", scm.graded_teacher(2), eta=0.5)
        start = scm.random_start(2, scenario.T, dim=1000, key=0)
        curve = scm.solve(scenario, start, np.linspace(0, 200, 101))
        print(curve.eps_g[-1], curve.final.R)
        ```
    """
    valid = validation.check_problem(scenario, start)
    given = {"scenario": scenario, "start": start}
    scenario, start = as_computed(scenario, start)
    request = validation.as_request(scenario, start, order, method, resolution)
    alpha, times_valid = validation.as_times(alpha, start)
    with jax.ensure_compile_time_eval():
        last = alpha[-1] if scenario._schedules() else None
    until, until_valid = validation.as_error_level("until", until)
    valid = inputs.all_of(
        valid, times_valid, until_valid, validation.check_schedules(scenario, start.alpha, last)
    )
    throw = inputs.as_flag("throw", throw)
    options = dict(rtol=rtol, atol=atol, max_steps=max_steps, solver=solver, adjoint=adjoint)
    is_shown = progress is not None and inputs.as_flag("progress", progress)
    plan = as_plan(request, options, validation.moves_v(scenario), is_shown)
    problem = scenario, start, alpha, until, None if valid is True else valid

    def attempt(scheme: Scheme) -> tuple[tuple[dict[str, Any], Errors], Errors | None]:
        order = getattr(scheme.eta_term, "order", None)
        shown.note = how = f"order {order}" if order else f"resolution {scheme.resolution}"

        def reached(t: float) -> None:
            shown.note, shown.done = f"{how}, α = {t:.4g} of {alpha[-1]:g}", t / float(alpha[-1])

        results, errors = run(Job(plan, scheme, *problem), reached)
        status = inputs.concrete(results["status"])
        known = status, jax.tree.map(inputs.concrete, errors), scheme
        return (results, errors), errors if status is not None and is_doubtful(*known) else None

    traced = inputs.is_traced(problem[:3]) and inputs.all_concrete(problem[:3]) is None
    log = active_log.value if throw else None
    variance = accuracy.largest_variance(start.Q, scenario.T)
    first = validation.scheme_for_curve(request, (scenario, start), variance, traced)
    first = functools.reduce(request.next_scheme, log.earlier if log else (), first)
    # Under a transformation, only the program itself can tell how far it is.
    bar: Any = {"total": 1, "bar_format": _BAR} if plan.progress and inputs.is_top_level() else {}
    with waiting("solve", None if plan.progress and not bar else progress, **bar) as shown:
        (results, errors), used = refine(attempt, request, first)
        shown.done, shown.note = 1, ""
    settings = plan.settings(request, used)
    curve = assemble(Curve, **results, **given, until=until, settings=settings)
    warn_of_lost_seed(scenario, start, curve.final)
    if has_tables(scenario) and inputs.concrete(curve.status) in (
        Status.SUCCESS,
        Status.INACCURATE,
    ):
        warn_beyond_tables(scenario, curve.Q, curve.bias)
    if log:
        log.attach(curve.status, errors, used)
        return curve
    return _reported(curve, errors, request, used, throw)


def _reported(curve: Curve, errors: Errors, request: Request, used: Scheme, throw: bool) -> Curve:
    """Raise or warn as `curve.status` requires; under `jit` and `vmap`, at run time."""
    if (code := inputs.concrete(curve.status)) is None:
        # Only results pass through the check, so that using any of them triggers it.
        results = {name: getattr(curve, name) for name in (*OVER_TIME, "final", "status")}
        checked = raise_at_run_time(curve.status, results) if throw else results
        return assemble(Curve, **parameters(curve) | checked)
    if (status := Status(int(code))) == Status.SUCCESS:
        return curve
    cause = request.likely_cause(used, errors)
    # The averages are always rough at the norms of a runaway, which says nothing of its cause.
    rough = used.order is None and errors.truncation > request.promise and errors.variance < RUNAWAY
    if status == Status.NUMERICAL_FAILURE:
        variance = accuracy.largest_variance(curve.final.Q, curve.scenario.T) or 1.0
        if failure := accuracy.overflow(request.activations, variance):
            rough, cause = True, failure
    if throw and status != Status.INACCURATE:
        alpha, largest = inputs.concrete(curve.final.alpha), inputs.concrete(curve.final.Q.max())
        where = f" at α = {alpha:.6g}, where Q reaches {largest:.3g}"
        what = describe(status, where, steps=f"{curve.settings.max_steps:,} ")
        message = f"{what}, or pass throw=False for the part that it reached."
        raise SolveError(f"{message} {cause}" if rough else message, curve)
    if rough or status == Status.INACCURATE:
        warn(
            f"This curve may be off by more than {request.promise:.0e}: its truncation_error is "
            f"{float(errors.truncation):.1e}. {cause}",
            AccuracyWarning,
        )
    return curve
