"""Evaluating a costly part of the rates only as often as it changes.

The rates are f(t, y, W), where W(t, y) costs far more than the rest and changes far more slowly
than stability lets a step grow. So W is sampled at the start of some steps, and the stages read
the cubic through its last four samples. This is the Adams–Bashforth method for W around any solver
for f (Gear and Wells 1984, "Multirate linear multistep methods").

For a network, ⟨g′ g′ Δ²⟩ = ⟨Δ²⟩ (⟨g′ g′⟩ + W). The two averages are cheap, and W stays bounded as
ε_g → 0.

Each new sample shows how far off the cubic was, which sets the time to the next one. The
run's record also adds those errors up; see `stiffness.py`.
"""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from diffrax import AbstractTerm
from jaxtyping import Array, Bool, Float, PyTree

from jaxscm._core.precision import Scalar
from jaxscm._core.tangents import LEAST_SLOPE, SLOPE_MARGIN
from jaxscm.flow.base import Flow, Slow, Y
from jaxscm.solver.arguments import Arguments, StepReport
from jaxscm.solver.history import SAMPLES, History

_MEAN_ERROR = 0.35  # Over an interval, as a part of the error at its end.
_GROWTH = 2.5  # Of an interval over the one before.


class _Sampled(NamedTuple):
    history: History
    errors: Float[Array, "causes *slow"]
    interval: Scalar  # How far the errors so far allow the polynomial to reach.
    y: Y  # At the newest sample.
    distance: Scalar  # Between the last two samples.

    def is_due(self, flow: Flow, y: Y, until: Scalar) -> Bool[Array, ""]:
        """The polynomial may reach only a few times as far as its samples lie apart.

        That holds for y as it does for time: a plateau can end long after W has last changed.
        """
        newest, before = self.history.times[:2]
        late = until - newest > jnp.minimum(self.interval, _GROWTH * (newest - before))
        far = jnp.abs(y - self.y).max() > _GROWTH * self.distance + flow.rounding(y)
        return late | far | (self.history.size < SAMPLES)


class Multirate(diffrax.AbstractAdaptiveSolver):
    """Keeps the error that one interval adds to y below `tolerance`."""

    solver: Any
    tolerance: Scalar

    term_structure = diffrax.AbstractTerm
    interpolation_cls: ClassVar[Any] = property(lambda self: self.solver.interpolation_cls)

    def order(self, terms: AbstractTerm) -> int | None:
        return self.solver.order(terms)

    def error_order(self, terms: AbstractTerm) -> Any:
        return self.solver.error_order(terms)

    def func(self, terms: AbstractTerm, t0: Any, y0: Y, args: object) -> Any:
        return self.solver.func(terms, t0, y0, args)

    def init(self, terms: AbstractTerm, t0: Any, t1: Any, y0: Y, args: Any) -> Any:
        errors = jnp.zeros((count_causes(args, t0, y0), *args.history.differences.shape[1:]))
        zero = jnp.zeros(())
        sampled = _Sampled(args.history, errors, zero, jax.lax.stop_gradient(y0), zero)
        return self.solver.init(terms, t0, t1, y0, args), sampled, zero

    def step(self, terms: AbstractTerm, t0: Any, t1: Any, y0: Y, *rest: PyTree) -> PyTree:
        args, (inner, last, last_step), made_jump = rest
        step = jax.lax.stop_gradient(t1 - t0)
        # W has a corner where the rates jump, so the older samples are of no use.
        history = last.history._replace(size=jnp.where(made_jump, 0, last.history.size))
        last = last._replace(history=history)
        resample = functools.partial(_resampled, self.tolerance, last, args, t0, y0)
        if args.differentiated:  # A branch would cost reverse mode more than it saves.
            due = jnp.array(True)
            sampled = resample()
        else:
            # If the step has halved, the state is changing in a way that old samples do not show.
            due = last.is_due(args.flow, y0, t1) | (step < last_step / 2)
            sampled = jax.lax.cond(due, resample, lambda: last)
        field = dataclasses.replace(args, history=sampled.history)
        y1, error, dense, inner, result = self.solver.step(terms, t0, t1, y0, field, inner, due)

        # The rates may grow from zero within the step, as in a warm-up of η.
        first = jnp.minimum(*(first_interval(self.tolerance, args, t) for t in (t0, t1)))
        interval = jnp.where(sampled.history.size > 1, sampled.interval, first)
        longest = jnp.minimum(interval, _GROWTH * (t1 - sampled.history.times[0]))
        assert error is not None
        report = StepReport(
            jnp.where(step > 1.5 * interval, jnp.inf, error),
            jax.lax.stop_gradient(longest),
            slow=sampled.history.at((t0 + t1) / 2),
            slow_errors=sampled.errors,
        )
        return y1, report, dense, (inner, sampled, step), result


@jax.jit
def _resampled(tolerance: Scalar, last: _Sampled, field: Arguments, t: Scalar, y: Y) -> _Sampled:
    value, own_errors = _sample(field.flow, field.inside(t), y)
    old = last.history
    history = old.extended(t, value)
    if field.is_replayed:
        return last._replace(history=history)
    missed = jnp.where(old.size > 0, _MEAN_ERROR * (value - old.at(t)), 0)
    interval = _next_interval(tolerance, field, old, t, y, value, missed)
    y = jax.lax.stop_gradient(y)
    errors = jnp.concatenate([missed[None], own_errors])
    return _Sampled(history, errors, interval, y, jnp.abs(y - last.y).max())


def _next_interval(
    tolerance: Scalar, field: Arguments, old: History, t: Scalar, y: Y, value: Slow, missed: Slow
) -> Scalar:
    """`missed` is how far the `old` polynomial was off the new `value`, on average."""
    watch = field.watch
    dy = None if watch is None else watch.tangent(y)
    field, old, t, y, value = jax.lax.stop_gradient((field, old, t, y, value))
    flow = field.flow
    elapsed = t - old.times[0]
    inside = field.inside(t)
    moved = elapsed * jax.jvp(lambda W: flow.rates(inside, y, W), [value], [missed])[1]
    error = jax.lax.stop_gradient(moved)

    def allowed(size: Scalar) -> Scalar:
        return 0.85 * elapsed * (tolerance / size) ** (1 / (old.size + 1))

    absolute = allowed(jnp.max(jnp.abs(error) / jnp.maximum(jnp.abs(y), 1)))
    relative = flow.relative_error(t, y, error, flow.rounding(y) / tolerance)
    # Rounding in the samples can pass for a relative error, and would shrink the interval to zero.
    interval = jnp.fmin(absolute, jnp.fmax(allowed(relative), flow.slow_time(inside, y)))
    if watch is None or dy is None:
        return interval
    in_slope = jnp.abs(watch.tangent(moved)).max() / (jnp.abs(dy).max() + LEAST_SLOPE)
    return jnp.fmin(interval, allowed(watch.worst(in_slope) / SLOPE_MARGIN))


def first_interval(tolerance: Scalar, field: Arguments, t: Scalar) -> Scalar:
    """For a single sample, whose error grows with the square of the time."""
    return 4 * jnp.sqrt(tolerance) / field.flow.speed(field.inside(t))


def count_causes(field: Arguments, t: Scalar, y: Y) -> int:
    """Of the slow part's errors: its extrapolation, and each of its own guesses."""
    return 1 + len(jax.eval_shape(_sample, field.flow, t, y)[1])


@jax.jit
def _sample(flow: Flow, t: Scalar, y: Y) -> tuple[Slow, Float[Array, "guesses *slow"]]:
    return flow.slow(t, y)
