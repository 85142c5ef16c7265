"""The model as a solver sees it: an array, its rates, and how to judge an error in them.

The solver integrates one array y with a row for each student unit. It asks for the rates, for the
costly part of them that it may evaluate seldom, for the times at which they jump, and at the end
for an estimate of what the averages' errors have cost. It needs to know nothing else of the model.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from jaxscm._core.batching import bounded_vmap, leading_vmap
from jaxscm._core.elementary import diagonal
from jaxscm._core.inputs import is_symmetric
from jaxscm._core.linalg import eigvalsh
from jaxscm._core.precision import Scalar, epsilon
from jaxscm.activations.custom import Activation
from jaxscm.activations.named import NamedActivation
from jaxscm.activations.table import ActivationTable
from jaxscm.averages import Errors, Scheme
from jaxscm.averages.accuracy import estimate_errors, pairs_may_err
from jaxscm.averages.network import NetworkAverages
from jaxscm.averages.pair import i3_of_pair
from jaxscm.averages.quadrature import SplitQuadrature
from jaxscm.averages.quartic.base import Estimate
from jaxscm.model import equations
from jaxscm.model.scenario import Scenario
from jaxscm.model.state import State, covariance, is_unreal, symmetric, unchecked_state
from jaxscm.schedules.base import AbstractSchedule
from jaxscm.schedules.custom import Schedule

Rows = Float[Array, "K columns"]  # [Q | R | v | bias | extra | bands]: diffrax pays for each leaf.
Slow = Float[Array, "K K"]

# `relative_error` measures against this many times ε_g: in a plain run, and a differentiated one.
_TAIL = 500, 50
# The same for two units' difference. It grows logistically, so a part δ of it moves y by δ/4.
_DIFFERENCE = 4
_USUAL_SIZE = 5
_MOST_PILED_UP = 100  # The error of a curve over that of its rates.


class System(NamedTuple):
    scenario: Scenario
    averages: NetworkAverages
    fixed_v: Float[Array, " K"] | None  # None if v is trained, and so part of the array.
    extra: dict[str, Array]  # Only its shapes are read.

    @classmethod
    def of(cls, scenario: Scenario, scheme: Scheme, start: State, trains_v: bool) -> "System":
        averages = equations.averages_for(scenario, scheme)
        extra = jax.lax.stop_gradient(start.extra)
        return cls(scenario, averages, None if trains_v else start.v, extra)

    def pack(self, state: State) -> Rows:
        own = state.v if self.fixed_v is None else None, state.bias
        columns, K = [state.Q, state.R, *(x[:, None] for x in own if x is not None)], len(state.Q)
        if state.extra:
            flat = ravel_pytree(state.extra)[0]
            columns.append(jnp.pad(flat, (0, -len(flat) % K)).reshape(K, -1))
        if state.Q_bands is not None and state.R_bands is not None:
            bands = jnp.concatenate([state.Q_bands, state.R_bands], axis=-1)
            columns.append(jnp.moveaxis(bands, 0, -1).reshape(K, -1))
        return jnp.concatenate(columns, axis=1)

    def unpack(self, t: Scalar, y: Rows) -> State:
        """y may lack its bands."""
        K, M, own, head = len(y), len(self.scenario.T), self._own_columns(y), self.head_columns(y)
        v, others = y[:, K + M] if self.fixed_v is None else self.fixed_v, dict[str, Any]()
        if self.scenario.teacher_bias is not None:
            others["bias"] = y[:, own - 1]
        if self.extra:
            flat, unravel = ravel_pytree(self.extra)
            others["extra"] = unravel(y[:, own:head].ravel()[: len(flat)])
        if y.shape[1] > head:
            others |= self._bands(y[:, head:])
        return unchecked_state(y[:, :K], y[:, K : K + M], v, t, **others)

    def _bands(self, columns: Rows) -> dict[str, Array]:
        bands = jnp.moveaxis(columns.reshape(K := len(columns), -1, self.band_count), -1, 0)
        return {"Q_bands": bands[..., :K], "R_bands": bands[..., K:]}

    @property
    def band_count(self) -> int:
        return 0 if self.scenario.inputs is None else len(self.scenario.inputs.eigenvalues)

    def head_columns(self, y: Rows) -> int:
        """How many come before the bands."""
        return self._own_columns(y) + math.ceil(sum(x.size for x in self.extra.values()) / len(y))

    def _own_columns(self, y: Rows) -> int:
        """How many columns have a row for each unit."""
        biased = self.scenario.teacher_bias is not None
        return len(y) + len(self.scenario.T) + (self.fixed_v is None) + biased

    def rates(self, t: Scalar, y: Rows, slow: Slow | None) -> Rows:
        state = self.unpack(t, y)
        return self.pack(equations.derivatives(self.scenario, self.averages, state, slow))

    def rates_by_part(self, t: Scalar, head: Rows, bands: Rows, y: Rows, slow: Slow | None) -> Rows:
        """Near y, whose lengths a sphere keeps. So no band's rates depend on another band."""
        state, near = self.unpack(t, head)._with(**self._bands(bands)), self.unpack(t, y)
        return self.pack(equations.derivatives(self.scenario, self.averages, state, slow, near))

    def rough_rates(self, t: Scalar, y: Rows, slow: Slow | None) -> Rows:
        """Enough for the Jacobian's largest features, and much quicker to differentiate."""
        return self._replace(averages=self.averages.rough()).rates(t, y, slow)

    def eps_g(self, t: Scalar, y: Rows) -> Scalar:
        return equations.eps_g(self.scenario, self.averages, self.unpack(t, y))

    def eps_g_along(
        self, t: Float[Array, " n"], y: Float[Array, "n K columns"], count: Int[Array, ""]
    ) -> Float[Array, " n"]:
        """Only the first `count` are computed, and the others repeat the last of those."""
        size = self.averages.sizes(y.shape[1])[0]
        if self.differentiated:
            return bounded_vmap(self.eps_g, size)(t, y)
        return leading_vmap(self.eps_g, size, count)(t, y)

    def blank_slow(self, y: Rows) -> Slow | None:
        """Zeros in the shape of `slow`, or None if no term is slow."""
        K, scheme = len(y), self.averages.scheme
        return jnp.zeros((K, K)) if has_slow_term(scheme, K, len(self.scenario.T)) else None

    def slow(self, t: Scalar, y: Rows) -> Estimate:
        """The costly part of the rates. It changes slowly, and stays bounded as ε_g → 0."""
        state, T = self.unpack(t, y), self.scenario.T
        # Where units merge, a step's error may leave overlaps that no real vectors have. I4 means
        # nothing there, so it is taken where the units have just merged.
        lowest = eigvalsh(jax.lax.stop_gradient(covariance(state.Q, state.R, T)))[0]
        Q = state.Q - jnp.minimum(lowest + self.rounding(y) / 8, 0) * jnp.eye(len(y))
        C = covariance(Q, state.R, symmetric(T))
        w, kappa = self.scenario._signed_weights(state.v), self.scenario._at(t)._mask_variance()
        return self.averages.excess(C, w, state.bias, kappa)

    def speed(self, t: Scalar, y: Rows) -> Scalar:
        """The order of magnitude of the fastest rate of relaxation."""
        return len(y) * jnp.abs(jnp.add(*self.scenario._speeds(t)))

    def scale(self, y: Rows) -> Scalar:
        return jnp.maximum(jnp.maximum(jnp.abs(y).max(), self.scenario.T.max()), 1)

    def amplification(self, y: Rows) -> Scalar:
        """By how much a relative error of y is worse than usual.

        A small ε_g or overlap is promised absolutely, but may be a difference of large numbers.
        """
        outputs = self.scenario._teacher_weights() ** 2 * diagonal(self.averages.teacher_i2)
        largest = jax.lax.stop_gradient(jnp.maximum(outputs.max(), self.scale(y)))
        return jnp.maximum(largest / _USUAL_SIZE, 1)

    def rounding(self, y: Rows) -> Scalar:
        """The noise in ε_g, and in what is computed from it."""
        return 8 * epsilon() * (len(y) + len(self.scenario.T)) * self.scale(y)

    def relative_error(self, t: Scalar, y: Rows, error: Rows, floor: Scalar) -> Scalar:
        """The largest part that `error` is of a small quantity which decides the run's future.

        Those are ε_g, whose decay is the tail, and the differences between two units, whose growth
        ends a plateau. Each counts as at least `floor`.
        """

        def differences(y: Rows) -> tuple[Array, Array]:
            Q, others = y[:, : len(y)], y[:, len(y) : self._own_columns(y)]
            norms = diagonal(Q)
            lopsided = jnp.abs(others[:, None] - others).max(axis=-1)
            lopsided = jnp.maximum(lopsided, jnp.abs(norms[:, None] - norms))
            return lopsided, jnp.abs(norms[:, None] + norms - 2 * Q)

        tail = _TAIL[self.differentiated] * self.eps_g(t, y)
        parts = [jnp.abs(error).max() / (tail + floor)]
        for change, size in zip(differences(error), differences(y), strict=True):
            parts.append(jnp.max(change / (_DIFFERENCE * size + floor)))
        return jnp.max(jnp.array(parts))

    def seed_error(self, t: Scalar, y: Rows, error: Rows, floor: Scalar) -> Scalar:
        """The same, also for each unit's overlap with the teacher, which may be tiny at first."""
        size, change = (jnp.abs(self.unpack(t, x).R).max(axis=1) for x in (y, error))
        return jnp.maximum(
            self.relative_error(t, y, error, floor), jnp.max(change / (size + floor))
        )

    def is_unreal(self, y: Rows) -> Bool[Array, ""]:
        """The cut equations of a fixed `order` need not keep the overlaps real."""
        Q = y[:, : len(y)]
        asymmetric = ~is_symmetric(jnp, Q) if self.scenario.terms else False
        return (is_unreal(Q) & (self.averages.scheme.order is None)) | asymmetric

    @property
    def differentiated(self) -> bool:
        return self.averages.scheme.differentiated

    @property
    def schedules(self) -> list[AbstractSchedule]:
        return list(self.scenario._schedules().values())

    @property
    def may_hide_features(self) -> bool:
        """A user's schedule or term may hold a pulse or a jump that it does not declare."""
        return has_own_schedule(self.scenario) or bool(self.scenario.terms)

    @property
    def may_chatter(self) -> bool:
        """Steps are also rejected at undeclared jumps in time, but no run gets stuck on those."""
        own = any(isinstance(g, Activation) for g in self.scenario._activations())
        return own or not has_own_schedule(self.scenario)

    @property
    def is_exact(self) -> bool:
        """Whether `errors` would find nothing."""
        return not pairs_may_err(self.averages.scheme, self.scenario._activations())

    def errors(
        self, t: Float[Array, " n"], y: Float[Array, "n K columns"], slack: Scalar
    ) -> Errors:
        """What the pairs' averages may have cost a run through these states, given in order.

        `slack` is an error of the rates that the solver has seen for itself.
        """
        scenario, y = self.scenario, y[..., : self.head_columns(y[0])]
        states = jax.vmap(self.unpack)(t, y)

        def gap(finer: Scheme) -> Scalar:
            reference = equations.averages_for(scenario, finer.without_eta_term())
            at = functools.partial(_gap_in_pairs, scenario, self.averages, reference)
            return bounded_vmap(at, reference.sizes(y.shape[1])[0])(states).max()

        variance = jnp.maximum(states.Q.max(), scenario.T.max())
        errors = estimate_errors(
            self.averages.scheme, None if self.is_exact else gap, None, variance
        )
        # An error in the rates piles up for as long as it lasts, or until the slowest mode relaxes.
        speed = jnp.maximum(*jax.vmap(scenario._speeds)(t))
        elapsed = jnp.sum(jnp.diff(t) * jnp.maximum(speed[1:], speed[:-1]))
        tables = [g for g in (scenario.student, scenario.teacher) if isinstance(g, ActivationTable)]
        return errors._replace(
            table=_MOST_PILED_UP * sum(table.error(variance) for table in tables),
            truncation=jnp.maximum(errors.truncation, slack),
            pairs=jnp.maximum(errors.pairs, slack) * jnp.clip(elapsed, 1, _MOST_PILED_UP),
        )


def state_numbers(scenario: Scenario, start: State) -> int:
    """At least as many as the array has."""
    (K, M), own = start.R.shape, scenario._own_state(start)
    bands = 0 if scenario.inputs is None else len(scenario.inputs.eigenvalues)
    columns = (1 + bands) * (K + M) + 1 + (start.bias is not None)
    return K * columns + sum(x.size + K for x in own.values())


def has_own_schedule(scenario: Scenario) -> bool:
    return any(isinstance(x, Schedule) for x in scenario._schedules().values())


def has_slow_term(scheme: Scheme, K: int, M: int) -> bool:
    return scheme.eta_term is not None and scheme.eta_term.is_slow(K, K + M)


def is_small(scenario: Scenario, scheme: Scheme, K: int) -> bool:
    """Whether the rates are few elementary operations. A user's function may call a library."""
    (*_, f, g), M = scenario._activations(), len(scenario.T)
    return (
        isinstance(f, NamedActivation | ActivationTable)
        and isinstance(g, NamedActivation | ActivationTable)
        and not (has_own_schedule(scenario) or scenario.terms or scenario.surrogate)
        and scenario.inputs is None
        and not any(isinstance(scheme.method(f, h), SplitQuadrature) for h in (f, g))
        and not has_slow_term(scheme, K, M)
        and max(K, M) <= 6
        and max(scheme.resolution, scheme.room) <= 128
    )


def _gap_in_pairs(
    scenario: Scenario, one: NetworkAverages, other: NetworkAverages, state: State
) -> Scalar:
    """The largest gap between two schemes in a weighted I2 or I3, their sums, or the terms."""
    Q, R, v = state.Q, state.R, state.v
    C, w = covariance(Q, R, scenario.T), scenario._signed_weights(v)
    ours, theirs = one.pairs(Q, R, state.bias), other.pairs(Q, R, state.bias)
    i2 = jnp.outer(w, w) * (one.i2(ours) - other.i2(theirs))
    gap = jax.tree.map(jnp.subtract, ours, theirs)
    # I3 sees its middle field only through the outer two, so those two cases stand for all.
    K, norms = len(Q), jnp.diagonal(C)
    first, last = i3_of_pair(gap, norms[:K, None], C[:K]), i3_of_pair(gap, C[:K], norms)
    i3 = jnp.stack([w * first, w * last, one.summed_i3(gap, C, w)]) * v[:, None]
    # The state stands in for the rates that the terms are given, and cancels in the difference.
    added = [
        equations.with_terms(state, equations.context(scenario, x.rough(), state))
        for x in (one, other)
    ]
    speed = jnp.maximum(*scenario._speeds(state.alpha))
    in_terms = jnp.subtract(*(ravel_pytree(x)[0] for x in added)) / jnp.where(speed > 0, speed, 1)
    gaps = [i3, i2, i2.sum() / 2, in_terms]
    return jnp.max(jnp.array([jnp.abs(gap).max() for gap in gaps]))
