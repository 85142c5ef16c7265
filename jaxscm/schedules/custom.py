"""Schedules made from a user's function."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from jaxscm._core.coincidences import first_jumps
from jaxscm._core.errors import AccuracyWarning, warn
from jaxscm._core.inputs import (
    Numbers,
    Verdict,
    all_concrete,
    all_of,
    as_array,
    concrete,
    is_traced,
    require,
)
from jaxscm._core.lifting import Lifted, as_points
from jaxscm._core.precision import Scalar, dtype, epsilon
from jaxscm._core.settings import with_default_settings
from jaxscm._core.switches import MOST_STAIRS, next_switch, stairs
from jaxscm.schedules.base import MAX_JUMPS, SAMPLES, AbstractSchedule


class Schedule(Lifted, AbstractSchedule):
    """Any JAX function of α, such as an optax schedule, as it is at the moment of this call.

    Args:
        fn: the function. Whatever it closes over can be differentiated.
        jumps: the times at which `fn` or its slope jumps. Steps end exactly there. Jumps
            are found without this, unless a `while_loop`, a sort or an `argmax` makes them.
        name: its label in plots and files; by default the function's own name.

    Example:
        ```python
        import jax.numpy as jnp

        import jaxscm as scm

        halving = scm.Schedule(lambda alpha: 0.5 ** jnp.floor(alpha / 50), jumps=[50, 100])
        print(halving([0, 60, 120]))
        ```
    """

    _jumps: Float[Array, " jumps"]

    @with_default_settings
    def __init__(
        self, fn: Callable, jumps: Numbers | None = None, *, name: str | None = None
    ) -> None:
        self._lift(fn, name, "schedule")
        inherited = fn.jumps if isinstance(fn, AbstractSchedule) else ()
        self._jumps = as_points("jumps", inherited if jumps is None else jumps, MAX_JUMPS)
        if jumps is None and is_traced(self._numbers) and self._program.may_jump:
            _warn_if_differentiated(self._name, self._decide(jnp.ones(())).hidden)

    @property
    def jumps(self) -> Float[Array, " jumps"]:
        return self._jumps

    def _switches(self, first: ArrayLike, last: ArrayLike) -> Float[Array, " n"]:
        return jnp.concatenate([self._jumps, self._jumps_on(jnp.linspace(first, last, SAMPLES))])

    @jax.jit
    def _all_switches(self, first: Scalar, last: Scalar) -> Float[Array, " n"]:
        if not self._program.may_jump:
            return self._jumps
        return jnp.concatenate(
            [self._switches(first, last), first_jumps(self._decide, first, last)]
        )

    def _next_switch(self, start: Scalar, end: Scalar, span: tuple[Scalar, Scalar]) -> Scalar:
        fixed, start, end, span = jax.lax.stop_gradient((self, start, end, span))
        return next_switch(fixed._decide, start, end, span)

    def _at(self, alpha: Scalar) -> Scalar:
        return self._program(self._numbers, alpha)

    def _check(self, role: str, first: ArrayLike, last: ArrayLike) -> Verdict:
        can_be_followed = not self._program.may_jump or self._check_jumps(first, last)
        return all_of(can_be_followed, self._check_values(role, first, last))

    def _check_values(self, role: str, first: ArrayLike, last: ArrayLike) -> Verdict:
        if (known := all_concrete((self, first, last))) is None:
            return _first_fault(*jax.lax.stop_gradient((self, first, last)))[0]
        with jax.ensure_compile_time_eval():
            usable, alpha, eta = jax.device_get(_first_fault(*known))
        if not usable:
            raise ValueError(
                f"The schedule {self.name!r} gives {role} = {eta:g} at α = {alpha:g}; it must be "
                "finite and 0 or more throughout the run."
            )
        return True

    def _check_jumps(self, first: ArrayLike, last: ArrayLike) -> Verdict:
        with jax.ensure_compile_time_eval():
            fixed = all_concrete((self, first, last)) or jax.lax.stop_gradient((self, first, last))
            most, hidden = _unfollowed(*fixed)
            known = concrete(most)
            is_fine = known is not None and known > MOST_STAIRS
            may_be_fine = is_fine or known is None
            pulses = may_be_fine and _goes_back_and_forth(*fixed, most)
        too_many = (
            f"The schedule {self.name!r} goes up and down over {MOST_STAIRS:,} times in this run, "
            "which is past the limit; give its mean, or solve the run in parts."
        )
        verdict = not may_be_fine or require(lambda _, x: ~x, too_many, pulses)
        if self._jumps.size or not (hidden.size or is_fine):
            return verdict
        if hidden.size:
            cause = "may jump inside a loop, a sort or a search, where a short pulse can be missed"
        else:
            cause = f"has over {MOST_STAIRS:,} stairs, so they count as smooth and have no gradient"
        remedy = "Declare the jumps that matter with Schedule(fn, jumps=[...])."
        warn(f"The schedule {self.name!r} {cause}. {remedy}", AccuracyWarning)
        return verdict

    def __repr__(self) -> str:
        return self._shown("jumps", self.jumps)


def as_rate(name: str, rate: object) -> Scalar | AbstractSchedule:
    if isinstance(rate, AbstractSchedule):
        return rate
    return Schedule(rate) if callable(rate) else as_array(name, rate, 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _warn_if_differentiated(name: str, values: Array) -> Array:
    return values


@_warn_if_differentiated.defjvp
def _warn(name: str, primals: PyTree, tangents: PyTree) -> PyTree:
    warn(
        f"The schedule {name!r} may jump at times that depend on a differentiated number, and the "
        "gradient leaves their motion out. Compute them from it, as in Schedule(fn, jumps=[...]).",
        AccuracyWarning,
    )
    return primals[0], tangents[0]


@jax.jit
def _unfollowed(schedule: Schedule, first: Scalar, last: Scalar) -> tuple[Scalar, Array]:
    span = jnp.asarray(first, dtype()), jnp.asarray(last, dtype())
    return stairs(schedule._decide, span).max(initial=0), schedule._decide(span[0]).hidden


@jax.jit
def _goes_back_and_forth(
    schedule: Schedule, first: Scalar, last: Scalar, count: Scalar
) -> Bool[Array, ""]:
    """Whether it has too many stairs to follow, and they are pulses or teeth, so not smooth.

    It looks closely at a few stairs here and there, where every switch can be followed.
    """
    width = 3 * (last - first) / count

    def detour(begin: Scalar) -> Scalar:
        def advance(start: Scalar, _: None) -> tuple[Scalar, Scalar]:
            found = next_switch(schedule._decide, start, end, (begin, end))
            stop = jnp.minimum(found * (1 + 16 * epsilon()), end)
            return stop, jnp.stack([(start + stop) / 2, stop])

        end = begin + width
        times = jax.lax.scan(advance, begin, length=24)[1].ravel()
        values = schedule(times)
        wasted = jnp.abs(jnp.diff(values)).sum() - jnp.abs(values[-1] - values[0])
        return wasted > 1e-3 * jnp.abs(values).max()

    places = first + (last - first) * (jnp.arange(32) + 0.382) / 32
    return jax.lax.cond(
        count > MOST_STAIRS, lambda: jax.lax.map(detour, places).any(), lambda: False
    )


@jax.jit
def _first_fault(schedule: Schedule, first: Scalar, last: Scalar) -> tuple[Array, Scalar, Scalar]:
    """Whether all is well, or else where it is not."""
    eta = schedule(times := schedule._samples(first, last))
    usable = (eta >= -8 * epsilon()) & (eta < jnp.inf)
    return usable.all(), times[usable.argmin()], eta[usable.argmin()]
