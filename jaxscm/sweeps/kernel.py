"""The compiled program that solves a batch of points on one device.

A CPU core solves them one after another, so each takes only its own steps. A GPU takes them all
at once under `vmap`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxscm._core.background import wait_for
from jaxscm._core.compiling import Jitted
from jaxscm._core.precision import Scalar
from jaxscm.averages import Errors
from jaxscm.curves.curve import labelled
from jaxscm.flow.network import NetworkFlow
from jaxscm.model import Scenario, State, equations
from jaxscm.model.paths import with_numbers
from jaxscm.model.validation import check_schedules
from jaxscm.solver.driver import in_slices
from jaxscm.solver.integration import fits_one_kernel, integrate
from jaxscm.solver.options import Job, Resumption
from jaxscm.sweeps.columns import take
from jaxscm.sweeps.outputs import Outputs, slope_name

_FEW_POINTS = 8


class Solved(NamedTuple):
    variables: dict[str, Any]
    final: State
    errors: Errors
    paused: Array | None


class Kernel(NamedTuple):
    outputs: Outputs
    in_turn: bool


def _problem(job: Job) -> tuple[Scenario, State]:
    assert isinstance(job.flow, NetworkFlow)
    return job.flow.scenario, job.flow.start


def _with_problem(job: Job, scenario: Scenario, start: State) -> Job:
    assert isinstance(job.flow, NetworkFlow)
    return replace(job, flow=job.flow.changed(scenario=scenario, start=start))


def _solve_point(outputs: Outputs, job: Job, target: Scalar | None) -> Solved:
    assert isinstance(job.flow, NetworkFlow)
    scheme = job.flow.scheme
    scenario, start = _problem(job)
    valid = check_schedules(scenario, start.alpha, job.times[-1])
    job = replace(job, valid=None if valid is True else valid)

    def solve(numbers: dict[str, Array]) -> tuple[dict[str, Array], Solved]:
        varied, first = with_numbers(scenario, start, numbers)
        trajectory = integrate(_with_problem(job, varied, first))
        curve = labelled(trajectory, alpha=job.times, until=job.until)
        last = curve.eps_g[-1]
        if job.until is not None:
            last = equations.eps_g(varied, equations.averages_for(varied, scheme), curve.final)
        variables = outputs.measure(curve, last, target)
        smooth = {name: variables[name] for name in outputs.with_slopes}
        return smooth, Solved(
            variables, curve.final, Errors(**trajectory.errors), trajectory.paused
        )

    numbers = outputs.numbers(scenario, start)
    if not numbers:
        return solve({})[1]
    slopes, solved = jax.jacfwd(solve, has_aux=True)(numbers)
    for name, by_path in slopes.items():
        unknown = jnp.isnan(solved.variables[name]).T
        for path, slope in by_path.items():
            solved.variables[slope_name(name, path)] = jnp.where(unknown, jnp.nan, slope.T).T
    return solved


def _solve_batch(kernel: Kernel, job: Job, target: Scalar | None, count: Int[Array, ""]) -> Solved:
    """The flow's problem and the paused state have a leading axis, of which `count` matter."""

    def one(row: tuple[Scenario, State, Any]) -> Solved:
        scenario, start, paused = row
        point = _with_problem(job, scenario, start)
        if job.resumption:
            point = replace(point, resumption=job.resumption._replace(state=paused))
        return _solve_point(kernel.outputs, point, target)

    scenarios, starts = _problem(job)
    rows = scenarios, starts, job.resumption.state if job.resumption else None
    if not kernel.in_turn:
        return jax.vmap(one)(rows)
    solve = jax.jit(one)

    def skip(row: Any) -> Solved:
        return jax.tree.map(jnp.zeros_like, solve.eval_shape(row))

    # Unlike a loop up to `count`, a scan lets JAX drop diffrax's unused callbacks.
    wanted = jnp.arange(len(starts.Q)) < count
    return jax.lax.map(lambda row: jax.lax.cond(row[0], solve, skip, row[1]), (wanted, rows))


_PROGRAMS = {fused: Jitted(_solve_batch, static=1, one_kernel=fused) for fused in (False, True)}


def solve_batch(
    kernel: Kernel, job: Job, target: Scalar | None, room: int, device: Any, check: Callable
) -> Solved:
    """The program has `room` for so many points, and serves fewer too. `check` raises to end it."""

    def points(rows: np.ndarray | int) -> Job:
        return _with_problem(job, *take(_problem(job), rows))

    count = len(_problem(job)[1].Q)
    first = points(0)
    program = _PROGRAMS[kernel.in_turn and fits_one_kernel(first)]
    filled = points(np.minimum(np.arange(room), count - 1))
    filled, *others = jax.device_put((filled, target, np.int32(count)), device)

    def advance(resumption: Resumption | None) -> tuple[Solved, Array | None, Array]:
        resumed = replace(filled, resumption=jax.device_put(resumption, device))
        solved = program(kernel, resumed, *others)
        wait_for(solved.variables["status"])
        return solved._replace(paused=None), solved.paused, solved.variables["status"]

    # A core takes so few points only if each is costly. A pause would lose the slopes.
    if kernel.in_turn and room <= _FEW_POINTS and not kernel.outputs.wrt:
        for solved in in_slices(advance, first, room):  # noqa: B007
            check()
    else:
        solved, _, _ = advance(None)
    return take(jax.device_get(solved), slice(count))
