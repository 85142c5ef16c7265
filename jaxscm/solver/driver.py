"""Running the compiled core from Python.

The output times are padded to one of a few lengths, so that other times compile nothing. An eager
run goes in slices of about a second, between which it can report and Ctrl-C can stop it.
"""

import collections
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
from jaxscm._core.differentiation import is_in_forward_mode
from jaxscm._core.errors import Status
from jaxscm._core.inputs import is_top_level, is_traced
from jaxscm._core.precision import dtype
from jaxscm.flow.base import Named
from jaxscm.solver.integration import Trajectory, fits_one_kernel, integrate
from jaxscm.solver.loop import paused_size
from jaxscm.solver.options import Job, Resumption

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
    return np.append(times, np.full(room - len(times), times[-1]))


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
        whole = _nested(job, job.stepping.adjoint is None and is_in_forward_mode(job))
        yield whole._replace(over_time=_unpadded(whole.over_time, jnp.asarray(times)))
        return

    if job.stepping.adjoint or job.progress:  # An eager call cannot be differentiated.
        job = replace(job.with_adjoint(None), progress=False)
    program = _PROGRAMS[fits_one_kernel(job)]

    def advance(resumption: Resumption) -> tuple[Trajectory, Array | None, Array]:
        found = Trajectory(*program(replace(job, resumption=resumption)))
        return found, found.paused, found.status

    for found in in_slices(advance, job):
        yield found._replace(over_time=_quickly_unpadded(found.over_time, times))


def in_slices(
    advance: Callable[[Resumption], tuple[Found, Any, Any]], job: Job, *batch: int
) -> Iterator[Found]:
    """What `advance` finds, until every run has ended. It also gives `paused` and the status."""
    max_steps = job.stepping.max_steps
    work = math.prod(batch) * (job.flow.work + 20 * job.flow.size + 1000)
    steps = max(_WORK_OF_FIRST_SLICE // work, 2)
    taken = 0
    state = np.zeros((*batch, paused_size(job.flow, len(job.times))), dtype())
    while True:
        began = time.perf_counter()
        limit = min(taken + steps, max_steps)
        found, state, status = advance(Resumption(taken, limit, state))
        is_paused = limit < max_steps and Status.MAX_STEPS in np.asarray(status)
        if is_paused and taken:  # The first slice may have waited for the compiler.
            steps = int(steps * min(_SECONDS_PER_SLICE / (time.perf_counter() - began), 4)) + 1
        yield found
        if not is_paused:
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
