"""The equations, linearised about the learned state Q = R = T with v = u.

With E = Q − R − Rᵀ + T, the overlaps of the units' errors, and A_ik = u_i u_k ⟨g′_i g′_k⟩:

    dE_ik/dα = −η (AE + EA)_ik + η² Σ_nm u_i u_k u_n u_m ⟨g′_i g′_k g′_n g′_m⟩ E_nm
    d(R − T)/dα = −η H (R − T) + terms in E
    ε_g = tr(AE)/2 + terms of second order in R − T

H is the Hessian of ε_g within the teacher's span. E moves on its own, so the eigenvalues are those
of its equation and of −ηH. All matrices here are in orthonormal coordinates, and so symmetric.

With momentum, each eigenvector of A is a damped oscillator. Two with the eigenvalues a and b swing
out of step. So in a steady state their part of E is damped by a + b + η time (a − b)²/2.

With a spectrum, band c has the first term times λ_c and the second times p_c λ_c². A mode of E that
stands still does so in each band, and summing those equations over λ_c gives the one above with η
times the mean eigenvalue.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxscm._core.batching import bounded_vmap
from jaxscm._core.linalg import eigh, whitening
from jaxscm._core.precision import Scalar, epsilon, full_dot
from jaxscm.activations.base import AbstractActivation
from jaxscm.averages import Scheme
from jaxscm.averages.grids import split_rule
from jaxscm.averages.network import NetworkAverages
from jaxscm.averages.quartic.base import symmetric_from_upper
from jaxscm.model import Scenario, covariance, symmetric

# ⟨g′(σz)^p z^q⟩ for p ≤ 4 and q ≤ 2.
SlopeMoments = Float[Array, "*units 5 3"]


class Linearization(NamedTuple):
    damping: Float[Array, "n n"]  # E → AE + EA
    kicks: Float[Array, "n n"]  # The η² term.
    null_modes: Float[Array, "n n"]  # Projects onto the modes of E outside the range of A.
    hessian: Float[Array, "m m"]
    detuning: Float[Array, "n n"]  # E → A²E − 2AEA + EA², which is (a − b)² E.


@functools.partial(jax.jit, static_argnums=2)
def slope_moments(
    g: AbstractActivation, variances: Float[Array, " units"], fine: bool
) -> SlopeMoments:
    def of_unit(std: Scalar) -> SlopeMoments:
        breaks = jnp.append(g.kinks / std, 0)
        z, weights = map(jnp.ravel, split_rule(breaks, *((1024, 16.0) if fine else (384, 12.0))))
        slope = g._value_and_slope(std * z)[1]
        slopes = jnp.stack([weights * slope**p for p in range(5)])
        return full_dot(slopes, jnp.stack([z**q for q in range(3)], axis=1))

    return jax.vmap(of_unit)(jnp.sqrt(variances))


@jax.jit
def of_symmetric_modes(moments: SlopeMoments, u: Scalar, K: Any) -> Linearization:
    """For an isotropic teacher, where E and R have one value on the diagonal and one off it."""
    m1, m2, m3, m4 = moments[1:, 0]

    def block(on: Scalar, mixed: Scalar, off: Scalar) -> Float[Array, "2 2"]:
        mixed = jnp.sqrt(K - 1) * mixed
        return u**2 * jnp.array([[on, mixed], [mixed, off]])

    kicks = block(
        m4 + (K - 1) * m2**2,
        2 * m3 * m1 + (K - 2) * m2 * m1**2,
        2 * m2**2 + 4 * (K - 2) * m2 * m1**2 + (K - 2) * (K - 3) * m1**4,
    )
    hessian = block(
        moments[2, 2] + (K - 1) * moments[1, 1] ** 2,
        moments[1, 2] * m1,
        m2 + moments[1, 1] ** 2 + (K - 2) * m1**2,
    )
    # A is singular only if g is linear, and ε_g then feels the sum of all entries of E alone.
    ones = jnp.array([1, jnp.sqrt(K - 1)]) / jnp.sqrt(K)
    null_modes = (m2 - m1**2 <= _singular() * m2) * (jnp.eye(2) - jnp.outer(ones, ones))
    damping = 2 * block(m2, m1**2, m2 + (K - 2) * m1**2)
    # A symmetric E commutes with A.
    return Linearization(damping, u**2 * kicks, null_modes, hessian, jnp.zeros((2, 2)))


@jax.jit
def of_orthogonal_teachers(moments: SlopeMoments, u: Float[Array, " K"]) -> Linearization:
    """The fields are independent, so each average is a product of moments."""
    K = len(u)
    units = np.arange(K)
    A = jnp.outer(u, u) * _product(moments, [units[:, None], units], [])
    i, k = np.triu_indices(K)
    factor = np.where(i == k, 1, 2**0.5) * u[i] * u[k]
    kicks = jnp.outer(factor, factor) * _product(moments, [i[:, None], k[:, None], i, k], [])
    i, n = np.indices((K, K)).reshape(2, -1)
    hessian = jnp.outer(u[i], u[i]) * _product(moments, [i[:, None], i], [n[:, None], n])
    return _assembled(A, kicks, hessian)


def _product(
    moments: SlopeMoments, slopes: Sequence[Int[np.ndarray, "..."]], fields: Sequence[Any]
) -> Array:
    """⟨Π g′_a Π z_b⟩, for the units a in `slopes` and b in `fields`."""
    units, product = [jnp.asarray(x) for x in (*slopes, *fields)], jnp.ones(())
    for n, unit in enumerate(units):
        equal = [(unit == other).astype(int) for other in units]
        p, q = sum(equal[: len(slopes)]), sum(equal[len(slopes) :])
        product *= jnp.where(sum(equal[:n]) > 0, 1, moments[unit, p, q])
    return product


def of_any_teacher(scheme: Scheme, scenario: Scenario) -> Linearization:
    """From the averages of the equations themselves, by differentiating them."""
    T, K = symmetric(scenario.T), len(scenario.T)
    u = jnp.asarray(scenario._teacher_weights())
    averages = NetworkAverages(scenario._activations(), T, scheme)
    w = scenario._signed_weights(u)
    pairs_size, size = averages.sizes(K)

    def kicks(E: Float[Array, " n"]) -> Float[Array, " n"]:
        Q = T + _unpack(E, K)
        D = averages.summed_i4(averages.network(covariance(Q, T, T), w, averages.pairs(Q, T)))
        return _pack(jnp.outer(u, u) * D)

    def gradient(d: Float[Array, " m"]) -> Float[Array, " m"]:
        """Of ε_g, where the units' errors are d in an orthonormal basis of the teacher's span."""
        shift = full_dot(d.reshape(K, K), basis.T)
        Q, R = T + shift + shift.T, T + shift
        pull = u[:, None] * averages.summed_i3(averages.pairs(Q, R), covariance(Q, R, T), w)[:, K:]
        return -full_dot(pull, inverse.T).ravel()

    def jacobian(function: Callable, count: int, size: int) -> Array:
        def along(direction: Array) -> Array:
            return jax.jvp(function, (jnp.zeros(count),), (direction,))[1]

        return symmetric(bounded_vmap(along, size)(jnp.eye(count)))

    basis, inverse = whitening(T)
    A = jnp.outer(u, u) * averages.pairs(T, T).slopes[:, :K]
    hessian = jacobian(gradient, K * K, pairs_size)
    return _assembled(A, jacobian(kicks, K * (K + 1) // 2, size), hessian)


def _assembled(A: Float[Array, "K K"], kicks: Array, hessian: Array) -> Linearization:
    def as_matrix(linear: Callable) -> Float[Array, "n n"]:
        return jax.vmap(lambda E: _pack(linear(_unpack(E, len(A)))))(jnp.eye(len(kicks)))

    def commutator(E: Float[Array, "K K"]) -> Float[Array, "K K"]:
        return full_dot(A, E) - full_dot(E, A)

    values, vectors = eigh(jax.lax.stop_gradient(A))
    in_range = full_dot(vectors * (values > _singular() * values[-1]), vectors.T)
    damping = as_matrix(lambda E: 2 * symmetric(full_dot(A, E)))
    null_modes = as_matrix(lambda E: E - full_dot(in_range, full_dot(E, in_range)))
    detuning = as_matrix(lambda E: commutator(commutator(E)))
    return Linearization(damping, kicks, null_modes, hessian, detuning)


def _singular() -> float:
    return epsilon() ** 0.7


def _pack(E: Float[Array, "K K"]) -> Float[Array, " n"]:
    i, k = np.triu_indices(len(E))
    return E[i, k] * np.where(i == k, 1, 2**0.5)


def _unpack(entries: Float[Array, " n"], K: int) -> Float[Array, "K K"]:
    return symmetric_from_upper(entries, K) * np.where(np.eye(K), 1, 0.5**0.5)
