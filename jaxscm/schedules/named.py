"""The built-in schedules. One that is added to `BY_NAME` can be typed."""

import abc

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxscm._core import inputs
from jaxscm._core.inputs import Numbers, Verdict
from jaxscm._core.modules import check_once
from jaxscm._core.precision import Scalar
from jaxscm.schedules.base import MAX_JUMPS, AbstractSchedule


class NamedSchedule(AbstractSchedule):
    """A schedule that is fully described by its class and its fields, whatever the times."""

    def __check_init__(self) -> None:
        self._check(self.name, 0.0, 0.0)

    def _check(self, role: str, first: ArrayLike, last: ArrayLike) -> Verdict:
        return check_once(type(self)._check_fields, self)

    @abc.abstractmethod
    def _check_fields(self) -> Verdict: ...

    def _horizon(self) -> float:
        """A time by which it has shown its shape."""
        return max(float(self.jumps[-1]), 0) or 1.0


class _Piecewise(NamedSchedule):
    times: Float[Array, " times"]
    values: Float[Array, " values"]

    def _set(self, times: Numbers, values: Numbers, extra_values: int) -> None:
        self.times = inputs.as_array("times", [times] if jnp.isscalar(times) else times, 1)
        self.values = inputs.as_array("values", values, 1)
        if not 1 <= (count := len(self.times)) <= MAX_JUMPS:
            raise ValueError(f"{self.name} takes 1 to {MAX_JUMPS:,} times, got {count:,}.")
        if len(self.values) != count + extra_values:
            raise ValueError(
                f"{self.name} needs {count + extra_values} values for its {count} times, "
                f"got {len(self.values)}."
            )

    @property
    def jumps(self) -> Float[Array, " jumps"]:
        return self.times

    def _check_fields(self) -> Verdict:
        unsorted = f"The times of {self.name} are not ascending; sort them, and repeat none."
        return inputs.all_of(
            inputs.require_finite("times", self.times),
            inputs.require(lambda _, t: t[1:] > t[:-1], unsorted, self.times),
            inputs.require_non_negative(f"A value of {self.name}", self.values),
        )


class piecewise_constant(_Piecewise):
    """`values[0]` at first, and `values[n + 1]` from `times[n]` on."""

    def __init__(self, times: Numbers, values: Numbers) -> None:
        self._set(times, values, extra_values=1)

    def _at(self, alpha: Scalar) -> Scalar:
        return self.values[jnp.sum(alpha >= self.times)]

    def _horizon(self) -> float:
        return 1.25 * super()._horizon()


class piecewise_linear(_Piecewise):
    """Straight lines through the points (`times[n]`, `values[n]`), and constant beyond them."""

    def __init__(self, times: Numbers, values: Numbers) -> None:
        self._set(times, values, extra_values=0)

    def _at(self, alpha: Scalar) -> Scalar:
        return jnp.interp(alpha, self.times, self.values)


class power_law(NamedSchedule):
    """`eta0` until `alpha0`, and then `eta0` / (1 + (α − `alpha0`)/`tau`)^`z`."""

    eta0: Scalar
    alpha0: Scalar
    tau: Scalar
    z: Scalar

    def __init__(
        self, eta0: ArrayLike, alpha0: ArrayLike = 0.0, tau: ArrayLike = 1.0, z: ArrayLike = 1.0
    ) -> None:
        self.eta0 = inputs.as_array("eta0", eta0, 0)
        self.alpha0 = inputs.as_array("alpha0", alpha0, 0)
        self.tau, self.z = inputs.as_array("tau", tau, 0), inputs.as_array("z", z, 0)

    @property
    def jumps(self) -> Float[Array, " jumps"]:
        return self.alpha0[None]

    def _at(self, alpha: Scalar) -> Scalar:
        return self.eta0 * (1 + jnp.maximum(alpha - self.alpha0, 0) / self.tau) ** -self.z

    def _horizon(self) -> float:
        return max(float(self.alpha0), 0) + 20 * float(self.tau)

    def _check_fields(self) -> Verdict:
        return inputs.all_of(
            inputs.require_non_negative("eta0", self.eta0),
            inputs.require_finite("power_law", self.alpha0, self.tau, self.z),
            inputs.require(
                lambda _, tau: tau > 0, "tau must be above 0; it is a span of α.", self.tau
            ),
        )


BY_NAME: dict[str, type[NamedSchedule]] = {
    kind.__name__: kind for kind in (piecewise_constant, piecewise_linear, power_law)
}
