"""`fluctuations`: solve the curve, follow the scatter along it, and judge the result."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxscm._core import inputs
from jaxscm._core.cusps import Cusp, CuspKind, marked, marks
from jaxscm._core.differentiation import nan_unless
from jaxscm._core.errors import (
    AccuracyWarning,
    SolveError,
    Status,
    describe,
    raise_at_run_time,
    warn,
)
from jaxscm._core.inputs import Numbers
from jaxscm._core.modules import assemble
from jaxscm._core.precision import dtype
from jaxscm._core.settings import with_default_settings
from jaxscm._core.waiting import Progress, waiting
from jaxscm.curves.curve import Curve
from jaxscm.curves.options import Options
from jaxscm.curves.solve import solved
from jaxscm.model import Scenario, State
from jaxscm.results.fluctuations import Fluctuations
from jaxscm.scatter.flow import ScatterFlow, as_goal
from jaxscm.scatter.planning import (
    check_request,
    finer,
    first_flow,
    has_no_drift,
    tolerance_along,
)
from jaxscm.scatter.reading import Reading, read
from jaxscm.solver.driver import run
from jaxscm.solver.options import MAX_STEPS, Job, Stepping

PROMISE = 0.01
# Once the runs' mean has moved by this part of their deviation, that may be off by a tenth.
MOST_DISTORTION = 0.25
_HOPELESS = 0.3  # No lattice that we can afford would mend such an error.
# The kicks of a drift are left out, so the derivative by it would be wrong.
_BY_DRIFT = CuspKind(lambda drift: Cusp(drift, jnp.array(True)), message="")


@with_default_settings
def fluctuations(
    scenario: Scenario,
    start: State,
    alpha: Numbers,
    dim: int,
    *,
    resolution: int | None = None,
    max_steps: int = MAX_STEPS,
    throw: bool = True,
    progress: bool | None = None,
    adjoint: Any = None,
) -> Fluctuations:
    """The scatter of real runs about the curve, to first order in 1/√`dim`, and right to 1%.

    All runs begin at `start` itself. Once the scatter is too large for the first order, `status`
    is `TOO_SCATTERED`, and `simulate(..., space="overlaps")` takes over. Works under `jit`, `vmap`
    and `grad`.

    Args:
        scenario, start, alpha: as for `solve`, with K + M up to 8.
        dim: the input dimension d, at least K + M.
        resolution, max_steps, throw, progress, adjoint: as for `solve`.

    Raises:
        ValueError: for bad input, before anything is compiled.
        SolveError: if the run diverges, runs out of steps or fails numerically.

    Example:
        ```python
        import numpy as np

        import jaxscm as scm

        scenario = scm.Scenario("erf", "erf", [[1]], eta=0.8, noise_std=0.2)
        band = scm.fluctuations(scenario, scm.State([[0.5]], [[0.1]]), np.arange(11), dim=500)
        print(band.curve.eps_g[-1], "±", band.std.eps_g[-1])
        ```
    """
    dim = check_request(scenario, start, alpha, dim)
    is_covered = has_no_drift(scenario)
    options = Options(max_steps=max_steps, adjoint=adjoint, resolution=resolution)
    with waiting("fluctuations", progress) as shown:
        shown.note = "the curve"
        curve = solved(scenario, start, alpha, options, throw=throw, progress=False)[0]
        flow = first_flow(curve, jnp.asarray(dim, dtype()), resolution)
        tolerance = tolerance_along(curve)
        stepping = Stepping(tolerance, tolerance, max_steps, adjoint=adjoint)
        is_valid = is_covered & (curve.status != Status.BAD_INPUT)
        while True:
            reading, status = _followed(flow, stepping, is_valid, curve, shown)
            errors = inputs.concrete(jnp.where(status <= Status.INACCURATE, reading.error, 0))
            is_final = errors is None or resolution or not PROMISE / 2 < errors.max() < _HOPELESS
            if is_final or (better := finer(flow)) is None:
                break
            flow = better
    covariance = nan_unless(status[:, None, None] <= Status.INACCURATE, reading.covariance)
    covariance = marked(covariance, marks([_BY_DRIFT], (scenario.drift,), False))
    result = assemble(Fluctuations, curve=curve, covariance=covariance, status=status, dim=flow.dim)
    return _reported(result, reading, throw)


def _followed(
    flow: ScatterFlow, stepping: Stepping, is_valid: Array, curve: Curve, shown: Progress
) -> tuple[Reading, Int[Array, " time"]]:
    """One try."""
    until = jnp.asarray(as_goal(MOST_DISTORTION), dtype())
    job = Job(flow, stepping, curve.alpha, until, is_valid)
    shown.note = fineness = f"resolution {flow.for_kicks.resolution}"
    for trajectory in run(job):
        if inputs.is_top_level():
            shown.note = f"{fineness}, α = {float(trajectory.end):.4g} of {curve.alpha[-1]:g}"
    is_reached = is_valid & (curve.alpha <= trajectory.end)
    reading = read(flow, curve.alpha, trajectory.over_time["saved"], is_reached)
    return reading, _status(reading, is_reached, trajectory.status, curve.status, curve.eps_g)


@jax.jit
def _status(
    reading: Reading,
    is_reached: Array,
    of_run: Array,
    of_curve: Array,
    eps_g: Float[Array, " time"],
) -> Int[Array, " time"]:
    has_failed = ~is_reached & (of_run > Status.INACCURATE)
    is_distorted = ~(is_reached | has_failed) | (reading.distortion > MOST_DISTORTION)
    causes = {
        Status.TOO_SCATTERED: jnp.cumsum(is_distorted) > 0,
        Status.INACCURATE: ~(reading.error <= PROMISE / 2) | (of_curve == Status.INACCURATE),
    }
    status = jnp.select(list(causes.values()), list(causes), Status.SUCCESS)
    status = jnp.where(has_failed & (status != Status.TOO_SCATTERED), of_run, status)
    return jnp.where(jnp.isnan(eps_g), of_curve, status)


def _reported(result: Fluctuations, reading: Reading, throw: bool) -> Fluctuations:
    """A scatter that is too large is an answer and no failure, so it raises nothing."""
    status = inputs.concrete(result.status)
    if status is None:
        return _checked_at_run_time(result) if throw else result
    alpha = inputs.concrete(result.curve.alpha)
    assert alpha is not None
    for code, first in zip(*np.unique(status, return_index=True), strict=True):
        where = f" by α = {alpha[first]:.6g}"
        if code == Status.TOO_SCATTERED:
            warn(f"{describe(Status.TOO_SCATTERED, where)}.", AccuracyWarning)
        elif code == Status.INACCURATE and result.curve.status != Status.INACCURATE:
            errors = np.asarray(inputs.concrete(reading.error))
            error = np.nanmax(errors[status == code], initial=0)
            warn(
                f"The standard deviations may be off by {max(2 * error, PROMISE):.0%}; raise "
                "`resolution`, or use simulate(..., space='overlaps').",
                AccuracyWarning,
            )
        elif code > Status.INACCURATE and throw:
            what = describe(Status(code), where)
            raise SolveError(f"{what}, or pass throw=False for the part that it reached.", result)
    return result


def _checked_at_run_time(result: Fluctuations) -> Fluctuations:
    worst = jnp.where(result.status == Status.TOO_SCATTERED, 0, result.status).max()
    checked = raise_at_run_time(worst, result.covariance)
    return assemble(Fluctuations, **vars(result) | {"covariance": checked})
