"""The equations of motion, the generalisation error, and how wrong their averages are."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxscm.averages.methods import Scheme
from jaxscm.averages.network import NetworkAverages
from jaxscm.averages.pair import i3_of_pair
from jaxscm.dynamics.scenario import Scenario
from jaxscm.dynamics.state import State, covariance, symmetric, unchecked_state


def averages_for(scenario: Scenario, scheme: Scheme) -> NetworkAverages:
    return NetworkAverages(scenario.student, scenario.teacher, symmetric(scenario.T), scheme)


def derivatives(scenario: Scenario, averages: NetworkAverages, state: State) -> State:
    """With Δ = Σ_n u_n g*(y_n) − Σ_k v_k g(x_k), noise ζ and δ_i = v_i g′(x_i) (Δ + ζ):

    dR_in/dα = η ⟨δ_i y_n⟩ − (γ + drift) R_in
    dQ_ik/dα = η ⟨δ_i x_k + δ_k x_i⟩ + η² ⟨δ_i δ_k⟩ − 2γ Q_ik
    dv_i/dα  = η_v ⟨g(x_i) Δ⟩
    """
    Q, R, v, K = state.Q, state.R, state.v, len(state.Q)
    eta, decay = scenario.eta, scenario.weight_decay
    C, w = covariance(Q, R, symmetric(scenario.T)), scenario._signed_weights(v)
    pairs = averages.pairs(Q, R)

    delta_z = v[:, None] * averages.summed_i3(pairs, C, w)
    delta_x, delta_y = delta_z[:, :K], delta_z[:, K:]
    dR = eta * delta_y - (decay + scenario.drift) * R
    dQ = eta * (delta_x + delta_x.T) - 2 * decay * Q
    if not scenario.small_eta:
        noise = scenario.noise_std**2 * symmetric(pairs.slopes[:, :K])
        dQ += eta**2 * jnp.outer(v, v) * (averages.summed_i4(C, w) + noise)
    dv = scenario.eta_v * jnp.sum(pairs.values * w, axis=-1)
    return unchecked_state(dQ, dR, dv, jnp.ones_like(state.alpha))


def eps_g(scenario: Scenario, averages: NetworkAverages, state: State) -> Float[Array, ""]:
    """ε_g = ⟨Δ²⟩/2 = Σ_ab w_a w_b I2_ab / 2."""
    w = scenario._signed_weights(state.v)
    error = jnp.sum(jnp.outer(w, w) * averages.i2(averages.pairs(state.Q, state.R))) / 2
    # Rounding can leave it just below zero. Lift the value only: the gradient there is right.
    return error - jax.lax.stop_gradient(jnp.minimum(error, 0))


def disagreement(
    scenario: Scenario, one: NetworkAverages, other: NetworkAverages, state: State
) -> Float[Array, ""]:
    """The largest gap between two schemes in any weighted I2 or I3, or in a sum of them."""
    Q, R, v = state.Q, state.R, state.v
    C, w = covariance(Q, R, scenario.T), scenario._signed_weights(v)
    ours, theirs = one.pairs(Q, R), other.pairs(Q, R)
    i2 = jnp.outer(w, w) * (one.i2(ours) - other.i2(theirs))
    gap = jax.tree.map(jnp.subtract, ours, theirs)
    # I3 sees its middle field only through the outer two, so those two cases stand for all.
    K, norms = len(Q), jnp.diagonal(C)
    first, last = i3_of_pair(gap, norms[:K, None], C[:K]), i3_of_pair(gap, C[:K], norms)
    i3 = jnp.stack([w * first, w * last, one.summed_i3(gap, C, w)]) * v[:, None]
    return jnp.maximum(jnp.abs(i3).max(), jnp.maximum(jnp.abs(i2).max(), jnp.abs(i2.sum() / 2)))
