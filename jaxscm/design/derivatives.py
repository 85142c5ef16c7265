"""How a learning curve responds to the numbers of its problem, and to the shape of an activation.

The first is one solve in forward mode. For the second, a spline whose values are all zero is added
to the activation. One solve in reverse mode then gives the gradient by those values, which samples
∂ε_g/∂g(x) at the knots.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from jaxscm._core.inputs import Numbers, as_positive, called_with, unknown
from jaxscm._core.modules import assemble
from jaxscm._core.precision import Scalar
from jaxscm._core.settings import with_default_settings
from jaxscm._core.waiting import may_be_slow
from jaxscm.activations.base import Derived
from jaxscm.activations.families import MAX_KNOTS, Spline
from jaxscm.activations.named import Values
from jaxscm.curves.curve import Curve
from jaxscm.curves.options import Options
from jaxscm.curves.reporting import slope_status
from jaxscm.curves.solve import solve, solved
from jaxscm.model import Scenario, State
from jaxscm.model.paths import differentiated, with_numbers
from jaxscm.model.switching import as_computed
from jaxscm.model.validation import as_times, check_problem, require_plain_call

_ROLES = {"student": ["student"], "teacher": ["teacher"], "both": ["student", "teacher"]}
# Knots past each end of the result. The outer two of them set a spline's tails, and stay zero.
_SPARE = 4


class Sensitivity(eqx.Module):
    """dε_g(α)/dθ. `result["eta"]` is short for `result.slopes["eta"]`.

    Attributes:
        slopes: an array for each parameter, with time first and then the parameter's own axes.
        errors: an estimate of each slope's error, relative to its size as in the promise.
        status: each slope's `Status` code. Both have the parameter's own axes.
        curve: the curve itself.
    """

    slopes: dict[str, Float[Array, "time ..."]]
    errors: dict[str, Float[Array, "..."]]
    status: dict[str, Int[Array, "..."]]
    curve: Curve

    @property
    def alpha(self) -> Float[Array, " time"]:
        return self.curve.alpha

    def __getitem__(self, path: str) -> Float[Array, "time ..."]:
        if path not in self.slopes:
            raise unknown("parameter", path, self.slopes)
        return self.slopes[path]

    def __repr__(self) -> str:
        return f"Sensitivity(to {', '.join(self.slopes)} of {self.curve!r})"


@with_default_settings
def sensitivity(
    scenario: Scenario,
    start: State,
    alpha: Numbers,
    wrt: str | Sequence[str] = "eta",
    **options: Any,
) -> Sensitivity:
    """The derivative of ε_g at every output time, in one solve. Works under `jit` and `vmap`.

    Args:
        scenario, start, alpha, options: as for `solve`.
        wrt: one or more parameters: a field of the scenario such as "eta" or "T", or a path such
            as "student.beta", "eta.values" or "start.R". "student" stands for all of its
            parameters, and likewise "teacher", "start", and "eta" if that is a schedule.

    Example:
        ```python
        import jaxscm as scm

        scenario = scm.Scenario("erf", "erf", scm.graded_teacher(2), eta=0.5)
        start = scm.random_start(2, scenario.T, dim=1000, key=0)
        slopes = scm.sensitivity(scenario, start, [10, 20], wrt=["eta", "weight_decay"])
        print(slopes["eta"])
        ```
    """
    check_problem(scenario, start)
    paths = [wrt] if isinstance(wrt, str) else wrt
    if not isinstance(paths, list | tuple) or not paths:
        raise ValueError(f"wrt must be a name such as 'eta', or a list of names, got {wrt!r}.")
    numbers = differentiated(scenario, start, paths)
    as_times(alpha, start, copies=1 + sum(x.size for x in numbers.values()))
    how = {name: options.pop(name) for name in ("until", "throw", "progress") if name in options}
    chosen = dataclasses.replace(called_with(Options, options), adjoint=None)

    def results(numbers: dict[str, Array]) -> tuple[tuple[Array, Scalar], Curve]:
        curve, slope_error = solved(*with_numbers(scenario, start, numbers), alpha, chosen, **how)
        return (curve.eps_g, slope_error), curve

    (slopes, errors), curve = jax.jacfwd(results, has_aux=True)(numbers)
    promise = chosen.request(*as_computed(scenario, start)).promise
    status = {
        path: slope_status(curve.status, errors[path], [(curve.eps_g, slopes[path])], promise)
        for path in numbers
    }
    slopes, errors = ({path: x[path] for path in numbers} for x in (slopes, errors))
    return Sensitivity(slopes, errors, status, curve)


@dataclasses.dataclass(frozen=True, eq=False)
class FunctionalDerivative:
    """∂ε_g/∂g(x): adding a small function φ to g changes ε_g by ∫ `values`(x) φ(x) dx.

    Attributes:
        x, values: equally spaced points, and the derivative there.
        of: whose activation changes.
    """

    x: Float[Array, " points"]
    values: Float[Array, " points"]
    of: str

    @with_default_settings
    def __repr__(self) -> str:
        low, high = (float(self.x[pick(self.values)]) for pick in (np.argmin, np.argmax))
        return (
            f"FunctionalDerivative(of={self.of!r}, {len(self.x)} points, lowest at x={low:g}, "
            f"highest at x={high:g})"
        )


@may_be_slow
@with_default_settings
def functional_derivative(
    scenario: Scenario,
    start: State,
    alpha: Numbers,
    *,
    of: str = "student",
    objective: Callable[[Curve], Scalar] | None = None,
    spacing: float | None = None,
    **options: Any,
) -> FunctionalDerivative:
    """∂ε_g/∂g(x) at the last output time. Where it is negative, raising g lowers the error.

    Args:
        scenario, start, alpha, options: as for `solve`.
        of: "student", "teacher", or "both" for the same change in the two.
        objective: a function of the curve to differentiate in place of the last ε_g.
        spacing: of the points x; by default about a sixth of the fields' standard deviation.
            Finer detail is left out, so a delta function at a kink shows as one tall point.
    """
    require_plain_call("functional_derivative", scenario, start, alpha)
    check_problem(scenario, start)
    if not isinstance(of, str) or of not in _ROLES:
        raise unknown("value of `of`", of, _ROLES)
    if objective is not None and not callable(objective):
        raise ValueError("objective must be a function of a curve, as in jaxscm.objectives.")
    spacing = None if spacing is None else as_positive("spacing", spacing)
    last = as_times(alpha, start)[0][-1]

    # A plain run shows how large the fields grow, and so how far and how finely to look.
    plain = solve(scenario, start, np.linspace(start.alpha, last, 33), **options)
    std = math.sqrt(max(np.nanmax(plain.Q), plain.final.Q.max(), scenario.T.max(), 1e-30))
    spacing = spacing or float(f"{std / 6:.1g}")
    half = _extent(std, spacing)

    def loss(inner: Float[Array, " inner"]) -> Scalar:
        change = Spline(jnp.pad(inner, 2), half * spacing)
        perturbed = {role: _Perturbed(getattr(scenario, role), change) for role in _ROLES[of]}
        curve = solve(scenario.replace(**perturbed), start, alpha, **options)
        return curve.eps_g[-1] if objective is None else objective(curve)

    # A knot's basis function is nearly a sinc, so the slope by its value is spacing × ∂ε_g/∂g.
    slopes = jax.grad(loss)(jnp.zeros(2 * half - 3))[_SPARE - 2 : 2 - _SPARE]
    x = spacing * jnp.arange(_SPARE - half, half - _SPARE + 1)
    return FunctionalDerivative(x, slopes / spacing, of)


def _extent(std: float, spacing: float) -> int:
    """The knots on each side of zero."""
    most = MAX_KNOTS // 2 - _SPARE
    if not 2 <= (knots := math.ceil(5 * std / spacing)) <= most:
        raise ValueError(
            f"Fields here have a standard deviation of up to {std:.3g}, so spacing must be from "
            f"{5.05 * std / most:.3g} to {2.5 * std:.3g}, got {spacing:g}."
        )
    return knots + _SPARE


class _Perturbed(Derived):
    """`of` + `change`, where the change is zero and only its derivative is computed."""

    change: Spline

    def _apply(self, x: Values) -> Values:
        return self._value_and_slope(x)[0]

    def _value_and_slope(self, x: Values) -> tuple[Values, Values]:
        added = _zero_spline(self.change.span, self.change.values, jax.lax.stop_gradient(x))
        return jax.tree.map(jnp.add, self.of._value_and_slope(x), added)

    def _jumps(self) -> Float[Array | np.ndarray, " kinks"]:
        return self.of._jumps()

    def _turns(self) -> Float[Array, " kinks"]:
        return self.of._turns()


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _zero_spline(span: float, values: Array, x: Values) -> tuple[Values, Values]:
    return 0 * x, 0 * x  # Under vmap, these must be batched as their tangents are.


@_zero_spline.defjvp
@with_default_settings
def _zero_spline_jvp(span: float, primals: PyTree, tangents: PyTree) -> PyTree:
    change = assemble(Spline, values=tangents[0], span=span)
    return _zero_spline(span, *primals), change._value_and_slope(primals[1])
