"""The integrator's options, checked and with their defaults filled in."""

from dataclasses import dataclass, replace
from typing import Any

import diffrax

from jaxscm._inputs import Verdict, as_array, as_count, as_flag, as_positive, require
from jaxscm._precision import by_precision, epsilon
from jaxscm._types import Scalar
from jaxscm.averages.methods import Scheme
from jaxscm.averages.quartic.choice import Sobol
from jaxscm.averages.refinement import Request
from jaxscm.dynamics.curve import Settings
from jaxscm.dynamics.direct import ONE_KERNEL_OPTIONS, fits_one_kernel
from jaxscm.dynamics.scenario import Scenario
from jaxscm.dynamics.stabilized import Stabilized6

MAX_STEPS = 100_000
# The error control does not see derivatives, which need Dopri8's shorter steps and higher order.
_FOR_VALUES, _FOR_SLOPES = Stabilized6(), diffrax.Dopri8()


@dataclass(frozen=True)
class Plan:
    """The options that change the compiled program."""

    solver: diffrax.AbstractSolver | None  # None picks one by whether it is differentiated.
    adjoint: diffrax.AbstractAdjoint | None  # None picks one by the number of parameters.
    rtol: float
    atol: float
    max_steps: int
    trains_v: bool
    progress: bool
    direct: bool = False  # Whether jaxscm compiles the whole program; see direct.py.
    one_kernel: bool = False

    def with_solver(self, differentiated: bool) -> "Plan":
        return replace(self, solver=self.solver or (_FOR_SLOPES if differentiated else _FOR_VALUES))

    def compiled_directly(
        self, scenario: Scenario, scheme: Scheme, K: int, times: int, until: Scalar | None
    ) -> "Plan":
        explicit = isinstance(self.solver, diffrax.AbstractERK | None)
        simple = explicit and until is None and not self.progress
        fits = simple and fits_one_kernel(scenario, scheme, K, times)
        return replace(self, adjoint=None, direct=True, one_kernel=fits)

    @property
    def compiler_options(self) -> dict[str, Any] | None:
        return ONE_KERNEL_OPTIONS if self.one_kernel else None

    def settings(self, used: Request) -> Settings:
        assert used.resolution is not None
        names = (
            "automatic" if x is None else type(x).__name__ for x in (self.solver, self.adjoint)
        )
        solver, adjoint = names
        limits = self.rtol, self.atol, self.max_steps
        return Settings(used.order, used.resolution, *limits, solver, adjoint, used.method)


def as_plan(
    request: Request,
    *,
    rtol: Any,
    atol: Any,
    max_steps: Any,
    solver: Any,
    adjoint: Any,
    trains_v: bool,
    progress: Any = False,
) -> Plan:
    if rtol is None:
        sampled = isinstance(request.method, Sobol)
        rtol = by_precision(float64=1e-6 if sampled else 1e-9, float32=1e-5)
    rtol = _as_tolerance("rtol", rtol, 4.5 * epsilon())
    atol = _as_tolerance("atol", rtol / 100 if atol is None else atol, 1e-30)
    if not isinstance(solver, diffrax.AbstractAdaptiveSolver | None):
        raise ValueError("solver must be an adaptive diffrax solver, such as diffrax.Tsit5().")
    # Solving backwards in time, as BacksolveAdjoint does, is unstable for these equations.
    usable = diffrax.RecursiveCheckpointAdjoint | diffrax.ForwardMode | diffrax.DirectAdjoint
    if not isinstance(adjoint, usable | None):
        raise ValueError(
            "adjoint must be diffrax.RecursiveCheckpointAdjoint, ForwardMode or DirectAdjoint."
        )
    max_steps, progress = as_count("max_steps", max_steps, 10**8), as_flag("progress", progress)
    return Plan(solver, adjoint, rtol, atol, max_steps, trains_v, progress)


def as_error_level(name: str, value: Any) -> tuple[Scalar | None, Verdict]:
    if value is None:
        return None, True
    level = as_array(name, value, 0)
    return level, require(lambda _, x: x > 0, f"{name} must be above 0; give an ε_g.", level)


def _as_tolerance(name: str, value: Any, least: float) -> float:
    if not least <= (known := as_positive(name, value)) < 1:
        raise ValueError(f"{name} must be a plain number from {least:.0e} to 1, got {value}.")
    return known
