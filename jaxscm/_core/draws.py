"""Random inputs. Random bits are most of a simulation's cost, so each word serves several numbers.

The loops over a word's parts stop XLA from computing the word again for each of them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from numpy.polynomial import chebyshev
from scipy import special

from jaxscm._core.precision import dtype

_ANGLE_BITS = 12
_ANGLES = 2**_ANGLE_BITS
_COSINES = np.cos(2 * np.pi * (np.arange(_ANGLES) + 0.5) / _ANGLES).astype(np.float32)
_REACH = 5.5  # Past the largest of our normal numbers.
_CHI_DEGREE = 24
# From so many degrees of freedom on, the formula of Wilson and Hilferty beats SciPy in the tail.
_MANY_DEGREES = 10**6


def gaussian(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Box and Muller's pairs, with 20 bits for the radius and 12 for the angle.

    They reach 5.4 standard deviations, and their variance is 1 to better than 1e-6.
    """
    words = _words(key, shape, 2)
    level = (words >> _ANGLE_BITS).astype(jnp.int32).astype(jnp.float32)
    radius = jnp.sqrt(-2 * jnp.log((level + 0.5) * 2.0 ** (_ANGLE_BITS - 32)))

    def coordinate(phase: Array) -> Array:
        angle = ((words + phase) & (_ANGLES - 1)).astype(jnp.int32)
        cosines = jnp.asarray(_COSINES).at[angle]
        return radius * cosines.get(mode="promise_in_bounds", wrap_negative_indices=False)

    return _spread(coordinate, [0, _ANGLES // 4], shape)


def binary(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
    words = _words(key, shape, 32)
    return _spread(lambda bit: jnp.where(words >> bit & 1, 1, -1), list(range(32)), shape)


INPUTS = {"gaussian": gaussian, "binary": binary}


class Chi(NamedTuple):
    """Turns a standard normal number into the length of a standard normal vector.

    The one is a smooth function of the other with the same quantile, and a polynomial holds that
    to 1e-5. Unlike in JAX's sampler, no draw is rejected, so the cost is the same for any length.
    """

    coefficients: Float[Array, "degree kinds"]  # Chebyshev's.

    @classmethod
    def of(cls, sizes: Int[np.ndarray, " kinds"]) -> "Chi":
        """For vectors with so many entries, which may be none."""
        x = chebyshev.chebpts1(_CHI_DEGREE + 1)
        z = _REACH * x[:, None]
        k = np.maximum(sizes, 1).astype(float)
        below = special.gammaincinv(k / 2, special.ndtr(z))
        above = special.gammainccinv(k / 2, special.ndtr(-z))
        cubed = k * (1 - 2 / (9 * k) + z * np.sqrt(2 / (9 * k))) ** 3
        squares = np.where(k < _MANY_DEGREES, 2 * np.where(z < 0, below, above), cubed)
        lengths = np.sqrt(squares) * (sizes > 0)
        return cls(jnp.asarray(chebyshev.chebfit(x, lengths, _CHI_DEGREE), dtype()))

    def at(self, normal: Float[Array, "kinds n"]) -> Float[Array, "kinds n"]:
        """By Clenshaw's recurrence."""
        x = normal / _REACH
        terms = self.coefficients[:, :, None]
        last = before = jnp.zeros_like(x)
        for degree in range(_CHI_DEGREE, 0, -1):
            last, before = terms[degree] + 2 * x * last - before, last
        return terms[0] + x * last - before


def _words(key: PRNGKeyArray, shape: tuple[int, ...], numbers_each: int) -> Array:
    return jax.random.bits(key, (math.ceil(math.prod(shape) / numbers_each),), jnp.uint32)


def _spread(number: Callable[[Array], Array], parts: list[int], shape: tuple[int, ...]) -> Array:
    numbers = jax.lax.map(lambda part: number(part).astype(dtype()), np.array(parts, np.uint32))
    return numbers.ravel()[: math.prod(shape)].reshape(shape)
