"""The flow of a student network: the equations of `model/`, on the array of `coordinates.py`."""

import math
from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxscm._core.batching import bounded_vmap, leading_vmap
from jaxscm._core.elementary import diagonal
from jaxscm._core.inputs import is_symmetric
from jaxscm._core.linalg import eigvalsh
from jaxscm._core.modules import assemble, parameters
from jaxscm._core.precision import Scalar
from jaxscm.activations.base import Activations
from jaxscm.activations.custom import Activation
from jaxscm.activations.named import NamedActivation
from jaxscm.activations.table import ActivationTable
from jaxscm.averages import Scheme
from jaxscm.averages.accuracy import pairs_may_err
from jaxscm.averages.methods import UNCHECKED_CAUTION
from jaxscm.averages.quadrature import SplitQuadrature
from jaxscm.averages.quartic.base import Estimate
from jaxscm.flow import reach
from jaxscm.flow.audit import errors_along
from jaxscm.flow.banded import BandedJacobian
from jaxscm.flow.base import MOST_DENSE, Evidence, Flow, Named, Slow, SlowNear
from jaxscm.flow.coordinates import Coordinates, Rows
from jaxscm.flow.jacobians import Jacobian, Twins
from jaxscm.inputs.base import Fields
from jaxscm.model import EVOLVING, Scenario, State, covariance, equations
from jaxscm.model.cusps import steadied
from jaxscm.model.scenario import BiasLayer, SecondLayer
from jaxscm.model.schemes import with_tables
from jaxscm.model.state import is_unreal
from jaxscm.rules.by_pairs import PairAverages
from jaxscm.rules.rule import RuleAverages
from jaxscm.schedules.base import AbstractSchedule
from jaxscm.schedules.custom import Schedule

PROMISE_OVER_RTOL = 1000
_SLOW_TOLERANCE = 80  # In units of rtol.
# `relative_error` measures against this many times ε_g.
_TAIL = 500
_DIFFERENTIATED_TAIL = 50
# The same for two units' difference. It grows logistically, so a part δ of it moves y by δ/4.
_DIFFERENCE = 4
_SWINGING_CAUTION = 6
_MOST_SWINGS = 300
_USUAL_SIZE = 5
_LEAST_LOSS = 0.01
_MOST_BANDED_WORK = 3e9  # Bands × (a band's size)³, as for 100 bands and K = M = 12.


class NetworkFlow(Flow):
    scenario: Scenario
    start: State  # Once it has begun, only the parts that do not move.
    scheme: Scheme
    coordinates: Coordinates = eqx.field(static=True)
    averages: RuleAverages  # None until it has begun.
    formulas: Activations  # Likewise. The activations before `begun` has made tables of any.

    @classmethod
    def of(cls, scenario: Scenario, start: State, scheme: Scheme, coordinates: Coordinates) -> Self:
        """From a problem that has been checked."""
        given = {"scenario": scenario, "start": start, "scheme": scheme, "coordinates": coordinates}
        return assemble(cls, **dict.fromkeys(cls.__dataclass_fields__) | given)

    def changed(self, **changes: object) -> Self:
        return assemble(type(self), **vars(self) | changes)

    def averaged_by(self, scheme: Scheme) -> Self:
        """With this scheme, and with tables for the activations if it asks for them.

        A traced one is left to `begun`, so that slopes are by its numbers and not by a table's.
        """
        scenario = with_tables(self.scenario, scheme, leaves_traced=True)
        return self.changed(scenario=scenario, scheme=scheme)

    def begun(self, differentiated: bool) -> tuple[Self, Scalar, Rows]:
        scheme = replace(self.scheme, differentiated=differentiated)
        scenario = self.scenario
        start = self.start
        if differentiated:
            scenario, start = steadied(scenario, start)
        start = scenario._with_own_state(start)
        scenario = with_tables(scenario, scheme)
        averages = equations.averages_for(scenario, scheme)
        start = equations.with_first_square(scenario, averages, start._symmetrized())
        start = reach.scaled(scenario, reach.begun(scenario, start))
        flow = self.changed(
            scenario=scenario,
            start=self.coordinates.rest(start),
            scheme=scheme,
            averages=averages,
            formulas=self.scenario._activations(),
        )
        return flow, start.alpha, self.coordinates.pack(start)

    def state(self, t: Scalar, y: Rows) -> State:
        return reach.unscaled(self.scenario, self.coordinates.unpack(t, y, self.start))

    def rates(self, t: Scalar, y: Rows, slow: Slow | None) -> Rows:
        return self._rates_at(self.state(t, y), slow)

    def _rates_at(self, state: State, slow: Slow | None, lengths_of: State | None = None) -> Rows:
        rates = equations.derivatives(self.scenario, self.averages, state, slow, lengths_of)
        if self.scenario.optimizer is not None:
            rates = reach.scaled_rates(self.scenario, state, rates)
        return self.coordinates.pack(rates)

    def rough_rates(self, t: Scalar, y: Rows, slow: Slow | None) -> Rows:
        return self.changed(averages=self.averages.rough()).rates(t, y, slow)

    def measure(self, t: Scalar, y: Rows) -> Scalar:
        scenario = self.scenario
        if scenario.classify and scenario._inputs._is_labelled and self.coordinates.K > 1:
            # The rate of errors would cost more than the steps. A loss may pass through zero.
            return jnp.hypot(self.loss(t, y), _LEAST_LOSS)
        return self.goal(t, y)

    def goal(self, t: Scalar, y: Rows) -> Scalar:
        return equations.eps_g(self.scenario, self.averages, self.state(t, y))

    def loss(self, t: Scalar, y: Rows) -> Scalar:
        return equations.loss(self.scenario, self.averages, self.state(t, y))

    def jacobian(self, t: Scalar, y: Rows, slow: SlowNear | None) -> Jacobian:
        if not 0 < self.coordinates.bands * self.coordinates.band_size**3 <= _MOST_BANDED_WORK:
            return super().jacobian(t, y, slow)

        def rates(head: Rows, bands: Rows) -> Rows:
            parts = self.coordinates.band_parts(bands)
            state = self.coordinates.unpack(t, head, self.start)._with(**parts)
            excess = None if slow is None else slow(head)
            # A sphere keeps the lengths that it has at y. So no band's rates depend on another's.
            return self._rates_at(reach.unscaled(self.scenario, state), excess, self.state(t, y))

        return BandedJacobian.of(rates, self.coordinates, y)

    def twins(self, y: Rows) -> Twins:
        return Twins.of(self.coordinates.labels(y.shape[1]))

    def speed(self, t: Scalar) -> Scalar:
        return self.coordinates.K * jnp.abs(jnp.add(*self.scenario._speeds(t)))

    def fastest_rate(self, t: Scalar) -> Scalar:
        """The rates grow with the square of the second layer, which may reach the teacher's."""
        weights = jnp.abs(self.scenario._signed_weights(self.start.v))
        return self.speed(t) * jnp.maximum(weights.max(), 1) ** 2

    def known_stiffness(self, t: Scalar) -> Scalar | None:
        """m · m relaxes at the rate 2/time, and V at 1/square_time."""
        if not (self.scenario._has_momentum or self.scenario._adapts):
            return None
        optimizer = self.scenario._at(t).optimizer
        of_momentum = 2 / optimizer._memory() if optimizer._has_momentum else 0
        return jnp.maximum(of_momentum, 1 / optimizer._square_memory() if optimizer._adapts else 0)

    def relaxation(self, t: Scalar, y: Rows) -> Rows:
        return self.coordinates.pack(reach.relaxation(self.scenario, self.state(t, y)))

    @property
    def schedules(self) -> list[AbstractSchedule]:
        return list(self.scenario._schedules().values())

    @property
    def _has_own_schedule(self) -> bool:
        return any(isinstance(x, Schedule) for x in self.schedules)

    @property
    def is_autonomous(self) -> bool:
        return not (self.schedules or self.scenario.terms)

    def is_driven(self) -> Bool[Array, ""]:
        """Learning itself is in proportion to the error, in any layer."""
        if not (self.scenario._rule().is_plain and self.scenario._has_linear_steps):
            return jnp.array(True)
        terms = self.scenario._chain().values()
        others = [term for term in terms if not isinstance(term, SecondLayer | BiasLayer)]
        return jnp.any(jnp.array(jax.tree.leaves(others)) != 0)

    @property
    def may_hide_features(self) -> bool:
        return self.scenario._has_own_timing()

    @property
    def may_swing(self) -> bool:
        return self.scenario._has_momentum or self.scenario._adapts

    @property
    def may_chatter(self) -> bool:
        """Steps are also rejected at undeclared jumps in time, but no run gets stuck on those."""
        has_own_activation = any(isinstance(g, Activation) for g in self.scenario._activations())
        return has_own_activation or not self._has_own_schedule

    @property
    def _has_slow_term(self) -> bool:
        K = self.coordinates.K
        term = self.scheme.eta_term
        M = 1 if self.scenario._inputs._is_labelled else self.coordinates.M
        return term is not None and term.is_slow(K, K + M)

    def blank_slow(self) -> Slow | None:
        K = self.coordinates.K
        shape = *self.scenario._inputs._shape_of_clouds, K, K
        return jnp.zeros(shape) if self._has_slow_term else None

    def slow(self, t: Scalar, y: Rows) -> Estimate:
        """The costly part of the η² term, which stays bounded as ε_g → 0."""
        state = self.state(t, y)
        T = self.scenario.T
        # Where units merge, a step's error may leave overlaps that no real vectors have. I4 means
        # nothing there, so it is taken where the units have just merged.
        lowest = eigvalsh(jax.lax.stop_gradient(covariance(state.Q, state.R, T)))[0]
        Q = state.Q - jnp.minimum(lowest + self.rounding(y) / 8, 0) * jnp.eye(len(y))
        rule = self.scenario._at(t)._rule()

        def of_cloud(fields: Fields, averages: PairAverages) -> Estimate:
            return averages.slow(rule, fields, state.v)

        found = equations.in_each_cloud(self.scenario, state._with(Q=Q), of_cloud, self.averages)
        return Estimate(found.value, jnp.moveaxis(found.errors, -3, 0))

    def rough_slow(self, t: Scalar, y: Rows) -> Slow:
        scheme = self.scheme.with_coarser_eta_term()
        averages = equations.averages_for(self.scenario, scheme)
        return self.changed(scheme=scheme, averages=averages).slow(t, y).value

    def slow_tolerance(self, rtol: Scalar) -> Scalar:
        """It follows the promise, so that a loose rtol cannot spoil the η² term."""
        matching = jnp.clip(self.scheme.promise / PROMISE_OVER_RTOL, jnp.minimum(1e-9, rtol), rtol)
        least_caution = UNCHECKED_CAUTION if self.scheme.differentiated else 1
        # A momentum passes an error on to the weights for longer than one sample's interval.
        matching /= _SWINGING_CAUTION if self.scenario._has_momentum else 1
        return _SLOW_TOLERANCE * matching / jnp.maximum(self.scheme.caution, least_caution)

    @property
    def slow_lag(self) -> float:
        return self.coordinates.K

    def scale(self, y: Rows) -> Scalar:
        return jnp.maximum(super().scale(y), self.scenario.T.max())

    def unit(self, y: Rows) -> Scalar | float:
        """A class depends on the weights' direction alone, and AdaTron may shrink them for ever."""
        if not self.scenario.classify:
            return 1
        largest = self.coordinates.unit_parts(y)["Q"].max()
        return jnp.where(largest > 0, jnp.minimum(10 * largest, 1), 1)

    def room_to_grow(self, duration: Scalar) -> Scalar | float:
        return self.scenario._room_to_grow(duration)

    def amplification(self, y: Rows, duration: Scalar) -> Scalar:
        """A small ε_g or overlap is promised absolutely, but may be a difference of large ones."""
        largest = self.scale(y)
        if isinstance(self.averages, PairAverages):
            squares = jnp.diagonal(self.averages.network.teacher_i2, axis1=-2, axis2=-1)
            largest = jnp.maximum((self.scenario._teacher_weights() ** 2 * squares).max(), largest)
        factor = jnp.maximum(jax.lax.stop_gradient(largest) / _USUAL_SIZE, 1)
        if self.scenario._has_momentum:  # The longer it swings, the slower it forgets an error.
            scenario = jax.lax.stop_gradient(self.scenario)
            swings = scenario._speeds(duration)[0] * reach.memory_at(scenario, duration) / 2
            factor *= jnp.clip(swings, 1, _MOST_SWINGS)
        if not self.scenario.classify:
            return factor
        # A rate of errors is the root of such a difference. The perceptron's falls as α^(−1/3).
        return factor * jnp.clip(jnp.cbrt(duration / 100), 1, 30)

    def rounding(self, y: Rows) -> Scalar:
        return (self.coordinates.K + self.coordinates.M) * super().rounding(y)

    def relative_error(self, t: Scalar, y: Rows, error: Rows, floor: Scalar) -> Scalar:
        """Of ε_g, whose decay is the tail, and of two units' difference, which ends a plateau."""
        tail = (_DIFFERENTIATED_TAIL if self.scheme.differentiated else _TAIL) * self.measure(t, y)
        parts = [jnp.abs(error).max() / (tail + floor)]
        for change, size in zip(self._differences(error), self._differences(y), strict=True):
            parts.append(jnp.max(change / (_DIFFERENCE * size + floor)))
        return jnp.max(jnp.array(parts))

    def _differences(self, y: Rows) -> tuple[Float[Array, "K K"], Float[Array, "K K"]]:
        """For each two units: their largest difference in a number, and their squared distance."""
        parts = self.coordinates.unit_parts(y)
        Q = parts.pop("Q")
        parts.pop("delta_square", None)
        norms = diagonal(Q)
        others = jnp.column_stack(list(parts.values()))
        lopsided = jnp.abs(others[:, None] - others).max(axis=-1)
        lopsided = jnp.maximum(lopsided, jnp.abs(norms[:, None] - norms))
        return lopsided, jnp.abs(norms[:, None] + norms - 2 * Q)

    def seeds(self, y: Rows) -> Float[Array, " seeds"]:
        """What tells two units apart or two teachers, and each unit's overlap with the teacher."""
        R = self.coordinates.unit_parts(y)["R"]
        teachers = jnp.abs(R[:, :, None] - R[:, None]).max(axis=0)
        parts = *self._differences(y), teachers, jnp.abs(R).max(axis=1)
        return jnp.concatenate([x.ravel() for x in parts])

    @property
    def may_rebound(self) -> bool:
        """While ε_g falls, so does V. That raises the gain, until the learned state is unstable."""
        return self.scenario._adapts and not self.scenario.classify

    def depth(self, t: Scalar, y: Rows) -> Scalar:
        return jnp.abs(equations.signed_eps_g(self.scenario, self.averages, self.state(t, y)))

    def is_impossible(self, y: Rows) -> Bool[Array, ""]:
        Q = self.coordinates.unit_parts(y)["Q"]
        # The cut equations of a fixed `order` need not keep the overlaps real.
        unreal = is_unreal(Q) & (self.scheme.order is None)
        return unreal | ~is_symmetric(jnp, Q) if self.scenario.terms else unreal

    @property
    def is_exact(self) -> bool:
        return not pairs_may_err(self.scheme, self.scenario._activations())

    def audit(self, evidence: Evidence) -> tuple[Bool[Array, ""], Named]:
        states = jax.vmap(self.state)(evidence.times, self.saved(evidence.states))
        errors = errors_along(
            self.scenario, self.scheme, self.averages, self.formulas, states, evidence
        )
        return errors.worst <= self.scheme.promise, errors._asdict()

    def saved(self, y: Rows) -> Rows:
        return self.coordinates.head(y)

    def over_time(
        self, t: Float[Array, " n"], saved: Float[Array, "n K head"], distinct: Int[Array, ""]
    ) -> Named:
        states = reach.finished(jax.vmap(self.state)(t, saved))
        results: dict[str, Any] = {name: getattr(states, name) for name in EVOLVING}
        if states.bias is None:
            results["bias"] = jnp.zeros_like(states.v)
        size = self._sizes[0]
        measures = {"eps_g": self.goal}
        if not self.scenario._rule().is_plain:  # Otherwise it follows from ε_g.
            measures["loss"] = self.loss
        for name, measure in measures.items():
            if self.scheme.differentiated:
                results[name] = bounded_vmap(measure, size)(t, saved)
            else:
                results[name] = leading_vmap(measure, size, distinct)(t, saved)
        return results

    def final(self, t: Scalar, y: Rows) -> Named:
        return parameters(reach.finished(self.state(t, y)))

    @property
    def size(self) -> int:
        return self.coordinates.size

    @property
    def implicit_cost(self) -> int:
        """A momentum adds unknowns that are not saved."""
        unknowns = (
            self.coordinates.head_size + self.coordinates.has_momentum * self.coordinates.band_size
        )
        return max(super().implicit_cost, min(unknowns, MOST_DENSE))

    @property
    def saved_size(self) -> int:
        return self.coordinates.head_size

    @property
    def _sizes(self) -> tuple[int, int]:
        *_, student, teacher = self.scenario._activations()
        return self.scheme.sizes(student, teacher, self.coordinates.K, self.coordinates.M)

    @property
    def work(self) -> int:
        return math.prod(self.scenario._inputs._shape_of_clouds) * self._sizes[1]

    @property
    def is_small(self) -> bool:
        """Never with a user's function, which may call a library."""
        scenario = self.scenario
        scheme = self.scheme
        *_, f, g = scenario._activations()
        return (
            isinstance(f, NamedActivation | ActivationTable)
            and isinstance(g, NamedActivation | ActivationTable)
            and not (self.may_hide_features or scenario.surrogate or self.coordinates.bands)
            and not any(isinstance(scheme.method(f, h), SplitQuadrature) for h in (f, g))
            and (scenario.optimizer is None or scenario.optimizer._is_built_in)
            and not self._has_slow_term
            and (scheme.lines is None or scheme.lines.is_small)
            and max(self.coordinates.K, self.coordinates.M) <= 6
            and max(scheme.resolution, scheme.room) <= 128
        )
