"""Statuses, warnings and the exception of a failed run. Bad input is a `ValueError`."""

import contextvars
import enum
import sys
import warnings
from collections.abc import Mapping
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from jaxtyping import Array

from jaxscm._core.differentiation import error_unless_zero

Result = TypeVar("Result")

# A run has diverged once an overlap passes this many times the start's, the teacher's and 1.
RUNAWAY = 1e6


class SolveError(RuntimeError):
    """A run diverged, ran out of steps or failed numerically, or no fixed point was found.

    For a run, `curve` holds the `Curve`, `Simulation` or `Fluctuations` so far.
    """

    def __init__(self, message: str, curve: Any = None) -> None:
        super().__init__(message)
        self.curve = curve


class AccuracyWarning(UserWarning):
    """The Gaussian averages are not accurate enough for the promised accuracy."""


class DerivativeWarning(UserWarning):
    """A derivative that was asked for does not exist, and is NaN."""


class SeedWarning(UserWarning):
    """The start is so nearly symmetric that rounding decides the length of a plateau."""


class OptimizationWarning(UserWarning):
    """An optimisation ended early, was held back by the accuracy of the averages, or misled."""


# Their frames lie between ours and the user's, as when `jax.grad` calls a derivative rule.
_LIBRARIES = {
    *("jaxscm", "jax", "jaxlib", "jaxtyping", "equinox", "diffrax", "optimistix", "optax"),
    *("xarray", "dask", "contextlib", "dataclasses", "functools"),
}


class UsersLine(NamedTuple):
    filename: str
    lineno: int
    names: dict[str, Any]  # The globals of its module.


# In a thread of ours, which has no frame of the user's, the line that it works for.
working_for = contextvars.ContextVar[UsersLine | None]("working_for", default=None)


def users_line() -> UsersLine:
    frame = sys._getframe()
    while frame.f_back is not None and _is_in_a_library(frame):
        frame = frame.f_back
    return working_for.get() or UsersLine(frame.f_code.co_filename, frame.f_lineno, frame.f_globals)


def warn(message: str, category: type[Warning]) -> None:
    """Warn from the user's line, since Python shows a warning only once per line."""
    filename, lineno, names = users_line()
    shown = names.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, filename, lineno, names.get("__name__", ""), shown)


def _is_in_a_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES


class Status(enum.IntEnum):
    """The values of `Curve.status`."""

    SUCCESS = 0  # Reached the last α, or the error given as `until`.
    INACCURATE = 1  # Reached the end, but may be off by more than the promise.
    DIVERGED = 2  # The equations diverge: an overlap, or its rate, grew a millionfold.
    MAX_STEPS = 3  # Ran out of steps.
    BAD_INPUT = 4  # A traced value that an eager call would have refused.
    PENDING = 5  # A point that an unfinished sweep has yet to solve.
    NUMERICAL_FAILURE = 6  # A rate is NaN, or errors grew into overlaps that no vectors have.
    NO_DERIVATIVE = 7  # Of a slope only: at some times it does not exist, and is NaN.
    TOO_SCATTERED = 8  # Of `fluctuations` only: the runs scatter too far for its approximation.


# What happened, and the remedy. An eager call fills in the gaps.
_FAILURES = {
    Status.INACCURATE: "The averages lost accuracy, for the curve or for its slopes: declare any "
    "kinks, or raise `resolution` or the order of `method`. A call outside jit and vmap finds both",
    Status.DIVERGED: "The run diverged{where}; lower eta",
    Status.MAX_STEPS: "The run used up its {steps}steps{where}; raise max_steps",
    Status.BAD_INPUT: "Bad input: NaN, a negative rate or variance, alpha out of order, or "
    "overlaps that no real vectors have. A call outside jit and vmap names the cause",
    Status.NUMERICAL_FAILURE: "The run failed numerically{where}: a rate is NaN, or errors have "
    "grown into overlaps that no real vectors have. Check that the activations are finite there, "
    "let the start tell its units apart, lower rtol",
    Status.TOO_SCATTERED: "The runs scatter too far for the linear noise approximation{where}, so "
    "the deviations are NaN from there on; use simulate(..., space='overlaps'), which is exact",
}


def describe(status: Status, where: str = "", steps: str = "") -> str:
    return _FAILURES[status].format(where=where, steps=steps)


def raise_at_run_time(
    status: Array, result: Result, messages: Mapping[Status, str] | None = None
) -> Result:
    """Under `jit` and `vmap`: using `result` raises, unless `status` is SUCCESS."""
    chosen = {code: f"{describe(code)}." for code in _FAILURES} | dict(messages or {})
    return error_unless_zero(status, [chosen.get(code, "") for code in Status], result)
