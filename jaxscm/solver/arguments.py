"""What a solver's step is given beside t and y, and what it tells the controller."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxscm._core.precision import Scalar
from jaxscm._core.tangents import Watch
from jaxscm.flow.base import Flow, Slow, Y
from jaxscm.solver.history import History
from jaxscm.solver.jumps import Approach, Jumps


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Arguments:
    """diffrax passes it on as `args`."""

    flow: Flow
    jumps: Jumps | None
    history: History | None  # None unless a slow part of the rates is extrapolated.
    watch: Watch | None
    differentiated: bool = dataclasses.field(metadata={"static": True})

    @property
    def is_replayed(self) -> bool:
        """Whether the step has been judged before, so that it needs no error estimate."""
        return self.differentiated and self.watch is None

    def inside(self, t: Scalar) -> Scalar:
        return t if self.jumps is None else self.jumps.inside(t)

    def shorten(self, start: Scalar, end: Scalar) -> tuple[Scalar, Approach | None]:
        if self.jumps is None:
            return end, None
        return self.jumps.shorten(start, end)


@jax.jit  # A solver traces this many times over; jit makes all but the first a cache hit.
def rates(t: Scalar, y: Y, field: Arguments) -> Y:
    slow = None if field.history is None else field.history.at(t)
    return field.flow.rates(field.inside(t), y, slow)


class StepReport(NamedTuple):
    """What our own solvers give in place of the plain error."""

    error: Y
    longest: Scalar | float = jnp.inf  # Of the next step.
    # Where `error` is a bound: an estimate that has a sign and a slope.
    signed: Y | None = None
    # Of an explicit step with a slow part: that part in its middle, and its errors by cause. The
    # first cause is the extrapolation, and the others are the part's own.
    slow: Slow | None = None
    slow_errors: Float[Array, "causes *slow"] | None = None
    # Of an implicit one: a function that takes the errors in y from its start to its end.
    carry: Callable[[Float[Array, "causes *y"]], Float[Array, "causes *y"]] | None = None
