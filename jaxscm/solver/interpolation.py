"""A step's polynomial, as diffrax asks for it."""

import abc
from typing import Any

import diffrax
import jax.numpy as jnp

from jaxscm._core.precision import Scalar
from jaxscm.flow.base import Y


class Interpolation(diffrax.AbstractLocalInterpolation):
    t0: Any  # type: ignore[misc]
    t1: Any  # type: ignore[misc]
    y0: Y

    @abc.abstractmethod
    def change(self, part: Scalar) -> Y:
        """y − y₀ after this part of the step."""

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> Y:
        if t1 is not None:
            return self.evaluate(t1) - self.evaluate(t0)
        part = (t0 - self.t0) / jnp.where(self.t1 == self.t0, 1, self.t1 - self.t0)
        return self.y0 + self.change(part)
