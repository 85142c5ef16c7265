"""What the runs have shown so far."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxscm._core.errors import RUNAWAY, Status
from jaxscm.model import EVOLVING, Scenario, State
from jaxscm.model.state import OF_OPTIMIZER, PER_BAND


class Record:
    """A run's entries hold NaN from the time at which it has diverged."""

    def __init__(self, scenario: Scenario, first: State, alpha: np.ndarray) -> None:
        """`first` holds the first state of each run."""
        runs = len(first.alpha)
        times = len(alpha)
        sizes = (abs(x).max(initial=1) for x in [*_numbers(first), np.asarray(scenario.T)])
        room = scenario._room_to_grow(float(alpha[-1] - first.alpha[0]))
        self.largest = RUNAWAY * room * float(max(sizes))
        self.healthy = np.ones(runs, bool)
        self.final = jax.tree.map(np.array, first)
        self.states = jax.tree.map(
            lambda x: np.full((runs, times, *x.shape[1:]), np.nan, x.dtype), _summed(first)
        )
        # ε_g, and then the loss unless that follows from it.
        count = 1 if scenario._rule().is_plain else 2
        self.measures = np.full((runs, times, count), np.nan, alpha.dtype)

    def update(self, now: State) -> None:
        for values in _numbers(now):
            self.healthy &= (abs(values) <= self.largest).reshape(len(values), -1).all(axis=1)
        for final, values in zip(*map(jax.tree.leaves, (self.final, now)), strict=True):
            final[self.healthy] = values[self.healthy]

    def keep(self, time: int) -> None:
        now = _summed(self.final)
        for curve, values in zip(*map(jax.tree.leaves, (self.states, now)), strict=True):
            curve[self.healthy, time] = values[self.healthy]

    def keep_tested(self, time: int, tested: Float[np.ndarray, "runs 2"]) -> None:
        self.measures[self.healthy, time] = tested[self.healthy, : self.measures.shape[-1]]

    def results(self) -> dict[str, Any]:
        results = {name: getattr(self.states, name) for name in EVOLVING}
        results["bias"] = 0 * self.states.v if self.states.bias is None else self.states.bias
        eps_g, *loss = np.moveaxis(self.measures, -1, 0)
        results |= {"eps_g": eps_g, "_loss": loss[0] if loss else None}
        status = np.where(self.healthy, Status.SUCCESS, Status.DIVERGED)
        return jax.tree.map(jnp.asarray, results | {"final": self.final, "status": status})


def _of_network(state: State) -> State:
    return state._with(**dict.fromkeys(OF_OPTIMIZER))


def _numbers(state: State) -> list[np.ndarray]:
    """Those that show a divergence."""
    return jax.tree.leaves(_of_network(state)._with(alpha=None))


def _summed(state: State) -> State:
    """Only the final state keeps its bands, and the optimiser's part."""
    return _of_network(state)._with(**dict.fromkeys(PER_BAND))
