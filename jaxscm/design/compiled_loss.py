"""A user's loss as a compiled function, which reports a failed solve where it would raise.

An optimiser tries points at which a run diverges or the averages are too coarse. Each evaluation
therefore gives a `Trial` that may hold a fault; see `curves/failures.py`. If a trial with a better
loss fails only for its accuracy or its gradient's, the loss is compiled again with finer averages.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from jaxscm._core.errors import Status
from jaxscm._core.precision import Scalar, dtype, full_dot
from jaxscm._core.programs import SharedProgram
from jaxscm._core.settings import with_default_settings
from jaxscm.averages import Errors
from jaxscm.curves.failures import FailureLog, active_log

INACCURATE = Status.INACCURATE.name
NOT_FINITE = "NOT_FINITE"
# A gradient with a smaller relative error leads downhill as well, and is worth no compilation.
_MISLEADING = 0.03
# What each fault of a trial means. But for the last, they are the names of statuses.
FAULTS = {
    INACCURATE: "the averages lose accuracy (declare any kinks, raise `resolution` or the order of "
    "`method`, or give `method` a looser tolerance)",
    Status.DIVERGED.name: "the dynamics diverge",
    Status.MAX_STEPS.name: "a solve uses up its max_steps",
    Status.BAD_INPUT.name: "a solve gets bad input, such as a negative rate",
    Status.NUMERICAL_FAILURE.name: "a solve fails numerically",
    NOT_FINITE: "the loss or its gradient is not finite (as when a target error is not reached)",
}


class Trial(NamedTuple):
    params: Any  # Only the leaves that are trained.
    loss: float
    gradient: Any
    fault: str | None
    is_rough: bool = False  # Whether the gradient may be so far off that it misleads.

    @property
    def gradient_norm(self) -> float:
        return math.sqrt(
            sum(np.square(x).sum() for x in map(np.asarray, jax.tree.leaves(self.gradient)))
        )


class CompiledLoss:
    """Compiles once, and again only if a promising point needs finer averages."""

    def __init__(self, loss: Callable[[Any], Any], params: PyTree) -> None:
        self.first, self._fixed = partitioned(params)
        self.best = self._last = Trial(None, math.inf, None, None)
        self.faults: list[str] = []
        self.held_back = False
        self._loss = loss
        self._is_finest = False
        self._adopt(log := FailureLog(), self._program(log))

    def whole(self, params: PyTree) -> PyTree:
        return eqx.combine(params, self._fixed)

    def at(self, params: PyTree) -> Trial:
        """A line search's last trial is usually the next point, so it is remembered."""
        params = jax.tree.map(lambda x, first: jnp.asarray(x, first.dtype), params, self.first)
        if not eqx.tree_equal(params, self._last.params):
            with jax.disable_jit(False):
                self._last = point = self._evaluate(params)
            if point.fault:
                self.faults.append(point.fault)
                # Refusing a point for its accuracy does no harm unless it looked better.
                self.held_back |= point.fault == INACCURATE and point.loss < self.best.loss
            elif point.loss < self.best.loss:
                self.best = point
        return self._last

    def value_function(self) -> Callable[[Any], Any]:
        """The loss for a line search, which is infinite wherever there is a fault."""

        @jax.custom_jvp
        def value(params: PyTree) -> PyTree:
            point = self.at(params)
            return jnp.asarray(math.inf if point.fault else point.loss, dtype())

        @value.defjvp
        @with_default_settings
        def rule(primals: PyTree, tangents: PyTree) -> PyTree:
            gradient, change = (ravel_pytree(x)[0] for x in (self.at(*primals).gradient, tangents))
            return value(*primals), full_dot(jnp.nan_to_num(gradient), change).astype(dtype())

        return value

    def refined(self, params: PyTree) -> float:
        """The loss from solves that are finer in every way. It is NaN if one of them fails."""
        if self._strict is None:
            return self.at(params).loss
        log, program = self._strict
        with jax.disable_jit(False):
            loss, _, worst = program(params)
        return float(loss) if log.outcome(worst)[0] <= Status.INACCURATE else math.nan

    def _evaluate(self, params: PyTree) -> Trial:
        while True:
            loss, gradient, worst = self._run(params)
            finite = all(np.isfinite(x).all() for x in jax.tree.leaves((loss, gradient)))
            status, errors = self._log.outcome(worst)
            is_rough = status == Status.SUCCESS and errors.slope > _MISLEADING
            is_promising = finite and float(loss) < self.best.loss
            if (is_rough or status == Status.INACCURATE) and is_promising and self._refine(errors):
                continue
            fault = status.name if status else None if finite else NOT_FINITE
            return Trial(params, float(loss), gradient, fault, is_rough)

    def _refine(self, errors: Errors) -> bool:
        if self._is_finest:
            return False
        log = FailureLog((*self._log.earlier, errors))
        program = self._program(log)
        self._is_finest = log.schemes == self._log.schemes
        if not self._is_finest:
            self._adopt(log, program)
        return not self._is_finest

    def _adopt(self, log: FailureLog, program: SharedProgram) -> None:
        """The program for the last check compiles beside the other, and while that runs."""
        self._log = log
        self._run = program
        strict = FailureLog(log.earlier, is_strict=True)
        self._strict = (strict, self._program(strict)) if log.schemes else None

    def _program(self, log: FailureLog) -> SharedProgram:
        """It gives the loss, the gradient unless the log is strict, and what the log has heard."""

        def program(by_callback: bool) -> SharedProgram:
            def logged(params: PyTree) -> PyTree:
                heard = log.begun(by_callback)

                def scalar(params: PyTree) -> Scalar:
                    with active_log(heard):
                        return _as_scalar(self._loss(self.whole(params)))

                if log.is_strict:
                    return scalar(params), None, log.ended()
                return *jax.value_and_grad(scalar)(params), log.ended()

            return SharedProgram.of(logged, self.first)

        # A callback needs a CPU device, but JAX refuses a mutable array in places, such as a
        # `cond` under `vmap`. An error of the loss's own is raised by the second try.
        with contextlib.suppress(Exception):
            return program(by_callback=False)
        log.schemes.clear()
        return program(by_callback=True)


def _as_scalar(loss: Any) -> Scalar:
    if not eqx.is_array_like(loss) or jnp.shape(loss) != ():
        what = f"shape {loss.shape}" if eqx.is_array(loss) else type(loss).__name__
        raise ValueError(f"The loss must return one number, as eps_g[-1] is; got {what}.")
    return jnp.asarray(loss, dtype())


def partitioned(params: PyTree) -> tuple[PyTree, PyTree]:
    """The leaves that are trained, and the others."""
    trained, fixed = eqx.partition(jax.tree.map(_as_trained, params), eqx.is_inexact_array)
    if not jax.tree.leaves(trained):
        raise ValueError("params holds no float to train; write 1.0 and not 1.")
    return trained, fixed


def _as_trained(leaf: object) -> Any:
    if isinstance(leaf, float):
        return jnp.asarray(leaf, dtype())
    # Dropping a weak type keeps every step's type the same as the first.
    return jnp.asarray(leaf).astype(jnp.result_type(leaf)) if eqx.is_inexact_array(leaf) else leaf
