"""Solving one chunk of points. This is all that a thread or a Dask worker runs."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxscm.averages.refinement import Request, Shortfall, raised
from jaxscm.dynamics.curve import Status
from jaxscm.dynamics.options import Plan
from jaxscm.dynamics.seeds import first_lost_seed
from jaxscm.dynamics.validation import are_possible
from jaxscm.storage.tables import Layout, blank
from jaxscm.sweeps.devices import idle_device
from jaxscm.sweeps.grid import Points, Problems
from jaxscm.sweeps.kernel import Kernel, Shared, Solved, solve_batch
from jaxscm.sweeps.outputs import Outputs


class Recipe(NamedTuple):
    """How to solve the points of one structure."""

    plan: Plan
    asked: Request
    first: Request  # With a resolution and an order to begin with.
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
            for rows, solved in _attempts(task, recipe, problems, device):
                for name, values in solved.variables.items():
                    variables[name][problems.places[rows], *map(slice, values.shape[1:])] = values
                lost_seed = lost_seed or first_lost_seed(*problems.at(rows), solved.final)
    return Chunk(variables, lost_seed)


def _attempts(
    task: Task, recipe: Recipe, problems: Problems, device: Any
) -> Iterator[tuple[Points, Solved]]:
    """A point that comes out inaccurate is solved again, as finely as it alone needs."""
    possible = are_possible(problems.scenario, problems.start, task.shared.alpha[0])
    waiting = collections.defaultdict(list)
    waiting[recipe.first.resolution, recipe.first.method] = np.flatnonzero(possible).tolist()
    while waiting:
        resolution, method = key = next(iter(waiting))
        tried = dataclasses.replace(recipe.first, resolution=resolution, method=method)
        for rows, solved in _batches(task, recipe, tried, problems, waiting.pop(key), device):
            yield rows, solved
            for n in np.flatnonzero(solved.variables["status"] == Status.INACCURATE):
                error, pairs, eta_term, variance = solved.errors[n].tolist()
                lacked = Shortfall.of(error, pairs, eta_term, tried.promise, variance)
                better = raised(recipe.asked, tried, lacked)
                if (better.resolution, better.method) != key:
                    waiting[better.resolution, better.method].append(rows[n])


def _batches(
    task: Task, recipe: Recipe, tried: Request, problems: Problems, rows: list[int], device: Any
) -> Iterator[tuple[Points, Solved]]:
    scheme, shared = tried.scheme(), task.shared._replace(promise=tried.promise)
    scenario, start = problems.at(0)
    plan = recipe.plan.compiled_directly(
        scenario, scheme, len(start.Q), len(shared.alpha), shared.until
    )
    plan = dataclasses.replace(plan, one_kernel=plan.one_kernel and task.in_turn)
    kernel, room = Kernel(plan, task.outputs, task.in_turn), recipe.room
    first = recipe.first.resolution, recipe.first.method
    if not task.in_turn and (tried.resolution, tried.method) != first:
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
