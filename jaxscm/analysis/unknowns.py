"""What a root finder may change in a state, and what the flow conserves.

A quantity that never changes would give a zero mode, and would let a root finder drift to the fixed
point of another run. Whole fields that nothing moves are left out of the coordinates. The rest are
linear in the coordinates, and `Unknowns.conserved` lists them.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxscm._core.inputs import Verdict, all_concrete, all_of, as_flag, concrete, require
from jaxscm._core.linalg import eigh
from jaxscm._core.precision import full_dot
from jaxscm.flow.coordinates import Coordinates
from jaxscm.model import Scenario, State
from jaxscm.model.bands import with_bands
from jaxscm.model.state import PER_UNIT
from jaxscm.model.term_checks import moved_by_terms


@dataclasses.dataclass(frozen=True)
class Unknowns:
    coordinates: Coordinates
    frozen: tuple[int, ...] = ()  # The units whose first layer stands still.
    constants: tuple[str, ...] = ()  # The terms' own arrays that no term changes.
    # Where the teacher has no length, and so no overlap: in so many directions, and in these bands.
    idle_teachers: int = 0
    teacherless: tuple[int, ...] = ()
    empty: tuple[int, ...] = ()  # The bands that have no directions at all.

    @classmethod
    def of(
        cls, scenario: Scenario, start: State, trains_v: object = None
    ) -> tuple["Unknowns", Verdict]:
        """`start` must have its bands, its momentum and the terms' own state."""
        by_terms = moved_by_terms(scenario, start)
        by_rates, valid = _moved_by_rates(scenario, trains_v)
        moved = {"Q", "R"} | by_terms | by_rates
        moving = tuple(x for x in PER_UNIT if x in moved and getattr(start, x) is not None)
        moving += ("delta_square",) * scenario._adapts
        K, M = start.R.shape
        extra_size = sum(x.size for x in start.extra.values())
        coordinates = Coordinates(
            K, M, moving, extra_size, scenario._inputs._bands, scenario._has_momentum
        )
        frozen = () if by_terms & {"Q", "R"} else _without_rate(scenario, K)
        constants = tuple(sorted(start.extra.keys() - by_terms))
        return cls(coordinates, frozen, constants, *_without_length(scenario)), valid

    def require_free_units(self) -> None:
        """For an analysis that makes up its own start."""
        if self.frozen:
            raise ValueError(
                "A unit whose eta is 0 stays where it starts, so the answer depends on the start; "
                "give your own to fixed_point."
            )

    def conserved(self, scenario: Scenario, state: State) -> Float[Array, " conserved"]:
        """Each is the product of the coordinates with a vector of unit length."""
        upper = np.triu_indices(len(state.Q))
        is_frozen = np.isin(np.arange(len(state.Q)), self.frozen)
        parts = [state.extra[name] for name in self.constants]
        Q, R = state.Q[None], state.R[None]
        inverse = jnp.ones(1)
        if state.Q_bands is not None and state.R_bands is not None and scenario._spectrum:
            Q, R = state.Q_bands, state.R_bands
            inverse = 1 / scenario._spectrum.eigenvalues
            unsummed = (state.Q - Q.sum(axis=0))[upper], state.R - R.sum(axis=0)
            parts += [x / (1 + len(Q)) ** 0.5 for x in unsummed]
        if self.frozen:
            parts += [Q[:, np.triu(np.outer(is_frozen, is_frozen))], R[:, is_frozen]]
        if scenario.spherical:
            parts.append(squared_lengths(scenario, state)[~is_frozen] / jnp.linalg.norm(inverse))
        return jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, parts)])

    def impossible(self, scenario: Scenario, state: State) -> Float[Array, " impossible"]:
        """Overlaps that are zero for any real vectors. Their modes would belong to no run."""
        K, M = state.R.shape
        is_free = ~np.isin(np.arange(K), self.frozen)  # The others are among those conserved.
        idle = jnp.zeros((M, 0))
        if self.idle_teachers:
            idle = eigh(jax.lax.stop_gradient(scenario.T))[1][:, : self.idle_teachers]
        R = state.R[None] if state.R_bands is None else state.R_bands
        Q = state.Q[None] if state.Q_bands is None else state.Q_bands
        is_teacherless = np.isin(np.arange(len(R)), self.teacherless)
        is_empty = np.isin(np.arange(len(R)), self.empty)
        with_teacher = [R[:, is_free]]
        parts = [Q[is_empty][:, np.triu(is_free[:, None] | is_free)]]
        if state.m_student is not None and state.m_teacher is not None and state.m_m is not None:
            with_teacher.append(state.m_teacher)
            parts += [state.m_student[is_empty], state.m_m[is_empty][:, *np.triu_indices(K)]]
        for overlaps in with_teacher:
            parts += [overlaps[is_teacherless], full_dot(overlaps[~is_teacherless], idle)]
        return jnp.concatenate([*map(jnp.ravel, parts)])


def _without_length(scenario: Scenario) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """The last three fields of `Unknowns`, as far as they are known."""
    T, spectrum = concrete(scenario.T), all_concrete(scenario._spectrum)
    idle = 0 if T is None else len(T) - np.linalg.matrix_rank(T, hermitian=True)
    if spectrum is None:
        return int(idle), (), ()
    shares = spectrum.fractions * spectrum.teacher_power, spectrum.fractions
    teacherless, empty = (tuple(np.flatnonzero(x == 0).tolist()) for x in shares)
    return int(idle), teacherless, empty


def _moved_by_rates(scenario: Scenario, trains_v: object) -> tuple[set[str], Verdict]:
    """The fields beside Q and R that the scenario's own rates move.

    Under `jit` and `vmap` their values are not known. `eta_v` is always there, and is then taken to
    be 0. Any other has been given, and is taken not to be.
    """
    trains_v = bool(concrete(scenario.eta_v)) if trains_v is None else as_flag("trains_v", trains_v)
    of_v = "trains_v must say whether eta_v is above 0; leave it out unless eta_v is traced."
    verdicts = [require(lambda _, rate: (rate > 0) == trains_v, of_v, scenario.eta_v)]
    moved = {"v"} if trains_v else set()
    for name, term in scenario._with(terms={})._chain().items():
        if term._moves and name != "eta_v" and concrete(term.speed()) != 0:
            moved.update(term._moves)
            message = f"A traced {name} must be above 0; leave it out if it is 0."
            verdicts.append(require(lambda _, rate: rate > 0, message, term.speed()))
    return moved, all_of(*verdicts)


def _without_rate(scenario: Scenario, K: int) -> tuple[int, ...]:
    """The units that neither learn, nor decay, nor see their teacher drift."""
    of_first_layer = [term.speed() for term in scenario._chain().values() if not term._moves]
    rates = all_concrete([scenario.eta, *of_first_layer])
    if rates is None:
        return ()
    return tuple(np.flatnonzero(np.broadcast_to(sum(rates), K) == 0).tolist())


def squared_lengths(scenario: Scenario, state: State) -> Float[Array, " K"]:
    """w_i · w_i, which a sphere keeps. With a spectrum it is not Q_ii."""
    spectrum = scenario._spectrum
    if spectrum is None:
        return jnp.diagonal(state.Q)
    Q = state.Q_bands
    if Q is None:
        Q = with_bands(spectrum, scenario.T, state).Q_bands
    assert Q is not None
    return jnp.sum(jnp.diagonal(Q, 0, 1, 2) / spectrum.eigenvalues[:, None], axis=0)


def teacher_lengths(scenario: Scenario) -> Float[Array, " M"]:
    """The same for the teacher's vectors."""
    spectrum = scenario._spectrum
    factor = 1 if spectrum is None else jnp.sum(spectrum._teacher_shares / spectrum.eigenvalues)
    return factor * jnp.diagonal(scenario.T)


def with_lengths(scenario: Scenario, state: State, lengths: ArrayLike) -> State:
    """Each unit's vector is scaled to that squared length."""
    factors = jnp.sqrt(lengths / squared_lengths(scenario, state))[:, None]
    changes = {"Q": factors * factors.T * state.Q, "R": factors * state.R}
    if state.Q_bands is not None and state.R_bands is not None:
        changes["Q_bands"] = factors * factors.T * state.Q_bands
        changes["R_bands"] = factors * state.R_bands
    return state._with(**changes)
