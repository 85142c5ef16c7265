"""The equations of one step of Radau IIA, with five stages and of order 9.

The step is the polynomial u of degree 5 with u(t₀) = y₀, and with u′ = f(t, u) at five nodes
(Hairer and Wanner 1996, sections IV.5 and IV.8). Its unknowns are the stages u − y₀ at those nodes.
Newton's method needs a linear system for all five at once. In the eigenvectors of the matrix that
differentiates u, that falls apart into (σ − J) x = r for one real and two complex σ.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact
from numpy.polynomial import Legendre

from jaxscm._core.precision import Scalar
from jaxscm.flow.base import Y
from jaxscm.flow.jacobians import Resolvent
from jaxscm.solver.interpolation import Interpolation

STAGES = 5
Stages = Float[Array, "stages *y"]

_ROOTS = np.sort((Legendre.basis(STAGES) - Legendre.basis(STAGES - 1)).roots().real)
NODES = np.append((_ROOTS[:-1] + 1) / 2, 1)  # As parts of the step. The last is exactly its end.
_POWERS = np.arange(1, STAGES + 1)
_TO_POWERS = np.linalg.inv(NODES[:, None] ** _POWERS)


def value_weights(parts: Any) -> Any:
    """Of the stages in u − y₀, at these parts of the step."""
    return mixed(parts[:, None] ** _POWERS, _TO_POWERS)


def slope_weights(parts: Any) -> Any:
    """The same in h u′."""
    return mixed(_POWERS * parts[:, None] ** (_POWERS - 1), _TO_POWERS)


def mixed(weights: Any, stack: Any) -> Any:
    """A matrix times a stack of arrays. Unlike a matrix product, it treats all entries alike."""
    shape = len(weights), *[1] * (stack.ndim - 1)
    return sum(weights[:, n].reshape(shape) * stack[n] for n in range(len(stack)))


_EIGENVALUES, _EIGENVECTORS = np.linalg.eig(slope_weights(NODES))
# The real one comes first, and then one of each two complex conjugates.
_KEPT = np.argsort(_EIGENVALUES.imag)[STAGES // 2 :]
SHIFTS = _EIGENVALUES[_KEPT]  # In units of 1/h.
_FROM_STAGES = np.linalg.inv(_EIGENVECTORS)[_KEPT]
_TO_STAGES = _EIGENVECTORS[:, _KEPT] * np.where(SHIFTS.imag > 0, 2, 1)


def correction(resolvent: Resolvent, defects: Stages) -> Stages:
    """Newton's change of the stages, given f − u′ at the nodes."""
    modes: Inexact[Array, "shifts *y"] = resolvent(mixed(_FROM_STAGES, defects))
    return mixed(_TO_STAGES, modes).real


def carried(resolvent: Resolvent, length: Scalar, first: Y, forces: Stages) -> Y:
    """The e at the step's end, where e′ = J e + force."""
    from_start = mixed(slope_weights(NODES).sum(axis=1, keepdims=True), first[None]) / length
    return correction(resolvent, forces + from_start)[-1]


class StepPolynomial(Interpolation):
    stages: Stages

    def change(self, part: Scalar) -> Y:
        change = jnp.zeros_like(self.y0)
        for coefficient in mixed(_TO_POWERS, self.stages)[::-1]:
            change = (change + coefficient) * part
        return change
