"""The equations of motion of Saad and Solla (1995), and the generalisation error.

As d → ∞, the student's fields x and the teacher's y are jointly Gaussian with the covariance
C = [[Q, R], [Rᵀ, T]]. So the mean change of Q and R in one SGD step depends on C alone, and its
fluctuations vanish.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxscm._core.elementary import diagonal
from jaxscm._core.precision import Scalar
from jaxscm.averages import Scheme
from jaxscm.averages.network import moments_between
from jaxscm.inputs.base import Cloud, Fields
from jaxscm.model import bands, optimized
from jaxscm.model.bands import Band
from jaxscm.model.scenario import Scenario
from jaxscm.model.state import MOMENTUM, State, symmetric
from jaxscm.model.terms import Context, applied
from jaxscm.rules.by_lines import LineAverages
from jaxscm.rules.by_pairs import PairAverages
from jaxscm.rules.rule import Drive, RuleAverages

Tree = TypeVar("Tree")
Excess = Float[Array, "*clouds K K"] | None


def learns_by_lines(scheme: Scheme) -> bool:
    return scheme.lines is not None and scheme.lines.learning is not None


def averages_for(scenario: Scenario, scheme: Scheme) -> RuleAverages:
    """With a part for each cloud of the inputs."""
    rule = scenario._rule()

    def of_cloud(cloud: Cloud) -> RuleAverages:
        teacher = cloud.teacher_fields(symmetric(scenario.T), scenario.teacher_bias)
        if learns_by_lines(scheme):
            return LineAverages(rule, teacher, scheme)
        return PairAverages(scenario._activations(), rule, teacher, scheme)

    return scenario._inputs._each_cloud(of_cloud)


def in_each_cloud(
    scenario: Scenario, state: State, function: Callable[..., Tree], *arguments: Any
) -> Tree:
    """`function(fields, *arguments)`. The arguments and the result have a part for each cloud."""

    def of_cloud(cloud: Cloud, *own: Any) -> Tree:
        return function(fields_in(scenario, state, cloud), *own)

    return scenario._inputs._each_cloud(of_cloud, *arguments)


def fields_in(scenario: Scenario, state: State, cloud: Cloud) -> Fields:
    teacher = cloud.teacher_fields(symmetric(scenario.T), scenario.teacher_bias)
    return cloud.fields(state.Q, state.R, state.bias, teacher)


def derivatives(
    scenario: Scenario,
    averages: RuleAverages,
    state: State,
    excess: Excess = None,
    lengths_of: State | None = None,
) -> State:
    """With δ_i of `rules/rule.py`:

    dR_in/dα = η_i ⟨δ_i y_n⟩                                     + the terms
    dQ_ik/dα = η_i ⟨δ_i x_k⟩ + η_k ⟨δ_k x_i⟩ + η_i η_k ⟨δ_i δ_k⟩ + the terms

    `excess` is the costly part of ⟨δ_i δ_k⟩, if the solver knows it; see `NetworkAverages.excess`.
    A sphere takes the weights' lengths from the bands of `lengths_of`, if that is given.
    """
    now = context(scenario, averages, state, excess)
    if scenario.optimizer is not None:
        return _with_optimizer(now)
    if state.Q_bands is None or (spectrum := scenario._spectrum) is None:
        rates = _rates(now)
        return on_sphere(rates, state, rates.Q, state.Q) if scenario.spherical else rates

    def of_band(band: Band) -> State:
        return _rates(_in_band(now, band))

    each = bands.bands_of(spectrum, scenario.T, state)
    moved = jax.vmap(of_band)(each)
    whole = of_band(Band(state.Q, state.R, each.pulled.sum(axis=0), each.kicked.sum()))
    rates = whole._with(Q_bands=moved.Q, R_bands=moved.R)
    if scenario.spherical:
        weights = bands.euclidean(spectrum, scenario.T, state, lengths_of or state)
        rates = on_sphere(rates, state, of_band(weights).Q, weights.Q)
    assert rates.Q_bands is not None and rates.R_bands is not None
    return rates._with(Q=rates.Q_bands.sum(axis=0), R=rates.R_bands.sum(axis=0))


def _rates(now: Context) -> State:
    eta = jnp.reshape(now.eta, (-1, 1))  # One for all units, or one for each.
    dR = eta * now.delta_y
    dQ = eta * now.delta_x + (eta * now.delta_x).T + eta * eta.T * now.delta_delta
    return with_terms(now.state._at_rest()._with(Q=dQ, R=dR), now)


def _with_optimizer(now: Context) -> State:
    """The equations of `optimized.py` in each band, and the terms."""
    scenario = now.scenario
    state = now.state
    T = symmetric(scenario.T)
    momentum = {name: getattr(state, name) for name in MOMENTUM}

    def of_band(overlaps: dict[str, Any], directions: optimized.Directions) -> State:
        own = state._with(**overlaps, Q_bands=None, R_bands=None)
        band = dataclasses.replace(now, state=own, noise_gain=None)  # N has the label noise.
        rates = with_terms(optimized.band_rates(band, directions), band)
        return on_sphere(rates, own, rates.Q, own.Q) if scenario.spherical else rates

    spectrum = scenario._spectrum
    if spectrum is None:
        rates = of_band(jax.tree.map(lambda x: x[0], momentum), optimized.Directions(1, 1, T))
        banded = jax.tree.map(lambda x: x[None], {name: getattr(rates, name) for name in MOMENTUM})
    else:
        teacher = spectrum._teacher_shares[:, None, None] * T
        directions = optimized.Directions(spectrum.eigenvalues, spectrum._variances, teacher)
        each = jax.vmap(of_band)({"Q": state.Q_bands, "R": state.R_bands, **momentum}, directions)
        # All bands agree on the rates of v and of the biases.
        rates = jax.tree.map(lambda x: x[0], each)._with(Q=each.Q.sum(axis=0), R=each.R.sum(axis=0))
        banded = {"Q_bands": each.Q, "R_bands": each.R} | {x: getattr(each, x) for x in MOMENTUM}
    return rates._with(**banded, delta_square=optimized.square_rate(now))


def with_first_square(scenario: Scenario, averages: RuleAverages, start: State) -> State:
    """A V that the optimiser needs and the start lacks begins at its mean."""
    if not scenario._adapts or start.delta_square is not None:
        return start
    return start._with(delta_square=at_least_zero(diagonal(context(scenario, averages, start).N)))


def with_terms(rates: State, now: Context) -> State:
    for name, term in now.scenario._chain().items():
        rates = applied(name, term, "rates", rates, now)
    return rates


def _in_band(now: Context, band: Band) -> Context:
    delta_z = bands.times(now.J, band.pulled)
    K = len(band.Q)
    return dataclasses.replace(
        now,
        state=now.state._with(Q=band.Q, R=band.R, Q_bands=None, R_bands=None),
        delta_x=delta_z[:, :K],
        delta_y=delta_z[:, K:],
        delta_delta=band.kicked * now.delta_delta,
        noise_gain=None if now.noise_gain is None else band.kicked * now.noise_gain,
        N=band.kicked * now.N,
    )


def on_sphere(rates: State, state: State, dq: Float[Array, "K K"], q: Float[Array, "K K"]) -> State:
    """Takes away the rate μ_i at which each unit's length √q_ii would grow."""
    growth = (diagonal(dq) / (2 * diagonal(q)))[:, None]
    Q, R = ("Q", "R") if rates.Q_bands is None else ("Q_bands", "R_bands")
    changes = {Q: -(growth + growth.T) * getattr(state, Q), R: -growth * getattr(state, R)}
    if state.m_student is not None:
        changes["m_student"] = -growth.T * state.m_student
    return rates.plus(**changes)


def context(
    scenario: Scenario, averages: RuleAverages, state: State, excess: Excess = None
) -> Context:
    """The averages at a state. XLA drops those that no term reads."""
    K = len(state.Q)
    present = scenario._at(state.alpha)
    drive = _drive(present, averages, state, excess)
    N = drive.delta_delta
    if drive.noise_gain is not None:
        N += present.noise_std**2 * drive.noise_gain
    error: Any = signed_eps_g(scenario, averages, state) if scenario.terms else None
    return Context(
        present,
        state,
        present.eta,
        eps_g=error,  # No built-in term reads it.
        delta=drive.delta,
        J=drive.J,
        N=N,
        delta_x=drive.delta_z[:, :K],
        delta_y=drive.delta_z[:, K:],
        delta_delta=drive.delta_delta,
        noise_gain=drive.noise_gain,
        slopes=drive.slopes,
        hidden_error=drive.hidden,
        _moments=lambda *pair: moments_between(averages.scheme, *pair),
        _overlaps=(state.Q, state.R),
    )


def _drive(present: Scenario, averages: RuleAverages, state: State, excess: Excess) -> Drive:
    """Over all inputs. So z includes each cloud's mean, and δ δᵀ is weighted by |ξ|²/d."""
    rule = present._rule()

    def of_cloud(cloud: Cloud, averages: RuleAverages, excess: Excess) -> Drive:
        drive = averages.drive(rule, fields_in(present, state, cloud), state.v, excess)
        shift = cloud.shift(jnp.vstack([state.R, symmetric(present.T)]))
        if shift is not None and drive.delta is not None:
            drive = drive._replace(delta_z=drive.delta_z + jnp.outer(drive.delta, shift))
        if present.optimizer is not None:  # It needs the mean gradient's overlap with m as well.
            drive = drive._replace(J=cloud.mean_gradient(drive.J, drive.delta))
        weighted = jnp.zeros_like if present.small_eta else cloud.scaled
        delta_delta, noise_gain = jax.tree.map(weighted, (drive.delta_delta, drive.noise_gain))
        return drive._replace(delta_delta=delta_delta, noise_gain=noise_gain)

    return present._inputs._mean_of_clouds(present._inputs._each_cloud(of_cloud, averages, excess))


def eps_g(scenario: Scenario, averages: RuleAverages, state: State) -> Scalar:
    return at_least_zero(signed_eps_g(scenario, averages, state))


def signed_eps_g(scenario: Scenario, averages: RuleAverages, state: State) -> Scalar:
    """Rounding can leave it just below zero."""
    rule = scenario._rule()
    each = in_each_cloud(scenario, state, lambda x, own: own.eps_g(rule, x, state.v), averages)
    return scenario._inputs._mean_of_clouds(each)


def loss(scenario: Scenario, averages: RuleAverages, state: State) -> Scalar:
    rule = scenario._at(state.alpha)._rule()
    each = in_each_cloud(scenario, state, lambda x, own: own.loss(rule, x, state.v), averages)
    return scenario._inputs._mean_of_clouds(each)


def at_least_zero(error: Scalar) -> Scalar:
    """Lifts a value that rounding has made negative. Its gradient is right, and stays."""
    return error - jax.lax.stop_gradient(jnp.minimum(error, 0))
