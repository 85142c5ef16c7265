"""Quadrature rules for averages over a standard normal variable."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import roots_legendre

_legendre = functools.cache(roots_legendre)


def normal_density(z: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)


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
) -> tuple[Float[Array, "*batch n"], Float[Array, "*batch n"]]:
    """Gauss–Legendre with `nodes` nodes on each piece of [−end, end] between sorted breaks."""
    breaks = jnp.clip(breaks, -end, end)
    edge = jnp.full((*breaks.shape[:-1], 1), end)
    lower = jnp.concatenate([-edge, breaks], axis=-1)[..., None]
    upper = jnp.concatenate([breaks, edge], axis=-1)[..., None]
    points, weights = _legendre(nodes)
    z = lower + (upper - lower) * (points + 1) / 2
    weighted = (upper - lower) / 2 * weights * normal_density(z)
    return z.reshape(*edge.shape[:-1], -1), weighted.reshape(*edge.shape[:-1], -1)
