"""Trying a user's terms before anything is compiled, and identifying them by what they compute.

JAX would know a term by its class alone. A method that reads a notebook's variable would then
return the old result after that variable has changed, and a store would resume with a rewritten
term. So each call traces the terms again, and a digest of the trace joins the key of the program.

The averages are stand-ins here. That is quick, and keeps our own methods out of the digest.

Stores hold that digest, so the trace is part of the stored format. Its arguments are the fields of
format version 2, and a later field only if it is in use. A further stand-in must be a
constant, which leaves no mark on the trace of a term that does not read it.
"""

import collections
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array

from jaxscm._core.digests import digest_of
from jaxscm._core.inputs import is_symmetric, typical
from jaxscm._core.trials import require_forward_mode
from jaxscm.activations.base import AbstractActivation
from jaxscm.averages.pair import Moments
from jaxscm.model.fields import VERSION_2
from jaxscm.model.scenario import Scenario
from jaxscm.model.state import State, unchecked_state
from jaxscm.model.terms import Context, applied, blaming

_TIMES = 0.0, 0.37, 41.3, 1e12  # At which a steady term must give the same rates.


def checked_terms(scenario: Scenario, start: State) -> str:
    """The digest of the terms' equations, which is empty if there are no terms."""
    if not scenario.terms:
        return ""
    arguments = _stand_ins(scenario, start)
    digests = []
    for name in scenario.terms:
        traced = jax.make_jaxpr(functools.partial(_trial, name, scenario))(*arguments)
        with blaming(name, "rates"), jax.ensure_compile_time_eval():
            digests.append(digest_of(traced))
            require_forward_mode(traced)
            dQ, pace, *_ = map(np.asarray, jaxpr_as_fun(traced)(*jax.tree.leaves(arguments)))
            if pace != 1:
                raise ValueError("it must return rates.plus(...), and leave their alpha at 1")
            if np.isfinite(dQ).all() and not is_symmetric(np, dQ):
                raise ValueError("its dQ/dα is not symmetric; add the transpose, as in A + A.T")
    return "".join(digests)


def moved_by_terms(scenario: Scenario, start: State) -> set[str]:
    """The names of the arrays that the user's terms change. A fixed point needs steady terms."""
    if not scenario.terms:
        return set()
    moved = set()
    with jax.ensure_compile_time_eval():
        fields, state = jax.tree.map(jnp.asarray, _stand_ins(scenario, start))
        present = scenario._with(**fields)
        before = vars(state) | state.extra
        for name, term in present.terms.items():
            nows = (_stand_in_context(present, state._with(alpha=jnp.asarray(x))) for x in _TIMES)
            first, *later = (applied(name, term, "rates", state, now) for now in nows)
            if any(_differ(first, rates) for rates in later):
                raise ValueError(
                    f"The term {name!r} depends on α, and only steady rates have fixed points; "
                    "make it a parameter of the term, or use solve."
                )
            # `plus` hands on the very array that it does not change.
            moved |= {key for key, x in (vars(first) | first.extra).items() if x is not before[key]}
    return moved - {"extra"}


def _differ(one: State, other: State) -> bool:
    pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
    return not all(np.array_equal(x, y, equal_nan=True) for x, y in pairs)


def _stand_ins(scenario: Scenario, start: State) -> tuple[dict[str, Any], State]:
    """Known numbers for the scenario's fields, and a state with no symmetry."""
    # The start may be too special to show an asymmetry, as when Q is diagonal.
    K, M = start.R.shape
    vectors = np.random.default_rng(0).uniform(0, 1, (K + M, K + M + 1)) / (K + M) ** 0.5
    C = vectors[:K] @ vectors.T
    state = unchecked_state(C[:, :K], C[:, K:], 1 + vectors[:K, 0], 1.0, extra=start.extra)
    state = state._with(bias=None if start.bias is None else vectors[:K, 1])
    fields = collections.OrderedDict(  # JAX would sort a plain dict.
        (name, x) for name, x in scenario._stored(VERSION_2).items() if not isinstance(x, bool)
    )
    return jax.tree.map(typical, (fields, state))


def _trial(
    name: str, scenario: Scenario, fields: dict[str, Any], state: State
) -> tuple[Array, ...]:
    """dQ/dα and dα/dα, and then all else that the term computes for a solver."""
    scenario = scenario._with(**fields)
    own = scenario._own_state(state)
    present = scenario._at(state.alpha)
    term = present.terms[name]
    state = state._with(extra={key: x + 0.3 for key, x in own.items()})
    now = _stand_in_context(present, state)
    rates = applied(name, term, "rates", state._with(alpha=jnp.ones(())), now)
    with blaming(name, "speed"):
        return rates.Q, rates.alpha, jnp.max(term.speed()), *jax.tree.leaves((rates, own))


def _stand_in_context(present: Any, state: State) -> Context:
    """`present` is the scenario with each schedule replaced by its value."""
    K, M = state.R.shape
    numbers = np.random.default_rng(1).uniform(0, 1, (K, K + M))
    with jax.ensure_compile_time_eval():
        J = jnp.asarray(numbers)
        N = jnp.asarray(numbers @ numbers.T)
    has_means = state.bias is not None or present._inputs._shape_of_clouds
    return Context(
        present,
        state,
        present.eta,
        eps_g=state.v[0] / 7,
        delta=state.v / 5 if has_means else None,
        J=J,
        N=N,
        delta_x=state.Q * state.v,
        delta_y=state.R + 1,
        delta_delta=state.Q + 1,
        noise_gain=state.Q + 3 if present._rule().is_plain else None,
        slopes=state.Q + 2,
        hidden_error=state.v / 3,
        _moments=_stand_in_moments,
        _overlaps=(state.Q, state.R),
    )


def _stand_in_moments(
    f: AbstractActivation, g: AbstractActivation, rows: Array, columns: Array, overlaps: Array
) -> Moments:
    """No averages, but with their shapes and symmetries, and a trace that holds f and g."""
    (a, da), (b, db) = (
        h._value_and_slope(jnp.diagonal(C) + jnp.sum(h.kinks)) for h, C in ((f, rows), (g, columns))
    )
    return Moments(jnp.outer(a, b) + overlaps, jnp.outer(da, db) + overlaps, jnp.outer(da, b))
