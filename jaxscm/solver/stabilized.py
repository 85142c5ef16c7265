"""The explicit solver: a Runge–Kutta pair made for plateaus.

Most of a learning curve is slow, so a standard pair spends it at its stability limit. This one's
step follows exp(hλ) to 0.03 down to hλ = −18, which allows three to four times the step per
evaluation of Tsit5 or Dopri8.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from diffrax import AbstractTerm
from jaxtyping import Array, Bool, Float, PyTree

from jaxscm._core.internals import in_any_lane
from jaxscm._core.lanes import in_lanes
from jaxscm._core.precision import Scalar
from jaxscm.flow.base import Y
from jaxscm.solver.arguments import Arguments
from jaxscm.solver.interpolation import Interpolation
from jaxscm.solver.stepper import weighted
from jaxscm.solver.tableau import BETWEEN, ERROR, STAGES

Slopes = Float[Array, "stages *y"]

# Of each stage: its time as a part of the step, and the weights of the earlier ones.
_TIMES = np.array([0, *map(sum, STAGES[:-1]), 1])
_WEIGHTS = np.array([np.pad(row, (0, len(_TIMES) - len(row))) for row in ([], *STAGES)])


class _FirstStage(NamedTuple):
    """It is the last stage of the step before."""

    is_known: Bool[Array, ""]
    slope: Y


class _Between(Interpolation):
    slopes: Slopes

    def change(self, part: Scalar) -> Y:
        weights = jnp.zeros(len(self.slopes))
        for terms in np.array(BETWEEN).T[::-1]:
            weights = (weights + terms) * part
        return weighted((self.t1 - self.t0) * weights, self.slopes)


class Stabilized6(diffrax.AbstractERK):
    """Order 6 from 12 evaluations, with an error estimate and an interpolation of order 5.

    Its steps are taken here and not by diffrax, so that a batch can stay in its lanes through all
    the stages.
    """

    tableau: ClassVar[diffrax.ButcherTableau] = diffrax.ButcherTableau(
        c=_TIMES[1:],
        b_sol=_WEIGHTS[-1],
        b_error=np.array(ERROR),
        a_lower=tuple(map(np.array, STAGES)),
    )
    interpolation_cls: ClassVar[Any] = _Between

    def order(self, terms: AbstractTerm) -> int:
        return 6

    def init(self, terms: AbstractTerm, t0: Any, t1: Any, y0: Y, args: Any) -> _FirstStage:
        return _FirstStage(jnp.array(False), jnp.zeros_like(y0))

    def step(self, terms: AbstractTerm, t0: Any, t1: Any, y0: Y, *rest: PyTree) -> PyTree:
        field, first, made_jump = rest
        if isinstance(field, Arguments) and field.differentiated:
            # Reverse mode needs a fixed number of stages. To compute their rates again is as quick
            # as to store their temporaries, and compiles faster.
            rates = jax.checkpoint(lambda *x: terms.vf(*x), prevent_cse=False)
            y1, error, slopes = _step(rates, t0, t1, y0, field, jnp.zeros_like(y0), 0)
        else:
            # Where it is known, computing it again gives the same numbers.
            begin = jnp.where(in_any_lane(~first.is_known | made_jump), 0, 1)
            step = in_lanes(functools.partial(_step, terms.vf))
            y1, error, slopes = step(t0, t1, y0, field, first.slope, begin)
        following = _FirstStage(jnp.array(True), slopes[-1])
        return y1, error, {"y0": y0, "slopes": slopes}, following, diffrax.RESULTS.successful


def _step(
    rates: Callable, t0: Scalar, t1: Scalar, y0: Y, field: Any, first: Y, begin: Array | int
) -> tuple[Y, Y, Slopes]:
    """The step's end, its error and its stages, of which those before `begin` are known."""
    length = t1 - t0

    def stage(n: Array, last: tuple[Y, Slopes]) -> tuple[Y, Slopes]:
        n = jnp.asarray(n, np.uint32)
        slopes = last[1]
        y = y0 + weighted(length * jnp.asarray(_WEIGHTS)[n], slopes)
        # Counted from the end, which may lie a few rounding errors before a jump.
        t = jnp.where(n == 0, t0, t1 - (1 - jnp.asarray(_TIMES)[n]) * length)
        return y, jax.lax.dynamic_update_index_in_dim(slopes, rates(t, y, field), n, 0)

    blank = jnp.concatenate([first[None], jnp.zeros((len(STAGES), *y0.shape))])
    y1, slopes = jax.lax.fori_loop(begin, len(_TIMES), stage, (y0, blank))
    return y1, weighted(length * np.array(ERROR), slopes), slopes
