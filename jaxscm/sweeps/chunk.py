"""Solving one chunk of points. This is all that a thread or a Dask worker runs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxscm._status import Status
from jaxscm.averages.errors import Errors
from jaxscm.averages.methods import Scheme
from jaxscm.averages.refinement import Request, refine_each
from jaxscm.dynamics.seeds import first_lost_seed
from jaxscm.dynamics.validation import are_possible
from jaxscm.solver.integration import fits_one_kernel
from jaxscm.solver.options import Plan
from jaxscm.storage.tables import Layout, blank
from jaxscm.sweeps.columns import take
from jaxscm.sweeps.devices import idle_device
from jaxscm.sweeps.grid import Points, Problems
from jaxscm.sweeps.kernel import Kernel, Shared, Solved, solve_batch
from jaxscm.sweeps.outputs import Outputs


class Recipe(NamedTuple):
    """How to solve the points of one structure."""

    plan: Plan
    request: Request
    first: Scheme
    room: int


class Task(NamedTuple):
    parts: list[tuple[Recipe, Problems]]
    shared: Shared
    outputs: Outputs
    layout: Layout
    in_turn: bool
    float64: bool


class Chunk(NamedTuple):
    variables: dict[str, np.ndarray]
    lost_seed: str | None


def solve_chunk(task: Task) -> Chunk:
    count = sum(len(problems.places) for _, problems in task.parts)
    variables, lost_seed = blank(task.layout, count, Status.BAD_INPUT), None
    with idle_device() as device, jax.enable_x64(task.float64):
        for recipe, problems in task.parts:
            lost_seed = _solve_part(task, recipe, problems, device, variables) or lost_seed
    return Chunk(variables, lost_seed)


def _solve_part(
    task: Task, recipe: Recipe, problems: Problems, device: Any, variables: dict[str, np.ndarray]
) -> str | None:
    """Fills in `variables`, solving each point as finely as it alone needs. Returns a lost seed."""
    lost_seeds = []

    def attempt(scheme: Scheme, waiting: list[int]) -> Iterator[tuple[int, Errors]]:
        for rows, solved in _batches(task, recipe, scheme, problems, waiting, device):
            for name, values in solved.variables.items():
                variables[name][problems.places[rows], *map(slice, values.shape[1:])] = values
            lost_seeds.append(first_lost_seed(*problems.at(rows), solved.final))
            status = solved.variables["status"]
            doubtful = (status == Status.INACCURATE) | (solved.errors.tail > scheme.promise)
            for n in np.flatnonzero(doubtful & (status <= Status.INACCURATE)):
                yield rows[n], take(solved.errors, n)

    possible = are_possible(problems.scenario, problems.start, task.shared.alpha[0])
    refine_each(attempt, recipe.request, recipe.first, np.flatnonzero(possible).tolist())
    return next(filter(None, lost_seeds), None)


def _batches(
    task: Task, recipe: Recipe, scheme: Scheme, problems: Problems, rows: list[int], device: Any
) -> Iterator[tuple[Points, Solved]]:
    shared = task.shared
    fits = fits_one_kernel(recipe.plan, scheme, *problems.at(0), shared.alpha, shared.until)
    kernel, room = (
        Kernel(recipe.plan, task.outputs, task.in_turn, fits and task.in_turn),
        recipe.room,
    )
    if not task.in_turn and scheme != recipe.first:
        room = max(room // 8, 1)  # Few points need a second try, and each takes more memory.
    while rows:
        batch = np.array(rows[:room])
        try:
            solved = solve_batch(kernel, scheme, shared, problems.at(batch), room, device)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error) or room == 1:
                raise
            room = max(room // 4, 1)
            continue
        yield batch, solved
        rows = rows[len(batch) :]
