"""An activation as data, so that one compiled program serves every function.

g and g′ are each a polynomial on short pieces. The pieces run outward from each kink, or from zero,
and are numbered by the leading bits of the float `distance + 4`. So they are 1/16 wide at first,
double in width as the distance does, and reach past the fields of a run that diverges.

Each piece records how far off it is. That shows a function with too fine a detail, and a norm that
has outgrown the table.
"""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from jaxscm._core.precision import Scalar, full_dot
from jaxscm._core.settings import with_default_settings
from jaxscm.activations.base import AbstractActivation
from jaxscm.activations.inspection import sample
from jaxscm.activations.named import Values

_TERMS, _BITS, _OCTAVES = 7, 6, 14
_SHIFT = 4.0  # A power of two.
_PIECES = _OCTAVES << _BITS  # On each side of a kink.
# Within a piece, from −½ to ½: Chebyshev's nodes, and then the points where the fit is checked.
_NODES = np.cos(np.pi * (np.arange(_TERMS) + 0.5) / _TERMS) / 2
_CHECKS = np.array([-0.499, 0.499])


class ActivationTable(AbstractActivation):
    """Its rows are ordered by kink, then by side, and then outward."""

    values: Float[Array, "rows terms"]  # The highest power first.
    slopes: Float[Array, "rows terms"]
    # The least |x| at which a piece is off by more than 1e-16, 1e-15, … 0.1 of the value or of 1.
    limits: Float[Array, " 16"]
    _kinks: Float[Array, " kinks"]
    _steps: Float[Array, " kinks"] | None  # How far g jumps at each kink, if it does.

    @property
    def kinks(self) -> Float[Array, " kinks"]:
        return self._kinks

    def _jumps(self) -> Float[Array | np.ndarray, " kinks"]:
        return np.zeros(len(self.kinks)) if self._steps is None else self._steps

    def _apply(self, x: Values) -> Values:
        return self._value_and_slope(x)[0]

    def _value_and_slope(self, x: Values) -> tuple[Values, Values]:
        return _looked_up(self.values, self.slopes, self.kinks, x)

    def is_within(self, tolerance: float, variance: float) -> bool:
        return bool(self.error(variance, np) <= tolerance)

    def error(self, variance: ArrayLike, xp: ModuleType = jnp) -> Scalar:
        """Roughly how far off an average over a field of this variance is."""
        weights = xp.exp(-0.5 * xp.asarray(self.limits) ** 2 / xp.maximum(variance, 1e-30))
        return xp.max(10.0 ** np.arange(-15, 1) * weights)


@jax.jit
def _looked_up(
    values: Array, slopes: Array, kinks: Float[Array, " kinks"], x: Values
) -> tuple[Values, Values]:
    rows, t = _located(kinks, x)

    def polynomial(table: Float[Array, "rows terms"]) -> Values:
        return _by_horner(table.at[rows].get(mode="promise_in_bounds"), t)

    return polynomial(values), polynomial(slopes)


@jax.custom_jvp
def _by_horner(terms: Float[Array, "*shape terms"], t: Values) -> Values:
    return _summed(jnp.unstack(terms, axis=-1), t)


@functools.partial(_by_horner.defjvp, symbolic_zeros=True)
@with_default_settings
def _by_horner_jvp(primals: PyTree, tangents: PyTree) -> tuple[Values, Values]:
    """Reverse mode then keeps no partial sum."""
    terms, t = primals
    d_terms, dt = tangents
    change = jnp.zeros_like(t)
    if not isinstance(dt, SymbolicZero):
        *higher, _ = jnp.unstack(terms, axis=-1)
        change += dt * _summed([(len(higher) - n) * term for n, term in enumerate(higher)], t)
    if not isinstance(d_terms, SymbolicZero):
        change += _summed(jnp.unstack(d_terms, axis=-1), t)
    return _by_horner(terms, t), change


def _summed(terms: Sequence[Values], t: Values) -> Values:
    return functools.reduce(lambda total, term: total * t + term, terms)


def _located(kinks: Float[Array, " kinks"], x: Values) -> tuple[Int[Array, "*shape"], Values]:
    """The row of the piece that holds x, and where in it x lies."""
    offset, first_row = x - kinks[0] if len(kinks) else x, jnp.uint32(0)
    for n in range(1, len(kinks)):
        nearer = jnp.abs(x - kinks[n]) < jnp.abs(offset)
        offset = jnp.where(nearer, x - kinks[n], offset)
        first_row = jnp.where(nearer, 2 * n * _PIECES, first_row)
    shifted = jnp.where(offset < 0, -offset, offset) + _first_shifted(kinks)
    info, integer = jnp.finfo(x.dtype), np.dtype(f"int{8 * x.dtype.itemsize}")
    bits, dropped = jax.lax.stop_gradient(shifted).view(integer), info.nmant - _BITS
    piece = (bits >> dropped) - (int(np.array(_SHIFT, x.dtype).view(integer)) >> dropped)
    begins = (bits >> dropped << dropped).view(x.dtype)
    # Negating the exponent gives 1/width with no division.
    inverse_width = (2 * info.maxexp - 2 + _BITS - (bits >> info.nmant) << info.nmant).view(x.dtype)
    row = jnp.clip(piece, 0, _PIECES - 1).astype(np.uint32) + (offset < 0) * np.uint32(_PIECES)
    return first_row + row, (shifted - begins) * inverse_width - 0.5


def _first_shifted(kinks: Any) -> float:
    """A smooth function's first piece has zero in its middle, so no seam lies at a tiny norm."""
    return _SHIFT if len(kinks) else _SHIFT * (1 + 0.5 / 2**_BITS)


def tabulate(g: AbstractActivation) -> ActivationTable:
    """With NumPy, unless g's parameters are traced. The table then has their derivatives."""
    kinks = np.asarray(g.kinks)
    anchors = kinks if len(kinks) else np.zeros(1)
    octave, piece = np.divmod(np.arange(_PIECES)[:, None], 2**_BITS)
    within = (piece + 0.5 + np.append(_NODES, _CHECKS)) / 2**_BITS
    distance = _SHIFT * 2.0**octave * (1 + within) - _first_shifted(kinks)
    x = anchors[:, None, None, None] + np.stack([distance, -distance])
    # A piece that lies nearer to another kink is never read.
    nearest = np.abs(x[..., None] - anchors).argmin(axis=-1)
    unused = (nearest != np.arange(len(anchors))[:, None, None, None]).all(axis=-1).ravel()
    x = x.reshape(-1, x.shape[-1])

    known = sample(g, x)
    xp: Any = jnp if known is None else np
    with np.errstate(all="ignore"):
        fits = [_fitted(xp, part) for part in known or g._value_and_slope(jnp.asarray(x))]
        errors = xp.where(unused, 0, xp.maximum(fits[0][1], fits[1][1]))
    beyond = np.arange(len(x)) % _PIECES == _PIECES - 1
    fails = ~(errors <= 10.0 ** np.arange(-16, 0)[:, None]) | (beyond & ~unused)
    limits = xp.where(fails, np.abs(x).min(axis=1), np.inf).min(axis=1)
    with jax.ensure_compile_time_eval():
        steps = np.asarray(g._jumps()) if len(kinks) else kinks
        parts = fits[0][0], fits[1][0], limits, kinks, steps if steps.any() else None
        return ActivationTable(*jax.device_put(parts))


def _fitted(
    xp: ModuleType, samples: Float[Array | np.ndarray, "rows points"]
) -> tuple[Array, Float[Array, " rows"]]:
    """Each piece's coefficients, and its error."""
    dot = np.dot if xp is np else full_dot
    middle = samples[:, _TERMS // 2, None]  # Taking it out keeps rounding from being amplified.
    terms = dot(samples[:, :_TERMS] - middle, np.linalg.inv(np.vander(_NODES)).T)
    terms += middle * (np.arange(_TERMS) == _TERMS - 1)
    gap = dot(terms, np.vander(_CHECKS, _TERMS).T) - samples[:, _TERMS:]
    return terms, (xp.abs(gap) / xp.maximum(xp.abs(middle), 1)).max(axis=1)
