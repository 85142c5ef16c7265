"""Activations whose shape can be trained, and which stay tame at large |x|."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxscm._core.cusps import Cusp, CuspKind, marked, marks
from jaxscm._core.inputs import as_array, as_positive, is_traced, show
from jaxscm._core.precision import full_dot, rounding_of
from jaxscm.activations.base import AbstractActivation
from jaxscm.activations.custom import MAX_KINKS, TWO_KINKS, ActivationLike, as_activation
from jaxscm.activations.named import NamedActivation, Values

MAX_KNOTS = 129
MAX_PARTS = 32


class Spline(NamedActivation):
    """A smooth curve through `values` at equally spaced knots from −`span` to `span`.

    Beyond the knots it joins the straight lines through the two outermost points on each side.
    It is a sum of Gaussians, so unlike a cubic spline it has no kink in any derivative.
    """

    values: Float[Array, " knots"]
    span: float = eqx.field(static=True)

    def __init__(self, values: ArrayLike | Sequence[float], span: float = 4.0) -> None:
        self.values, self.span = as_array("values", values, 1), as_positive("span", span)
        if not 4 <= len(self.values) <= MAX_KNOTS:
            raise ValueError(f"A Spline takes 4 to {MAX_KNOTS} values, got {len(self.values)}.")

    @property
    def knots(self) -> Float[np.ndarray, " knots"]:
        return np.linspace(-self.span, self.span, len(self.values))

    @property
    def _detail(self) -> float:
        return 2 * self.span / (len(self.values) - 1) if is_traced(self.values) else math.inf

    def _apply(self, x: Values) -> Values:
        count = len(self.values)
        lines, heights = jnp.split(full_dot(_spline_matrix(count), self.values), [4])
        u = x * ((count - 1) / (2 * self.span))
        left, right = lines[0] + lines[1] * u, lines[2] + lines[3] * u
        blend = jnp.tanh(u * _steepness(count)) / 2 + 0.5
        bumps = jnp.exp(-0.5 * jnp.square(u[..., None] - _centres(count)))
        return left + blend * (right - left) + full_dot(bumps, heights)


def _centres(count: int) -> Float[np.ndarray, " knots"]:
    """The knots, in units of their spacing."""
    return np.arange(count) - (count - 1) / 2


def _steepness(count: int) -> float:
    """Of the blend between the two lines: complete at the ends, yet slow beside the spacing."""
    return min(6 / (count - 1), 0.5)


@functools.lru_cache(maxsize=8)
def _spline_matrix(count: int) -> Float[np.ndarray, "4+knots knots"]:
    """Takes the values to each line's offset and slope, and the height of each Gaussian."""
    u, values = _centres(count), np.eye(count)
    left, right = (np.polyfit(u[end], values[end], 1)[::-1] for end in (np.s_[:2], np.s_[-2:]))
    blend, line = np.tanh(u * _steepness(count))[:, None] / 2 + 0.5, np.vander(u, 2, True)
    rest = values - (1 - blend) * (line @ left) - blend * (line @ right)
    return np.vstack([left, right, np.linalg.solve(np.exp(-0.5 * (u[:, None] - u) ** 2), rest)])


class Mixture(AbstractActivation):
    """The sum of the `parts`, each times its weight. By default the `weights` give the mean."""

    parts: tuple[AbstractActivation, ...]
    weights: Float[Array, " parts"]

    def __init__(self, parts: Sequence[ActivationLike], weights: Any = None) -> None:
        if not isinstance(parts, list | tuple) or not 1 <= len(parts) <= MAX_PARTS:
            raise ValueError(f"parts must be a list of 1 to {MAX_PARTS} activations.")
        self.parts = tuple(as_activation(part, "Each part") for part in parts)
        equal = np.full(len(parts), 1 / len(parts))
        self.weights = as_array("weights", equal if weights is None else weights, 1)
        if len(self.weights) != len(parts):
            raise ValueError(f"Give a weight for each of {len(parts)} parts, not {len(weights)}.")
        if len(self.kinks) > MAX_KINKS:
            raise ValueError(f"The parts have {len(self.kinks)} kinks; the limit is {MAX_KINKS}.")
        if len(self.kinks) > 1 and is_traced(self.kinks):
            may_move = jnp.concatenate([part._kinks_may_move() for part in self.parts])
            missing = marks([_SHARED_KINK], (self.kinks, may_move), may_call_host=False)
            self.weights = marked(self.weights, missing)

    @property
    def kinks(self) -> Float[Array | np.ndarray, " kinks"]:
        kinks = [part.kinks for part in self.parts]
        return np.unique(np.concatenate(kinks)) if _are_fixed(kinks) else jnp.concatenate(kinks)

    @property
    def _detail(self) -> float:
        return min(part._detail for part in self.parts)

    def _apply(self, x: Values) -> Values:
        terms = (w * part._apply(x) for w, part in zip(self.weights, self.parts, strict=True))
        return functools.reduce(jnp.add, terms)

    def _jumps(self) -> Float[Array | np.ndarray, " kinks"]:
        jumps = [part._jumps() for part in self.parts]
        if _are_fixed(jumps) and not np.concatenate(jumps).any():
            return np.zeros(len(self.kinks))
        return self._at_kinks(jumps)

    def _turns(self) -> Float[Array, " kinks"]:
        return self._at_kinks([part._turns() for part in self.parts])

    def _at_kinks(self, per_part: list[Any]) -> Float[Array, " kinks"]:
        """The weighted values, added up where `kinks` lists a shared kink once."""
        values = jnp.concatenate([w * x for w, x in zip(self.weights, per_part, strict=True)])
        kinks = [part.kinks for part in self.parts]
        if not _are_fixed(kinks):
            return values
        return jnp.sum((self.kinks[:, None] == np.concatenate(kinks)) * values, axis=1)

    def __repr__(self) -> str:
        return f"Mixture({list(self.parts)}, weights={show(self.weights)})"


def _shared_kinks(kinks: Float[Array, " kinks"], may_move: Bool[Array, " kinks"]) -> Cusp:
    first, second = np.triu_indices(len(kinks), 1)
    gaps = kinks[first] - kinks[second]
    are_shared = jnp.abs(gaps) <= rounding_of(kinks[first])
    return Cusp(gaps, are_shared & (may_move[first] | may_move[second]))


_SHARED_KINK = CuspKind(_shared_kinks, TWO_KINKS)


def _are_fixed(arrays: list[Any]) -> bool:
    return all(isinstance(array, np.ndarray) for array in arrays)
