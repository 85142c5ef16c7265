"""The result of a solve."""

import dataclasses

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int

from jaxscm._core.errors import Status
from jaxscm._core.inputs import all_concrete
from jaxscm.averages import Method
from jaxscm.model import Scenario, State


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options with which a curve was solved, defaults filled in."""

    order: int | None
    resolution: int
    rtol: float
    atol: float
    max_steps: int
    solver: str
    adjoint: str
    method: Method | None = None


class Curve(eqx.Module):
    """A learning curve, time first. Times that the run did not reach hold NaN.

    Attributes:
        alpha, Q, R, v, eps_g: the output times and the values there.
        bias: the student's biases at those times, which are zeros if it has none.
        extra: the own state of any terms at those times, by name.
        final: the state at which the run ended, from which another can continue.
        status: a `Status` code.
        truncation_error: an estimate of the error that comes from cutting the averages' series.
        steps: how many steps the integrator tried.
        scenario, start, until, settings: what was solved, and how.
    """

    alpha: Float[Array, " time"]
    Q: Float[Array, "time K K"]
    R: Float[Array, "time K M"]
    v: Float[Array, "time K"]
    eps_g: Float[Array, " time"]
    final: State
    status: Int[Array, ""]
    truncation_error: Float[Array, ""]
    steps: Int[Array, ""]
    scenario: Scenario
    start: State
    until: Float[Array, ""] | None
    settings: Settings = eqx.field(static=True)
    extra: dict[str, Float[Array, "time ..."]] = eqx.field(default_factory=dict)
    bias: Float[Array, "time K"] = None  # type: ignore[assignment]

    @property
    def method(self) -> Method | None:
        """How the η² term was computed, with its resolution filled in; None for `small_eta`."""
        return self.settings.method

    def __repr__(self) -> str:
        known = all_concrete((self.alpha, self.eps_g, self.status, self.truncation_error))
        if known is None or np.ndim(self.status):
            return f"Curve(traced or batched, R of shape {np.shape(self.R)})"
        (alpha, eps_g, status, error), (K, M) = known, self.R.shape[1:]
        reached = eps_g[np.isfinite(eps_g)]
        errors = f"{reached[0]:.3g} → {reached[-1]:.3g}" if reached.size else "not reached"
        method = "" if self.method is None else f", method={self.method}"
        return (
            f"Curve({self.scenario.student!r} learns {self.scenario.teacher!r}, K={K}, M={M}, "
            f"{len(alpha)} times from α={alpha[0]:g} to {alpha[-1]:g}, ε_g {errors}, "
            f"status={Status(int(status)).name}, truncation_error={error:.1e}{method})"
        )
