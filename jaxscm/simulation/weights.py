"""The weights of one run: drawing them with given overlaps, and letting the teacher drift."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxscm._precision import FULL
from jaxscm._types import Scalar
from jaxscm.dynamics.state import State, covariance

matmul = functools.partial(jnp.matmul, precision=FULL)


class Weights(NamedTuple):
    student: Float[Array, "K dim"]
    v: Float[Array, " K"]
    teacher: Float[Array, "M dim"]
    # teacher = mixture @ frame, with orthonormal rows in the frame. Only a drift needs them.
    mixture: Float[Array, "M M"] | None
    frame: Float[Array, "M dim"] | None


def draw(
    start: State, T: Float[Array, "M M"], dim: int, drifts: bool, key: PRNGKeyArray
) -> Weights:
    """Vectors with exactly these overlaps, in a uniformly random orientation."""
    variances, axes = jnp.linalg.eigh(covariance(start.Q, start.R, T))
    basis, triangle = jnp.linalg.qr(jax.random.normal(key, (dim, len(axes))))
    basis *= jnp.sign(jnp.diagonal(triangle))
    vectors = matmul(axes * jnp.sqrt(jnp.maximum(variances, 0)), basis.T)
    student, teacher = jnp.split(vectors, [len(start.Q)])
    if not drifts:
        return Weights(student, start.v, teacher, None, None)
    left, lengths, frame = jnp.linalg.svd(teacher, full_matrices=False)
    return Weights(student, start.v, teacher, left * lengths, frame)


def drifted(weights: Weights, amount: Scalar, noise: Float[Array, "M dim"]) -> Weights:
    """One step of a random walk that keeps T, and on average shrinks R by exp(−amount)."""
    assert weights.mixture is not None and weights.frame is not None
    spread = jnp.sqrt(-jnp.expm1(-2 * amount) / noise.shape[1])
    moved = jnp.exp(-amount) * weights.frame + spread * noise
    gram_root = jnp.linalg.cholesky(matmul(moved, moved.T))
    frame = matmul(jnp.linalg.inv(gram_root), moved)
    return weights._replace(teacher=matmul(weights.mixture, frame), frame=frame)
