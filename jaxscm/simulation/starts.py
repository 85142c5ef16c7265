"""One start for all runs, or one for each."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscm._core.inputs import as_count
from jaxscm.model import Scenario, State
from jaxscm.model.switching import switched_on
from jaxscm.model.validation import check_problem

MAX_RUNS = 10_000
USUAL_RUNS = 8


def is_batch(start: object) -> bool:
    return isinstance(start, State) and start.Q.ndim > 2


def as_starts(scenario: Scenario, start: Any, runs: object) -> tuple[State, int]:
    """One state or a batch of them, checked, and the number of runs."""
    if isinstance(start, list | tuple):
        start = _stacked(scenario, start)
    if not is_batch(start):
        check_problem(scenario, start)
        return start, as_count("runs", USUAL_RUNS if runs is None else runs, MAX_RUNS)
    leading = {x.shape[:1] for x in jax.tree.leaves(start)}
    if start.Q.ndim > 3 or len(leading) > 1:
        raise ValueError("A batch of starts must have one leading axis, in each of its arrays.")
    count = as_count("The number of starts", len(start.Q), MAX_RUNS)
    if runs is not None and as_count("runs", runs, MAX_RUNS) != count:
        raise ValueError(f"runs is {runs}, but there are {count} starts; leave runs out.")
    for run, one in enumerate(for_each_run(start, count)):
        try:
            check_problem(scenario, one)
        except ValueError as error:
            raise ValueError(f"The start at index {run} is refused: {error}") from None
    if np.ptp(np.asarray(start.alpha)):
        raise ValueError(
            "The starts must all have the same alpha. If some runs have diverged, keep the others "
            "by jax.tree.map(lambda x: x[runs.status == 0], runs.final)."
        )
    return start, count


def _stacked(scenario: Scenario, starts: list | tuple) -> State:
    as_count("The number of starts", len(starts), MAX_RUNS)
    if not all(isinstance(x, State) and not is_batch(x) for x in starts):
        raise ValueError("A list of starts must hold one jaxscm.State for each run.")
    if any(x.bias is not None for x in starts):
        starts = [switched_on(scenario, x, ["start.bias"])[1] for x in starts]
    if len({str(jax.tree.map(np.shape, vars(x))) for x in starts}) > 1:
        raise ValueError("The starts must all have the same parts, and the same number of units.")
    return jax.tree.map(lambda *x: jnp.asarray(np.stack(x)), *starts)


def completed(scenario: Scenario, start: State) -> State:
    """With the bands, and with the state of the optimiser and of the terms."""
    complete = scenario._with_own_state
    return jax.vmap(complete)(start) if is_batch(start) else complete(start)


def for_each_run(start: State, runs: int) -> list[State]:
    """With NumPy arrays."""
    start = jax.device_get(start)
    if not is_batch(start):
        return [start] * runs
    return [jax.tree.map(operator.itemgetter(run), start) for run in range(runs)]
