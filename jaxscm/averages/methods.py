"""The one place that picks a method for a pair of activations."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from jaxtyping import Array

from jaxscm.activations.base import AbstractActivation
from jaxscm.activations.named import erf
from jaxscm.averages.closed_forms import closed_form, erf_i4
from jaxscm.averages.pair import PairMethod
from jaxscm.averages.quadrature import SplitQuadrature
from jaxscm.averages.series import Series


@dataclass(frozen=True)
class Scheme:
    """How finely to average.

    `order` forces the paper's series with that many terms. `resolution` is the length of a series
    that is chosen automatically, and sets the density of every grid.
    """

    order: int | None
    resolution: int
    by_parts: bool = True

    def finer(self) -> "Scheme":
        """A scheme to check this one against. It integrates g itself, so a wrong g′ shows."""
        return replace(self, resolution=2 * self.resolution, by_parts=False)

    def untruncated(self) -> "Scheme":
        return replace(self, order=None)

    def method(self, f: AbstractActivation, g: AbstractActivation) -> PairMethod:
        if self.order is not None:
            return Series(self.order, self.resolution, self.by_parts)
        if (exact := closed_form(f, g)) is not None:
            return exact
        if len(f.kinks) and len(g.kinks):
            return SplitQuadrature(self.resolution)
        return Series(self.resolution, self.resolution, self.by_parts)


def i4_method(*activations: AbstractActivation) -> Callable[[Array, Any, Any], Array] | None:
    """I4 for two given fields and all pairs of the others, or None if there is no method."""
    return erf_i4 if all(isinstance(g, erf) for g in activations) else None
