"""Quadrature rules for averages over a standard normal variable."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import roots_legendre

_legendre = functools.cache(roots_legendre)


def normal_density(z: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.exp(-0.5 * z * z) * (2 * math.pi) ** -0.5


def reach(resolution: int) -> float:
    """Where a rule ends. It grows with the resolution, so that refining reveals a lost tail."""
    return 8 * (resolution / 32) ** 0.2


@functools.cache
def even_rule(resolution: int) -> tuple[np.ndarray, np.ndarray]:
    """Equally spaced nodes and their weights, which converge exponentially for smooth integrands.

    He_N oscillates with frequency √N, and so does whatever N terms can represent. The spacing
    resolves their product. No node lies at zero, the usual place of a kink.
    """
    spacing = 2 * math.pi / (2 * math.sqrt(resolution) + 4)
    half = math.ceil(reach(resolution) / spacing)
    z = spacing * (np.arange(-half, half) + 0.5)
    weights = np.exp(-0.5 * z * z)
    return z, weights / weights.sum()


def split_rule(
    breaks: Float[Array, "*batch breaks"], nodes: int, end: float
) -> tuple[Float[Array, "*batch pieces nodes"], Float[Array, "*batch pieces nodes"]]:
    """Gauss–Legendre nodes and weights on each piece of [−end, end] between the breaks."""
    breaks = _sorted(jnp.clip(breaks, -end, end))
    edge = jnp.full((*breaks.shape[:-1], 1), end)
    lower = jnp.concatenate([-edge, breaks], axis=-1)
    width = jnp.concatenate([breaks, edge], axis=-1) - lower
    # Without the barrier, XLA sorts the breaks again for every node.
    lower, width = jax.lax.optimization_barrier((lower[..., None], width[..., None]))
    points, weights = _legendre(nodes)
    z = lower + width * ((points + 1) / 2)
    return z, width * (weights / 2) * normal_density(z)


def _sorted(breaks: Float[Array, "*batch n"]) -> Float[Array, "*batch n"]:
    """For a few entries, comparing neighbours is far quicker than XLA's sort."""
    if not 1 <= breaks.shape[-1] <= 4:
        return jnp.sort(breaks)
    entries = list(jnp.unstack(breaks, axis=-1))
    for last in range(len(entries)):
        for i in reversed(range(last)):
            a, b = entries[i : i + 2]
            entries[i : i + 2] = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    return jnp.stack(entries, axis=-1)
