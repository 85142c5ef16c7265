"""The integrator's options, and all that its compiled program is given."""

import dataclasses
import enum
from typing import Any, NamedTuple

import diffrax
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxscm._core.inputs import Verdict
from jaxscm._core.precision import Scalar, epsilon
from jaxscm._core.tangents import Watch
from jaxscm.flow.base import Flow

MAX_STEPS = 100_000


def option(typed: type | None, help: str = "", default: object = None, static: bool = True) -> Any:
    """Declares an option. `typed` is its type as a flag and in a file, or None if it has none."""
    metadata = {"typed": typed, "help": help, "static": static}
    return dataclasses.field(default=default, metadata=metadata)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stepping:
    """The tolerances are traced, so changing them compiles nothing."""

    rtol: Any = option(
        float, "Relative tolerance; by default what the promised accuracy needs.", static=False
    )
    atol: Any = option(float, "Absolute tolerance; rtol/100 if rtol is given.", static=False)
    max_steps: int = option(int, f"Step limit: {MAX_STEPS}.", MAX_STEPS)
    solver: Any = option(None)
    adjoint: Any = option(None)  # None picks the mode by how many numbers are differentiated.

    def tighter(self) -> "Stepping":
        """Once the tolerances are filled in."""
        rtol = max(self.rtol / 10, min(self.rtol, 50 * epsilon()))
        return dataclasses.replace(self, rtol=rtol, atol=self.atol / 10)


def check_solver_and_adjoint(stepping: Stepping) -> None:
    if not isinstance(stepping.solver, diffrax.AbstractAdaptiveSolver | None):
        raise ValueError("solver must be an adaptive diffrax solver, such as diffrax.Tsit5().")
    if stepping.solver is not None:
        _require_a_suitable_solver(stepping.solver)
    # Solving backwards in time, as BacksolveAdjoint does, is unstable for these equations.
    usable = diffrax.RecursiveCheckpointAdjoint | diffrax.ForwardMode | diffrax.DirectAdjoint
    if not isinstance(stepping.adjoint, usable | None):
        raise ValueError(
            "adjoint must be diffrax.RecursiveCheckpointAdjoint, ForwardMode or DirectAdjoint."
        )


def _require_a_suitable_solver(solver: Any) -> None:
    while isinstance(solver, diffrax.AbstractWrappedSolver):
        solver = solver.solver
    if solver.term_structure is not diffrax.AbstractTerm:
        reason = "is for equations that are split into parts, and these are not"
    elif solver.order(diffrax.ODETerm(lambda t, y, args: y)) == 1:
        reason = "is of the first order, so its errors pile up past the promised accuracy"
    else:
        return
    raise ValueError(
        f"The solver {type(solver).__name__} {reason}; use diffrax.Tsit5(), or diffrax.Kvaerno5() "
        "for an implicit one."
    )


class Phase(enum.StrEnum):
    """The parts of a run; see `handover.py`. A user's own solver takes the place of the first."""

    EXPLICIT = "explicit"
    IMPLICIT = "implicit"


class Purpose(enum.StrEnum):
    """What a run is traced for."""

    VALUES = "values"
    SLOPES = "slopes"  # In forward mode, with a `Watch`.
    TAPE = "tape"  # The same, and it keeps a tape for reverse mode.
    REPLAY = "replay"  # Of that tape.


class Resumption(NamedTuple):
    taken: Int[ArrayLike, ""]  # Steps so far. At 0 the run begins, and `state` is not read.
    pause_at: Int[ArrayLike, ""]
    state: Float[Array | np.ndarray, " n"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Job:
    flow: Flow
    stepping: Stepping
    times: Any  # The output times, ascending.
    until: Scalar | None = None  # The run ends where the flow's measure falls to this.
    valid: Verdict | None = None  # The checks whose outcome is known only at run time.
    resumption: Resumption | None = None
    slope_tolerances: tuple[Any, Any] | None = None  # rtol and atol, if the run is differentiated.
    watch: Watch | None = None
    purpose: Purpose = dataclasses.field(default=Purpose.VALUES, metadata={"static": True})
    # Whether the compiled program shows a bar of its own.
    progress: bool = dataclasses.field(default=False, metadata={"static": True})
    phases: tuple[Phase, ...] = dataclasses.field(default=tuple(Phase), metadata={"static": True})
    # Whether a run that has no implicit phase stops where one is due, for the caller to add it.
    may_stop: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def is_differentiated(self) -> bool:
        return self.purpose != Purpose.VALUES

    def watched_by(self, watch: Watch | None, purpose: Purpose = Purpose.SLOPES) -> "Job":
        return self if watch is None else dataclasses.replace(self, watch=watch, purpose=purpose)
