"""ε_g and the loss at each of many states, from the same averages as at a single one."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxscm._core.batching import bounded_vmap
from jaxscm._core.rates import OFF
from jaxscm._core.waiting import waiting
from jaxscm.averages import Request, Scheme
from jaxscm.averages.checked import checked_average
from jaxscm.averages.quartic.choice import Lattice
from jaxscm.model import equations
from jaxscm.model.scenario import Scenario
from jaxscm.model.schemes import as_request
from jaxscm.model.state import State
from jaxscm.rules.requests import MAX_FIELDS, count_fields

_WIDE_TOLERANCE = 1e-2  # Of the loss, past `MAX_FIELDS`.
# A chunk holds about so many numbers, and takes a fraction of a second.
_WORK_OF_A_CHUNK = 2**23
_MOST_IN_A_CHUNK = 1024


class Measures(NamedTuple):
    scenario: Scenario
    averages: list[tuple[Callable[..., Array], Request]]  # ε_g, and the loss if that is not plain.

    @classmethod
    def of(cls, scenario: Scenario, state: State) -> "Measures":
        """For states like this one. It refuses a network that is too wide."""
        # These decide how the network learns, and not what it has learned.
        scenario = scenario._with(optimizer=None, dropout=OFF, surrogate=None, small_eta=True)
        averages = [(_eps_g, as_request(scenario, state, None, None, None, for_rates=False))]
        if not scenario._rule().is_plain:
            is_wide = count_fields(scenario._inputs, (len(state.Q), len(scenario.T))) > MAX_FIELDS
            method = Lattice(_WIDE_TOLERANCE) if is_wide else None
            averages.append((_loss, as_request(scenario, state, None, method, None)))
        return cls(scenario, averages)

    def at(self, states: State, progress: bool | None) -> Float[np.ndarray, "*states measures"]:
        """The states are NumPy arrays. One of NaN gives NaN."""
        axes = states.alpha.ndim
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[axes:]), states)
        known = np.flatnonzero(np.isfinite(flat.alpha))
        # Large norms need fine averages. In this order they do not slow the others down.
        known = known[np.argsort(flat.Q[known].max(axis=(1, 2)), kind="stable")]
        found = np.full((len(flat.alpha), len(self.averages)), np.nan, flat.alpha.dtype)
        with waiting("averages", progress, found[known].size, unit=" values") as shown:
            for column, (average, request) in enumerate(self.averages):
                size = _chunk_size(request)
                for first in range(0, len(known), size):
                    chosen = known[first : first + size]
                    padded = np.resize(chosen, size)  # So that all share one program.
                    chunk = jax.tree.map(lambda x, rows=padded: x[rows], flat)
                    given = (self.scenario, chunk), request, (chunk.Q, self.scenario.T)
                    values = checked_average(average, *given, True)
                    found[chosen, column] = np.asarray(values)[: len(chosen)]
                    shown.done += len(chosen)
        return found.reshape(*states.alpha.shape, -1)


def _work(scheme: Scheme, activations: tuple, shape: tuple[int, ...]) -> int:
    return scheme.sizes(*activations[-2:], *shape)[0]


def _chunk_size(request: Request) -> int:
    work = _work(request.first_scheme(1.0), request.activations, request.shape)
    return min(math.ceil(_WORK_OF_A_CHUNK / work), _MOST_IN_A_CHUNK)


def _mapped(measure: Callable[..., Any]) -> Callable[..., Array]:
    def of_states(scheme: Scheme, scenario: Scenario, states: State) -> Float[Array, " n"]:
        averages = equations.averages_for(scenario, scheme)
        work = _work(scheme, scenario._activations(), states.R.shape[1:])
        return bounded_vmap(lambda state: measure(scenario, averages, state), work)(states)

    return of_states


_eps_g = _mapped(equations.eps_g)
_loss = _mapped(equations.loss)
