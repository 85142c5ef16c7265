"""The η² term from a fixed sample of all K + M fields, at a cost of (K + M)² per point.

The sample is a scrambled sequence of Sobol (1967), mapped to the fields by a Cholesky factor of
their covariance. It is the same at every step, so the rates stay smooth. Further samples, which are
independent of it, show its error.

With F = g′ g′, it estimates only how weighting by Δ² shifts ⟨F⟩, so its error shrinks with ε_g:

    ⟨F Δ²⟩ = ⟨Δ²⟩ (⟨F⟩ + Σ F Δ²/Σ Δ² − Σ F/points)

Kinks are rounded over 4/√points standard deviations, which keeps the rates smooth.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import ndtri

from jaxscm._core.batching import bounded_vmap
from jaxscm._core.linalg import eigvalsh, whitening
from jaxscm._core.precision import by_precision, full_dot
from jaxscm.activations.base import AbstractActivation
from jaxscm.averages.dropout import Variance
from jaxscm.averages.quartic.base import Bias, Estimate, Network, alike_for_equal_units

# Besides fitting the cache, small products keep XLA's scratch memory from fragmenting the heap.
_BLOCK = 1024
_TEMPORARIES = 32


@dataclass(frozen=True)
class SampledI4:
    """⟨F Δ²⟩ = ⟨Δ²⟩ (⟨F⟩ + the change in F's mean when points are weighted by Δ²).

    Only the change is sampled, so the error shrinks with ε_g and the learned state stays fixed.
    """

    points: int
    # Samples that estimate the error. A single one could agree with the first by chance.
    checks: int = 3

    def prepare(self, teacher: AbstractActivation, T: Float[Array, "M M"], bias: Bias) -> None:
        return None

    def summed(self, network: Network, prepared: None) -> Estimate:
        samples = _normal_points(len(network.C), self.points, 1 + self.checks)
        value = self._from_sample(network, samples[0])
        others = jax.lax.map(functools.partial(self._from_sample, network), samples[1:])
        return Estimate(value, others - value)

    def _from_sample(
        self, network: Network, blocks: Float[Array | np.ndarray, "blocks L block"]
    ) -> Float[Array, "K K"]:
        student, teacher, C, weights, slopes, square, backward, bias, kappa = network
        K = len(slopes)
        # The teacher comes first in the factorisation, so that its fields stay put.
        root = _root(C[::-1, ::-1])[::-1]
        widths = 4 / self.points**0.5 * jnp.linalg.norm(root, axis=1, keepdims=True)

        def sums(normal: Float[Array, "L block"]) -> tuple[Array, Array, Array]:
            fields = full_dot(root, normal) + (0 if bias is None else bias[:, None])
            values, _ = _rounded(student, fields[:K], widths[:K])
            _, slope = _rounded(backward, fields[:K], widths[:K])
            labels, _ = _rounded(teacher, fields[K:], widths[K:])
            error = full_dot(weights[:K], values) + full_dot(weights[K:], labels)
            squares = functools.partial(_squares, kappa, error, -weights[:K, None] * values)
            total = jnp.sum(error**2 + 1e-30) if kappa is None else squares(jnp.ones_like(slope))
            return full_dot(slope, slope.T), squares(slope), total

        per_block = bounded_vmap(sums, _TEMPORARIES * blocks[0].size)(blocks)
        plain, weighted, total = (part.sum(axis=0) for part in per_block)
        change = weighted / total - plain / self.points
        return alike_for_equal_units(square * (slopes + (change + change.T) / 2), network)

    def size(self, K: int, L: int) -> int:
        return _TEMPORARIES * L * self.points

    def is_slow(self, K: int, L: int) -> bool:
        return True


def _squares(
    kappa: Variance, error: Float[Array, " n"], h: Float[Array, "K n"], slope: Float[Array, "K n"]
) -> Float[Array, "K K"]:
    """The sum over points of g′_i g′_k times the squared error, or the square of `dropout.py`."""
    if kappa is None:
        return full_dot(slope * (error**2 + 1e-30), slope.T)
    common = full_dot(slope * (error**2 + kappa * jnp.sum(h * h, axis=0) + 1e-30), slope.T)
    single = full_dot(slope * kappa * h * ((kappa - 1) * h - 2 * error), slope.T)
    second = single.T + 2 * kappa**2 * full_dot(slope * h, (slope * h).T)
    return common + single + second * (1 - np.eye(len(h)))


@functools.lru_cache(maxsize=2)
def _normal_points(
    fields: int, points: int, count: int
) -> Float[np.ndarray, "count blocks L block"]:
    """Independent scramblings: the first gives the value, and the others its error."""
    from scipy.stats import qmc  # Slow to import.

    def sample(seed: int) -> np.ndarray:
        normal = ndtri(qmc.Sobol(fields, seed=seed).random(points).T + 2.0**-31)
        normal -= normal.mean(axis=1, keepdims=True)
        whitened = np.linalg.solve(np.linalg.cholesky(normal @ normal.T / points), normal)
        return whitened.reshape(fields, -1, min(points, _BLOCK)).swapaxes(0, 1)

    return np.stack([sample(points + n) for n in range(count)])


def _root(C: Float[Array, "L L"]) -> Float[Array, "L L"]:
    """A Cholesky factor that exists for equal units, and for a trial step that no vectors have."""
    fixed = jax.lax.stop_gradient(C)
    shift = 2 * jnp.maximum(-eigvalsh(fixed)[0], 0)
    jitter = by_precision(float64=1e-7, float32=1e-4) * fixed.max() + 1e-30
    return whitening(C + (shift + jitter) * jnp.eye(len(C)))[0]


def _rounded(
    g: AbstractActivation, x: Float[Array, "units points"], width: Float[Array, "units 1"]
) -> tuple[Array, Array]:
    """g and g′ with each corner rounded, or the rates would jump as points cross it."""
    value, slope = g._value_and_slope(x)
    for kink, turn in zip(g.kinks, g._turns(), strict=True):
        near = jnp.maximum(1 - jnp.abs(x - kink) / width, 0)
        value += turn * width * near**3 * (4 - near) / 16
        slope -= turn * jnp.sign(x - kink) * near**2 * (3 - near) / 4
    return value, slope
