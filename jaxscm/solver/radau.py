"""The solver for stiff flows: Radau IIA of order 5.

Where some modes relax far faster than others, as the bands of a power law do, an explicit step must
follow the fastest for as long as the slowest takes. This implicit step is the cubic u with
u′ = f(t, u) at three nodes (Hairer and Wanner 1996, section IV.8). Newton's method finds it, with
the Jacobian J from the step's start. In the eigenvectors of the method's matrix, that needs
(σ − J)⁻¹ for one real and one complex σ, which the flow supplies.

The error is estimated from u′ − f(t, u) between the nodes. So it covers the output times too.
"""

import functools
from typing import Any, ClassVar, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from diffrax import AbstractTerm
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxscm._core.precision import FULL, Scalar
from jaxscm.flow.base import Resolvent, Y
from jaxscm.solver.jacobian import resolvent_at
from jaxscm.solver.multirate import Arguments, rates

Stages = Float[Array, "3 *y"]  # u − y0 at the nodes.
_NODES = np.array([0.4 - 0.06**0.5, 0.4 + 0.06**0.5, 1])
_POWERS = np.arange(1, 4)
_TO_POWERS = np.linalg.inv(_NODES[:, None] ** _POWERS)
_BETWEEN = 0.4
# The slopes of u in units of the step: at the nodes, and then between them.
_SLOPES = _POWERS * np.append(_NODES, _BETWEEN)[:, None] ** (_POWERS - 1) @ _TO_POWERS
_VALUES, _VECTORS = np.linalg.eig(_SLOPES[:3])
_KEPT = np.argsort(_VALUES.imag)[1:]  # The real one, and one of the two complex conjugates.
_FROM_STAGES = np.linalg.inv(_VECTORS)[_KEPT]
_TO_STAGES = _VECTORS[:, _KEPT] * [1, 2]

_MOST_ITERATIONS = 8
_DERIVATIVE_ITERATIONS = 6
_LENIENCE = 10  # The estimate is of the cubic. The step's end is better by two orders.
_RELATIVE = 1e-5  # For small quantities that grow, which an implicit step would otherwise damp.


class _Cubic(diffrax.AbstractLocalInterpolation):
    t0: Any  # type: ignore[misc]
    t1: Any  # type: ignore[misc]
    y0: Y
    stages: Stages

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> Y:
        if t1 is not None:
            return self.evaluate(t1) - self.evaluate(t0)
        theta = (t0 - self.t0) / jnp.where(self.t1 == self.t0, 1, self.t1 - self.t0)
        first, second, third = _mixed(_TO_POWERS, self.stages)
        return self.y0 + theta * (first + theta * (second + theta * third))


class _Step(NamedTuple):
    t0: Scalar
    t1: Scalar
    y0: Y
    field: Arguments

    def residual(self, stages: Stages) -> Stages:
        times = jnp.append(self.t0 + _NODES[:2] * (self.t1 - self.t0), self.t1)
        slopes = jax.vmap(rates, (0, 0, None))(times, self.y0 + stages, self.field)
        return slopes - _mixed(_SLOPES[:3], stages) / (self.t1 - self.t0)

    @jax.jit
    def correction(self, resolvent: Resolvent, stages: Stages) -> Stages:
        modes = resolvent.solve(_mixed(_FROM_STAGES, self.residual(stages)))
        return _mixed(_TO_STAGES, modes).real


class _Search(NamedTuple):
    stages: Stages
    change: Y  # The largest in the last iteration.
    iterations: Int[Array, ""]


class Radau5(diffrax.AbstractAdaptiveSolver):
    rtol: Scalar
    atol: Scalar
    term_structure = diffrax.AbstractTerm
    interpolation_cls: ClassVar[Any] = _Cubic

    def order(self, terms: AbstractTerm) -> int:
        return 5

    def error_order(self, terms: AbstractTerm) -> int:
        return 4

    def func(self, terms: AbstractTerm, t0: Any, y0: Y, args: Any) -> Any:
        return terms.vf(t0, y0, args)

    def init(self, terms: AbstractTerm, t0: Any, t1: Any, y0: Y, args: Any) -> None:
        return None

    def step(self, terms: AbstractTerm, t0: Any, t1: Any, y0: Y, *rest: PyTree) -> PyTree:
        step = _Step(t0, t1, y0, rest[0])
        stages, error, resolvent = _solved(*jax.lax.stop_gradient((step, self.rtol, self.atol)))
        if step.field.differentiated:
            stages = _with_derivatives(step, resolvent, stages, jnp.abs(error).max() < 1)
        dense = {"y0": y0, "stages": stages}
        return y0 + stages[-1], error, dense, None, diffrax.RESULTS.successful


@jax.jit
def _solved(step: _Step, rtol: Scalar, atol: Scalar) -> tuple[Stages, Y, Resolvent]:
    t0, t1, y0, field = step
    flow = field.flow
    length = t1 - t0
    slow = None if field.history is None else field.history.at(t0)
    resolvent = resolvent_at(flow, field.inside(t0), y0, slow, _VALUES[_KEPT] / length)
    allowed = atol + rtol * jnp.abs(y0)

    def improve(search: _Search) -> _Search:
        change = step.correction(resolvent, search.stages)
        return _Search(search.stages + change, jnp.abs(change).max(axis=0), search.iterations + 1)

    def goes_on(search: _Search) -> Bool[Array, ""]:
        may_improve = jnp.any(search.change > allowed / 10) & (search.iterations < _MOST_ITERATIONS)
        return (search.iterations < 2) | may_improve

    guess = _Search(jnp.zeros((3, *y0.shape)), y0, jnp.zeros((), int))
    stages, last, _ = jax.lax.while_loop(goes_on, improve, guess)
    t = t0 + _BETWEEN * length
    between = _Cubic(t0, t1, y0, stages).evaluate(t)
    defect = rates(t, between, field) - _mixed(_SLOPES[3], stages) / length
    error = resolvent.solve(jnp.stack([defect] * 2))[0].real
    relative = flow.seed_error(t1, y0 + stages[-1], error, flow.rounding(y0) / _RELATIVE)
    error = jnp.maximum(jnp.abs(error) / _LENIENCE + last, allowed * relative / _RELATIVE)
    return stages, jnp.where(jnp.isnan(error), jnp.inf, error), resolvent


@jax.jit
def _with_derivatives(step: _Step, resolvent: Resolvent, stages: Stages, usable: Array) -> Stages:
    """More iterations from the solution converge its derivatives, of any order and in any mode.

    A step that has failed passes none on, so its NaN cannot reach a gradient.
    """
    fixed = jax.lax.stop_gradient(step)
    step = jax.tree.map(functools.partial(jnp.where, usable), step, fixed)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def improve(stages: Stages, _: None) -> tuple[Stages, None]:
        change = step.correction(resolvent, stages)
        return stages + (change - jax.lax.stop_gradient(change)), None

    return jax.lax.scan(improve, stages, length=_DERIVATIVE_ITERATIONS)[0]


def _mixed(weights: np.ndarray, stages: Array) -> Array:
    return jnp.tensordot(weights, stages, 1, precision=FULL)
