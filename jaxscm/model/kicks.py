"""The covariance of the kick: d times the change of the state in one step of SGD.

With z^c the example's overlaps with the vectors (w, w*, m) in the band c, and a_i the part of the
gradient that a vector takes, the overlap of the vectors i and k in that band is kicked by

    λ_c (a_i δ_i z^c_k + a_k δ_k z^c_i) + λ_c² p_c a_i a_k δ_i δ_k

δ depends on the z^c only through the coordinates e of `rules/pushes.py`. So each z^c is a sum of
its mean at given e and of a Gaussian rest, which needs no nodes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxscm._core.precision import FULL, full_dot
from jaxscm._core.rates import OFF
from jaxscm.averages import Scheme
from jaxscm.inputs.base import Cloud
from jaxscm.model.equations import fields_in, on_sphere
from jaxscm.model.scenario import Scenario
from jaxscm.model.state import State, covariance, symmetric, with_momentum
from jaxscm.rules.by_lines import LineAverages, over_masks
from jaxscm.rules.optimizers import shares
from jaxscm.rules.pushes import Push, pushes
from jaxscm.rules.rule import PerUnit

Matrix = Float[Array, "n n"]


class Impulse(NamedTuple):
    """All of an example that the kick depends on, and it does so linearly."""

    delta: PerUnit
    hidden: PerUnit
    delta_delta: Float[Array, "K K"]  # Times |ξ|²/d, within a cloud.
    delta_z: Float[Array, "K bands vectors"]


def averages_for(scenario: Scenario, scheme: Scheme) -> LineAverages:
    """With a part for each cloud of the inputs."""

    def of_cloud(cloud: Cloud) -> LineAverages:
        teacher = cloud.teacher_fields(symmetric(scenario.T), scenario.teacher_bias)
        return LineAverages(scenario._rule(), teacher, scheme)

    return scenario._inputs._each_cloud(of_cloud)


def kick(present: Any, state: State, impulse: Impulse) -> State:
    """Without what is the same for every example, such as weight decay.

    `present` is the scenario with a number for each schedule.
    """
    K, M = state.R.shape
    eigenvalues, variances = _bands(present)
    h = eigenvalues * impulse.delta_z.swapaxes(0, 1)
    square = eigenvalues * variances * impulse.delta_delta
    step = (_share_of_gradient(present) * present.eta * jnp.ones(K))[:, None]

    moved = step * h
    dQ = moved[..., :K] + moved[..., :K].mT + step * step.T * square
    kicked = jax.tree.map(jnp.zeros_like, state)._with(Q_bands=dQ, R_bands=moved[..., K : K + M])
    kicked = kicked.plus(v=present.eta_v * impulse.hidden)
    if present.eta_bias is not OFF:
        kicked = kicked.plus(bias=present.eta_bias * impulse.delta)
    if present.optimizer is not None and state.m_m is not None:
        time = present.optimizer._memory()
        kicked = kicked._with(
            m_student=(h[..., :K] + step.T * square) / time + moved[..., K + M :].mT,
            m_teacher=h[..., K : K + M] / time,
            m_m=(h[..., K + M :] + h[..., K + M :].mT + square / time) / time,
        )
    if present.spherical:
        banded = _in_bands(state)
        dq, q = (jnp.sum(jnp.asarray(x.Q_bands) / eigenvalues, 0) for x in (kicked, banded))
        kicked = on_sphere(kicked, banded, dq, q)
    assert kicked.Q_bands is not None and kicked.R_bands is not None
    kicked = kicked._with(Q=kicked.Q_bands.sum(axis=0), R=kicked.R_bands.sum(axis=0))
    return kicked._with(Q_bands=None, R_bands=None) if state.Q_bands is None else kicked


def blank_impulse(present: Scenario, state: State) -> Impulse:
    K = len(state.Q)
    bands, vectors, _ = _overlaps(present, state).shape
    return Impulse(jnp.zeros(K), jnp.zeros(K), jnp.zeros((K, K)), jnp.zeros((K, bands, vectors)))


def impulse_covariance(present: Scenario, averages: LineAverages, state: State) -> Matrix:
    """Over the examples, of the entries of the flattened `Impulse`."""
    rule = present._rule()
    K, M = state.R.shape
    G = _overlaps(present, state)

    def of_cloud(cloud: Cloud, averages: LineAverages) -> tuple[Array, Matrix]:
        def masked(mask: PerUnit) -> tuple[Array, Matrix]:
            found = pushes(averages, rule, fields_in(present, state, cloud), state.v, mask)
            with_e = full_dot(cloud.scaled(G[..., : K + M]), found.rows.T)
            shift = cloud.shift(G[..., K : K + M])

            def impulse(numbers: Array) -> Array:
                push = Push.of(numbers, K)
                delta_z = jnp.tensordot(push.delta_e, with_e, (1, 2), precision=FULL)
                if shift is not None:
                    delta_z += push.delta[:, None, None] * shift
                square = cloud.scaled(push.delta_delta)
                return ravel_pytree(Impulse(push.delta, push.hidden, square, delta_z))[0]

            products = jax.vmap(impulse)(jax.vmap(impulse)(found.products).T)
            N = Push.of(found.mean, K).delta_delta
            of_rest = jnp.kron(N, _rest(cloud.scaled(G), with_e))
            return impulse(found.mean), products + jnp.pad(
                of_rest, (len(products) - len(of_rest), 0)
            )

        return masked(jnp.ones(K)) if rule.dropout is None else over_masks(masked, rule.dropout, K)

    inputs = present._inputs
    mean, products = inputs._mean_of_clouds(inputs._each_cloud(of_cloud, averages))
    return products - jnp.outer(mean, mean)


def _rest(G: Float[Array, "bands n n"], with_e: Float[Array, "bands n E"]) -> Matrix:
    """The covariance of all z^c at given e. Those of two bands are independent until then."""
    bands, vectors, _ = G.shape
    apart = jnp.eye(bands)[:, None, :, None] * G[:, :, None]
    known = with_e.reshape(bands * vectors, -1)
    return apart.reshape(len(known), -1) - full_dot(known, known.T)


def _bands(scenario: Scenario) -> tuple[Array | float, Array | float]:
    """λ_c and λ_c p_c. White inputs have one band."""
    spectrum = scenario._spectrum
    if spectrum is None:
        return 1.0, 1.0
    return spectrum.eigenvalues[:, None, None], spectrum._variances[:, None, None]


def _in_bands(state: State) -> State:
    is_split = state.Q_bands is not None
    return state if is_split else state._with(Q_bands=state.Q[None], R_bands=state.R[None])


def _overlaps(scenario: Scenario, state: State) -> Float[Array, "bands vectors vectors"]:
    spectrum = scenario._spectrum
    teacher_shares = jnp.ones(1) if spectrum is None else spectrum._teacher_shares
    banded = _in_bands(state)
    T = teacher_shares[:, None, None] * symmetric(scenario.T)
    C = covariance(banded.Q_bands, banded.R_bands, T)
    return C if state.m_m is None else with_momentum(C, state)


def _share_of_gradient(present: Scenario) -> Array | float:
    """What the weights take of it at once. A momentum passes its part on only over many steps."""
    if present.optimizer is None:
        return 1.0
    of_gradient, of_momentum = shares(present.optimizer)
    return of_gradient if present._has_momentum else of_gradient + of_momentum
