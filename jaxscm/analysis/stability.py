"""How fast a student closes in on the learned state, and up to which learning rate it does."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxscm._core.differentiation import nan_unless
from jaxscm._core.inputs import (
    Numbers,
    all_concrete,
    as_flag,
    as_floats,
    concrete,
    require_non_negative,
)
from jaxscm._core.linalg import eigvalsh, whitening
from jaxscm._core.precision import Scalar, epsilon, full_dot
from jaxscm._core.rates import OFF
from jaxscm._core.settings import with_default_settings
from jaxscm._core.waiting import may_be_slow
from jaxscm.analysis.isotropy import as_width, widened
from jaxscm.analysis.learned import Linearization
from jaxscm.analysis.linearizing import has_formula, linearize, may_copy_teacher, require_one_rate
from jaxscm.analysis.points import as_system
from jaxscm.analysis.specialized import require_few_units, specialized_start
from jaxscm.analysis.thresholds import Followed, Search
from jaxscm.analysis.unknowns import squared_lengths
from jaxscm.averages import Method
from jaxscm.model import Scenario, State
from jaxscm.model.switching import without_zero_bias, without_zeros
from jaxscm.model.validation import check_problem, check_scenario_type, require_plain_call


class Convergence(eqx.Module):
    """The neighbourhood of the learned state, as a function of η. It says nothing of far starts."""

    _linear: Linearization

    def eigenvalues(self, eta: Numbers) -> Float[Array, "*eta modes"]:
        """The growth rates of all modes, the largest first, for one η or an array of them."""
        return _over_rates(_eigenvalues, self._linear, eta)

    def decay_rate(self, eta: Numbers) -> Float[Array, "*eta"]:
        """The r in ε_g ∝ exp(−rα), at late times. It is negative past `critical_eta`."""
        return _over_rates(_decay_rate, self._linear, eta)

    @property
    @with_default_settings
    def critical_eta(self) -> Scalar:
        """The largest η at which the learned state is stable."""
        return _threshold(self._linear, 0.0)

    @property
    @with_default_settings
    def optimal_eta(self) -> Scalar:
        """The η with the largest `decay_rate`."""
        return _optimal(self._linear)

    @property
    @with_default_settings
    def crossover_eta(self) -> Scalar:
        """Saad and Solla's η_opt, where λ1 = 2λ2, or NaN if λ1 is the slower at every η.

        Below it, ε_g falls as the square of the slowest mode of R, and above it as a mode of Q.
        """
        return _crossover(self._linear)

    def __repr__(self) -> str:
        if concrete(self._linear.kicks) is None or self._linear.kicks.ndim > 2:
            return "Convergence(traced or batched)"
        names = "critical_eta", "optimal_eta", "crossover_eta"
        listed = (f"{name}={concrete(getattr(self, name)):.6g}" for name in names)
        return f"Convergence({', '.join(listed)})"


@may_be_slow
@with_default_settings
def critical_eta(
    scenario: Scenario,
    K: int | None = None,
    M: int | None = None,
    *,
    v: Numbers | None = None,
    method: Method | str | None = None,
    resolution: int | None = None,
) -> Scalar:
    """The largest η at which the state that a specialised student ends in is stable.

    This is local; see `analysis.largest_eta`. The scenario's own η is ignored. If the student can
    be a copy of the teacher, in the plain model with any spectrum, the rate has a formula and works
    under `jit`, `vmap` and `grad`. Otherwise that state is followed as η rises, for K + M up to 24,
    until it is lost. The result is infinite if it never is, and a lower bound, with a warning, if
    its norms outgrow the averages first.

    Args:
        scenario: with steady rates. Biases and lengths that do not learn are the teacher's.
        K, M: the widths, which are that of T by default. K alone sets both, if T has one unit or
            K. For an M that is not T's, T must be isotropic, and gives the norm.
        v: the student's second layer; by default the teacher's.
        method, resolution: as for `solve`.

    Raises:
        ValueError: for `small_eta`, for an η for each unit, and for a schedule of another rate.
        SolveError: if the student settles at no rate, or if noise, decay or drift keep it from
            specialising at any.

    Example:
        ```python
        import jaxscm as scm

        print(scm.critical_eta(scm.Scenario("tanh", "tanh", [[1]]), K=10))
        ```
    """
    check_scenario_type(scenario)
    K = None if K is None else as_width("K", K, 1)
    if M is None and _is_another_width(K, scenario):
        raise ValueError(
            f"K is {K} and T has {len(scenario.T)} units, so M is ambiguous; give "
            f"M={len(scenario.T)} for this teacher, or M={K} for one as wide as the student."
        )
    M = K or len(scenario.T) if M is None else as_width("M", M, 1)
    K = K or M
    own = None if v is None else as_floats("v", v, None)
    if own is not None and own.shape not in ((), (K,)):
        raise ValueError(f"v must be one number, or one for each of {K} units, got {own.shape}.")
    return _critical(scenario, K, M, {"v": own}, method, resolution)[0]


@may_be_slow
@with_default_settings
def largest_eta(
    scenario: Scenario,
    start: State,
    *,
    method: Method | str | None = None,
    resolution: int | None = None,
) -> Scalar:
    """The largest η at which a run from `start` converges. It is at most `critical_eta`.

    A run converges if its ε_g comes within 2% of the asymptotic state's, or below it, in a time of
    20,000/(η ⟨g′²⟩ v²). The rate is bisected to 0.2%, for K + M up to 24, and cannot be traced.

    Raises:
        ValueError: for a scenario that `critical_eta` does not support.
        SolveError: if no rate converges, as from a start with equal units.
    """
    require_plain_call("largest_eta", scenario, start)
    check_problem(scenario, start)
    require_one_rate(scenario, "largest_eta")
    search = Search.of(scenario.replace(eta=1.0), start, method, resolution)
    critical, found = critical_for(scenario, start, method, resolution)
    return jnp.asarray(search.largest_converging(start, float(critical), found))


def critical_for(
    scenario: Scenario, start: State, method: Any, resolution: Any
) -> tuple[Scalar, Followed | None]:
    """Of a student that keeps what a run from `start` keeps. What learns can be anything."""
    held: dict[str, Any] = {}
    if not (callable(scenario.eta_v) or scenario.eta_v > 0):
        held["v"] = start.v
    scenario, start = without_zeros(scenario), without_zero_bias(start)
    if scenario.eta_bias is OFF and not (start.bias is None and scenario.teacher_bias is None):
        held["bias"] = jnp.zeros_like(start.v) if start.bias is None else start.bias
    if scenario.spherical:
        held["lengths"] = squared_lengths(scenario, start)
    K, M = start.R.shape
    return _critical(scenario, K, M, held, method, resolution)


def _critical(
    scenario: Scenario, K: int, M: int, held: dict[str, Any], method: Any, resolution: Any
) -> tuple[Scalar, Followed | None]:
    """Also the states that were followed, if it has no formula."""
    require_one_rate(scenario, "critical_eta")
    scenario = without_zeros(scenario)
    v = held.get("v")
    has_same_weights = v is None or _are_the_same(v, scenario._teacher_weights())
    is_alike = K == M and has_same_weights and "bias" not in held
    if is_alike and has_formula(scenario) and may_copy_teacher(scenario):
        return _by_formula(scenario, M, method, resolution), None
    require_few_units(K + M)
    scenario = widened(scenario.replace(eta=1.0), K, M)
    require_plain_call("The search for this critical rate", scenario, held)
    start = specialized_start(scenario, K, **held)
    as_system(scenario, start)  # Refuses a schedule or too many unknowns before any run.
    found = Search.of(scenario, start, method, resolution).follow()
    return jnp.asarray(found.critical), found


def _by_formula(scenario: Scenario, M: int, method: Any, resolution: Any) -> Scalar:
    """See `learned.py`."""
    linear = linearize(scenario, None if len(scenario.T) == M else M, None, method, resolution)
    if scenario.optimizer is not None and scenario._has_momentum:
        if "optimizer.time" in scenario._schedules():
            raise ValueError("critical_eta needs a constant optimizer.time; give a number.")
        lost = scenario.optimizer._memory() / 2 * linear.detuning
        linear = linear._replace(kicks=linear.kicks - lost)
    return _threshold(linear, 0.0) / scenario._inputs._mean_variance()


def _is_another_width(K: int | None, scenario: Scenario) -> bool:
    """A T of one unit stands for any width."""
    return K is not None and len(scenario.T) not in (1, K)


def _are_the_same(v: Any, u: Any) -> bool:
    """Up to the order of the units."""
    if (known := all_concrete((v, u))) is None:
        return False
    return np.ptp(np.append(*known)) == 0 or sorted(known[0].ravel()) == sorted(known[1])


@may_be_slow
@with_default_settings
def convergence(
    scenario: Scenario,
    K: int | None = None,
    *,
    symmetric: bool = False,
    method: Method | str | None = None,
    resolution: int | None = None,
) -> Convergence:
    """The eigenvalues of the learned state against η, and the critical and the optimal η.

    The student must be able to copy the teacher, with a fixed second layer. K is the width of both
    networks, if T has one unit. `symmetric` keeps only the four modes of Saad and Solla's subspace
    (Q, C, R, S). Without it, K is at most 32.
    """
    check_scenario_type(scenario)
    K = None if K is None else as_width("K", K, 1)
    if _is_another_width(K, scenario):
        raise ValueError(
            f"K is {K} and T has {len(scenario.T)} units, but convergence needs K = M; give a T of "
            f"one unit, which stands for any width, or of {K}."
        )
    return Convergence(linearize(scenario, K, as_flag("symmetric", symmetric), method, resolution))


@with_default_settings
def _over_rates(function: Any, linear: Linearization, eta: Any) -> Array:
    rates = as_floats("eta", eta, None)
    valid = require_non_negative("eta", rates)
    values = jax.lax.map(lambda eta: function(linear, eta), jnp.ravel(rates))
    return nan_unless(jnp.asarray(valid), values.reshape(rates.shape + values.shape[1:]))


@jax.jit
def _eigenvalues(linear: Linearization, eta: Scalar) -> Float[Array, " modes"]:
    blocks = eta * linear.kicks - linear.damping, -linear.hessian
    return eta * jnp.sort(jnp.concatenate([*map(eigvalsh, blocks)]), descending=True)


@jax.jit
def _decay_rate(linear: Linearization, eta: Scalar) -> Scalar:
    return jnp.minimum(_rate_of_errors(linear, eta), 2 * eta * _softest(linear))


def _rate_of_errors(linear: Linearization, eta: Scalar) -> Scalar:
    return eta * eigvalsh(_damping_in_range(linear) - eta * linear.kicks)[0]


def _damping_in_range(linear: Linearization) -> Float[Array, "n n"]:
    """With strong damping for the modes that ε_g does not feel, as in a linear network."""
    return linear.damping + 2 * jnp.trace(linear.damping) * linear.null_modes


def _softest(linear: Linearization) -> Scalar:
    """The least curvature of ε_g, leaving out its flat directions."""
    values = eigvalsh(linear.hessian)
    return jnp.where(values > epsilon() ** 0.6 * values[-1], values, jnp.inf).min()


@jax.jit
@with_default_settings
def _threshold(linear: Linearization, margin: ArrayLike) -> Scalar:
    """The η at which the slowest mode of E decays at the rate η·`margin`."""
    _, inverse = whitening(_damping_in_range(linear) - margin * jnp.eye(len(linear.damping)))
    return 1 / eigvalsh(full_dot(inverse, full_dot(linear.kicks, inverse.T)))[-1]


@jax.jit
@with_default_settings
def _crossover(linear: Linearization) -> Scalar:
    margin = 2 * _softest(linear)
    exists = margin < (1 - epsilon() ** 0.5) * eigvalsh(_damping_in_range(linear))[0]
    return nan_unless(exists, _threshold(linear, jnp.where(exists, margin, 0)))


@jax.jit
@with_default_settings
def _optimal(linear: Linearization) -> Scalar:
    """The later of two η: where E's decay rate peaks, and where R's, which rises, catches up."""
    critical = jax.lax.stop_gradient(_threshold(linear, 0.0))
    step = epsilon() ** (1 / 3) * critical

    def rise(eta: Scalar) -> Scalar:
        # Differentiating an exact slope would need the derivatives of repeated eigenvectors.
        return _rate_of_errors(linear, eta + step) - _rate_of_errors(linear, eta - step)

    def bisect(rise: Callable, middle: Scalar) -> Scalar:
        def halve(eta: Scalar, width: Scalar) -> tuple[Scalar, None]:
            return eta + jnp.sign(rise(eta)) * width, None

        return jax.lax.scan(halve, middle, middle / 2 ** jnp.arange(1.0, 40))[0]

    peak = jax.lax.custom_root(rise, critical / 2, bisect, lambda linear, y: y / linear(1.0))
    crossover = _crossover(linear)
    return jnp.where(crossover > peak, crossover, peak)
