"""Running the compiled core from Python.

The output times are padded to one of a few lengths, so that other times compile nothing. An eager
run goes in slices of about a second, between which it can report and Ctrl-C can stop it.
"""

import collections
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxscm._core.compiling import Jitted
from jaxscm._core.errors import Status
from jaxscm._core.inputs import is_top_level, is_traced, is_under_plain_grad
from jaxscm._core.modes import wants_jacobian
from jaxscm._core.precision import dtype
from jaxscm.flow.base import Named
from jaxscm.solver.handover import may_be_long
from jaxscm.solver.integration import Trajectory, fits_one_kernel, integrate
from jaxscm.solver.loop import paused_size
from jaxscm.solver.options import Job, Phase, Resumption

Found = TypeVar("Found")

_FREE_NUMBERS = 2**12  # Fewer than this cost nothing to pad.
_MOST_PADDED_NUMBERS = 2**22
_SECONDS_PER_SLICE = 1.0
_WORK_OF_FIRST_SLICE = 2**26
_USES_WORTH_COMPILING = 40

_uses = collections.Counter[int]()  # Of each number of output times.


def _integrate(job: Job) -> tuple[Any, ...]:
    """As a plain tuple, which a trace on disk can hold."""
    return tuple(integrate(job))


_PROGRAMS = {x: Jitted(_integrate, one_kernel=x, on_disk=True) for x in (False, True)}
_nested = jax.jit(integrate, static_argnums=1)


def padded(times: np.ndarray, numbers: int, least: int = 1) -> np.ndarray:
    """The last time repeated, up to a power of two. Each time has so many `numbers`."""
    room = 1 << (max(len(times), least) - 1).bit_length()
    if room * numbers > _MOST_PADDED_NUMBERS:
        return times
    return times.take(np.arange(room), mode="clip")


def run(job: Job) -> Iterator[Trajectory]:
    """The trajectory at each pause, and at last the whole. Its `over_time` also holds the "times".

    Only an eager run pauses.
    """
    times = job.times
    is_eager = is_top_level()
    if not is_traced(times):
        numbers = job.flow.saved_size
        least = _FREE_NUMBERS // numbers if is_eager else 1
        job = replace(job, times=padded(np.asarray(times), numbers, least))
    if not is_eager:
        if job.stepping.solver is not None or not may_be_long(job.flow, times):
            job = replace(job, phases=(Phase.EXPLICIT,))
        forward = job.stepping.adjoint is None and wants_jacobian(job)
        if is_under_plain_grad(job):
            # Under plain `grad`, the derivative's rules compile programs of their own, and faster.
            whole = integrate(jax.tree.map(jnp.asarray, job), forward)
        else:
            whole = _nested(job, forward)
        yield whole._replace(over_time=_compiled_unpadded(whole.over_time, times))
        return

    if job.stepping.adjoint or job.progress:  # An eager call cannot be differentiated.
        job = replace(job, stepping=replace(job.stepping, adjoint=None), progress=False)

    def advance(job: Job, resumption: Resumption) -> tuple[Trajectory, Array | None, Any]:
        program = _PROGRAMS[fits_one_kernel(job)]
        found = Trajectory(*program(replace(job, resumption=resumption)))
        # Queued while the program still runs.
        found = found._replace(over_time=_quickly_unpadded(found.over_time, times))
        return found, found.paused, is_paused(found.status, found.is_stiff)

    # Each phase is a program of its own, so a short run never compiles the second.
    handed_over = None
    for phase in Phase:
        part = replace(job, phases=(phase,), may_stop=True)
        for found in in_slices(functools.partial(advance, part), part, after=handed_over):
            yield found
        if not np.asarray(found.is_stiff):
            return
        handed_over = found


def is_paused(status: Any, is_stiff: Any) -> bool:
    """Whether more steps of the same program would take any of these runs further."""
    is_out_of_steps = np.asarray(status) == Status.MAX_STEPS.value
    return bool(np.count_nonzero(is_out_of_steps & ~np.asarray(is_stiff)))


def in_slices(
    advance: Callable[[Resumption], tuple[Found, Any, bool]],
    job: Job,
    *batch: int,
    after: Trajectory | None = None,
) -> Iterator[Found]:
    """What `advance` finds, until every run has ended. It also gives `paused` and `is_paused`."""
    max_steps = job.stepping.max_steps
    work = math.prod(batch) * (job.flow.work + 20 * job.flow.size + 1000)
    if Phase.IMPLICIT in job.phases:
        work *= job.flow.implicit_cost
    steps = max(_WORK_OF_FIRST_SLICE // work, 2)
    state: Any
    if after is None:
        taken = 0
        state = np.zeros((*batch, paused_size(job.flow, len(job.times))), dtype())
    else:
        taken = int(after.steps)
        state = after.paused
    for count in itertools.count():
        began = time.perf_counter()
        limit = min(taken + steps, max_steps)
        found, state, goes_on = advance(Resumption(taken, limit, state))
        if count:  # The first slice may have waited for the compiler.
            steps = int(steps * min(_SECONDS_PER_SLICE / (time.perf_counter() - began), 4)) + 1
        yield found
        if limit == max_steps or not goes_on:
            return
        taken = limit


def _unpadded(over_time: Named, times: Any) -> Named:
    return jax.tree.map(lambda x: x[: len(times)], over_time) | {"times": times}


_compiled_unpadded = jax.jit(_unpadded)


def _quickly_unpadded(over_time: Named, times: Any) -> Named:
    """NumPy adds a fifth to a small solve, and JAX compiles. That pays once a length recurs."""
    _uses[len(times)] += 1
    if _uses[len(times)] > _USES_WORTH_COMPILING:
        return _compiled_unpadded(over_time, times)
    first = jax.tree.leaves(over_time)[0]
    device = first.sharding if first.committed else None
    return jax.device_put(_unpadded(jax.tree.map(np.asarray, over_time), times), device)
