"""The result of a simulation, and what it shares with a curve."""

import dataclasses

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from jaxscm._core.errors import Status
from jaxscm._core.inputs import all_concrete
from jaxscm.curves.curve import Curve, mean_loss
from jaxscm.model import Scenario, State


@dataclasses.dataclass(frozen=True)
class SimulationSettings:
    """The options of a simulation, defaults filled in."""

    dim: int
    inputs: str
    test_examples: int  # 0 where ε_g is exact.
    space: str = "weights"


class Simulation(eqx.Module):
    """Independent runs of SGD: a curve's fields, with the runs first. A diverged run holds NaN.

    Attributes:
        alpha: the output times, which all runs share.
        Q, R, v: the overlaps of the real weights, and the second layer.
        eps_g, loss: as for a curve, on fresh test examples. In overlap space they are exact.
        bias: the student's biases, which are zeros if it has none.
        extra: the own state of any terms, by name.
        final: each run's last state.
        status: each run's `Status` code, `SUCCESS` or `DIVERGED`.
        scenario, start, key, settings: what was simulated, and how. `start` is one state, or a
            batch with one for each run.
    """

    alpha: Float[Array, " time"]
    Q: Float[Array, "runs time K K"]
    R: Float[Array, "runs time K M"]
    v: Float[Array, "runs time K"]
    bias: Float[Array, "runs time K"]
    extra: dict[str, Float[Array, "runs time ..."]]
    eps_g: Float[Array, "runs time"]
    _loss: Float[Array, "runs time"] | None  # None if it follows from ε_g.
    final: State
    status: Int[Array, " runs"]
    scenario: Scenario
    start: State
    key: UInt32[Array, " 2"]
    settings: SimulationSettings = eqx.field(static=True)

    @property
    def loss(self) -> Float[Array, "runs time"]:
        return mean_loss(self)

    def __repr__(self) -> str:
        known = all_concrete((self.alpha, self.eps_g, self.status))
        if known is None or np.ndim(self.R) != 4:
            return f"Simulation(traced or changed, R of shape {np.shape(self.R)})"
        alpha, eps_g, status = known
        runs, times, K, M = self.R.shape
        mean = eps_g.mean(axis=0)
        diverged = np.sum(status != Status.SUCCESS)
        outcome = f"{diverged} diverged" if diverged else f"mean ε_g {mean[0]:.3g} → {mean[-1]:.3g}"
        space = " (overlap space)" * (self.settings.space == "overlaps")
        return (
            f"Simulation({self.scenario.student!r} learns {self.scenario.teacher!r}, K={K}, M={M}, "
            f"{runs} runs in d={self.settings.dim}{space}, {times} times from α={alpha[0]:g} "
            f"to {alpha[-1]:g}, {outcome})"
        )


Result = Curve | Simulation


def require_single(result: Result) -> None:
    """Files and plots take one finished curve or simulation at a time."""
    if not isinstance(result, Result):
        raise ValueError(f"Expected a Curve or a Simulation, got {type(result).__name__}.")
    if isinstance(result.eps_g, jax.core.Tracer):
        raise ValueError("This curve is traced; return it from jit, vmap or grad first.")
    if isinstance(result, Simulation):
        if result.eps_g.ndim != 2 or result.alpha.ndim != 1:
            raise ValueError("This simulation has lost its axes; give it as simulate returned it.")
    elif result.eps_g.ndim != 1:
        raise ValueError(
            "This is a batch of curves; pick one by jax.tree.map(lambda x: x[i], ...)."
        )


def rounding_floor(result: Result) -> float:
    """ε_g is a difference of (K + M)² terms, so below this it is rounding."""
    return sum(result.R.shape[-2:]) ** 2 * float(np.finfo(result.eps_g.dtype).eps) / 2
