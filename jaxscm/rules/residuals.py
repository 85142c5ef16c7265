"""Whether a loss depends on r = label − output alone, and whether it is made of parabolas in r.

Each saves a dimension: the first in `averages/sectors.py`, and the second in `noise.py`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxscm._core.inputs import typical
from jaxscm._core.modules import cached_by_value
from jaxscm._core.precision import epsilon
from jaxscm.rules.bends import OUTPUTS, Bends
from jaxscm.rules.losses import Loss

OfOutputAndLabel = Callable[[Array, Array], Array]

_SHIFTS = np.sinh(np.linspace(-4, 3.9, 48))[:, None]  # Of the output and the label alike.


class Form(NamedTuple):
    """Each holds for ℓ, for ψ and for ψ²."""

    is_of_residual: bool = False
    has_parabolas: bool = False


def form_of(loss: Loss, digest: str, bends: tuple[int, ...]) -> Form:
    return _form_of(jax.tree.map(typical, loss), digest, bends)


@cached_by_value
def _form_of(loss: Loss, digest: str, bends: tuple[int, ...]) -> Form:
    found = _tried.lower(loss, digest=digest, bends=bends).compile()(loss)
    is_of_residual, is_quadratic = (all(column) for column in np.asarray(found).T)
    return Form(is_of_residual, is_of_residual and is_quadratic)


@functools.partial(jax.jit, static_argnames=("digest", "bends"))
def _tried(loss: Loss, digest: str, bends: tuple[int, ...]) -> Bool[Array, "functions 2"]:
    edges = -Bends.of(loss, bends).offsets
    r = jnp.concatenate([OUTPUTS, edges - epsilon() ** 0.4, edges + epsilon() ** 0.4])

    def verdicts(function: OfOutputAndLabel) -> Bool[Array, " 2"]:
        each = jnp.vectorize(function)
        value, _, _, third = derivatives(lambda r: each(0 * r, r), r)
        moved = jnp.abs(each(_SHIFTS, r + _SHIFTS) - value) / (1 + jnp.abs(value))
        stays = jnp.all(moved < epsilon() ** 0.6)
        return jnp.stack([stays, jnp.all(jnp.abs(third) < epsilon() ** 0.75)])

    functions = loss.value, loss.signal, lambda output, label: loss.signal(output, label) ** 2
    return jnp.stack([*map(verdicts, functions)])


def derivatives(function: Callable[[Array], Array], x: Array) -> list[Array]:
    """Up to the third, of a function that acts on each entry."""

    def slope_of(f: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda x: jax.jvp(f, [x], [jnp.ones_like(x)])[1]

    first = slope_of(function)
    second = slope_of(first)
    return [f(x) for f in (function, first, second, slope_of(second))]
