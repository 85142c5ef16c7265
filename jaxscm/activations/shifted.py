"""An activation with a bias. That moves its kinks, and takes away any closed form."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jaxscm._core.modules import assemble
from jaxscm._core.precision import Scalar
from jaxscm.activations.base import AbstractActivation, Derived
from jaxscm.activations.named import Values


class Shifted(Derived):
    """x ↦ `of`(x + `bias`)."""

    bias: Scalar

    @property
    def kinks(self) -> Float[Array | np.ndarray, " kinks"]:
        return self.of.kinks - self.bias

    def _apply(self, x: Values) -> Values:
        return self.of._apply(x + self.bias)

    def _value_and_slope(self, x: Values) -> tuple[Values, Values]:
        return self.of._value_and_slope(x + self.bias)

    def _jumps(self) -> Float[Array | np.ndarray, " kinks"]:
        return self.of._jumps()

    def _turns(self) -> Float[Array, " kinks"]:
        return self.of._turns()


def shifted(g: AbstractActivation, bias: Any) -> AbstractActivation:
    """With this bias in place of any other. None leaves g as it is."""
    if bias is None:
        return g
    return assemble(Shifted, of=g.of if isinstance(g, Shifted) else g, bias=bias)
