"""Listing the distinct fixed points that many guesses lead to."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxscm._core.errors import Status
from jaxscm._core.inputs import as_count, as_key
from jaxscm._core.precision import by_precision
from jaxscm._core.rates import OFF
from jaxscm._core.settings import with_default_settings
from jaxscm._core.waiting import waiting
from jaxscm.analysis.iteration import descend
from jaxscm.analysis.points import STEPS, FixedPoint, as_system, fixed_point
from jaxscm.analysis.problem import first_guess, spread_of_inputs
from jaxscm.analysis.roots import locate
from jaxscm.analysis.unknowns import teacher_lengths, with_lengths
from jaxscm.averages import Method, largest_variance
from jaxscm.model import MAX_UNITS, Scenario, State
from jaxscm.model.schemes import as_request
from jaxscm.model.seeds import overlaps_and_weights
from jaxscm.model.switching import as_computed, without_zeros
from jaxscm.model.validation import check_scenario_type, require_plain_call

MAX_GUESSES = 100_000


@with_default_settings
def find_fixed_points(
    scenario: Scenario,
    K: int | None = None,
    *,
    guesses: int | Sequence[State] = 200,
    key: PRNGKeyArray | int = 0,
    order: int | None = None,
    method: Method | str | None = None,
    resolution: int | None = None,
    progress: bool | None = None,
) -> list[FixedPoint]:
    """The distinct fixed points from many guesses, by falling ε_g. It may miss some.

    Points that differ by a permutation of student or teacher units are listed once, and so is a
    continuous family of them.

    Args:
        scenario: the learning problem, with rates that do not change in time.
        K: the student's width; M by default.
        guesses: how many random guesses to make, or a list of your own. Random ones have v = 1,
            zeros for biases that do not learn, and on a sphere the teacher's mean length.
        key: an integer or a JAX key for the random guesses.
        order, method, resolution: as for `solve`.
        progress: show a progress bar; by default on a terminal and in a notebook.
    """
    own = guesses if isinstance(guesses, list | tuple) else ()
    remedy = "differentiate fixed_point from what it finds"
    require_plain_call("find_fixed_points", scenario, *own, remedy=remedy)
    check_scenario_type(scenario)
    states = _as_guesses(without_zeros(scenario), K, guesses, key)
    first = as_system(scenario, states[0])[0]
    request = as_request(first.scenario, first.start, order, method, resolution)
    scheme = request.first_scheme(largest_variance(2 * scenario.T))

    roots: list[State] = []
    with waiting("find_fixed_points", progress, len(states), unit=" guesses", leave=False) as shown:
        for state in states:
            system = as_system(scenario, state)[0]
            guess = first_guess(system, scheme, system.start)
            root = locate(descend, system, scheme, guess, jnp.asarray(STEPS))
            shown.done += 1
            if root.status == Status.SUCCESS:
                found = jax.device_get(system.unpack(root.point.z))
                if not any(_are_permutations(scenario, found, other) for other in roots):
                    roots.append(found)

    options: Any = {"order": order, "method": method, "resolution": resolution, "throw": False}
    points: list[FixedPoint] = []
    for state in roots:
        point = fixed_point(scenario, state, **options)
        if point.status <= Status.INACCURATE and not any(
            _alike(scenario, point, x) for x in points
        ):
            points.append(point)
    return sorted(points, key=lambda point: -float(point.eps_g))


def _as_guesses(scenario: Scenario, K: object, guesses: object, key: object) -> list[State]:
    if not isinstance(guesses, list | tuple):
        K = as_count("K", len(scenario.T) if K is None else K, MAX_UNITS)
        count = as_count("guesses", guesses, MAX_GUESSES)
        draws = _random_guesses(scenario, K, as_key(key))
        system, _ = as_system(scenario, first := next(draws))  # Refuses a wide network at once.
        system.unknowns.require_free_units()
        return [first, *(next(draws) for _ in range(count - 1))]
    as_count("The number of guesses", len(guesses), MAX_GUESSES)
    widths = {len(x.Q) if isinstance(x, State) else None for x in guesses}
    if None in widths or len(widths | ({K} - {None})) > 1:
        raise ValueError("guesses must be a count, or a list of States that all have K units.")
    if len({as_computed(scenario, x)[1].bias is None for x in guesses}) > 1:
        raise ValueError("Only some of the guesses have biases; search with each kind in turn.")
    return list(guesses)


def _random_guesses(scenario: Scenario, K: int, key: PRNGKeyArray) -> Iterator[State]:
    """Most fixed points have a symmetry, so most guesses have one too.

    Each unit is a multiple of the mean of some teacher vectors, plus a part outside their span.
    """
    random = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    T = np.asarray(scenario.T, float)
    M = len(T)

    def either(usual: Any, other: object, chance: float = 0.5) -> Any:
        return other if random.random() < chance else usual

    while True:
        chosen = random.random((K, M)) < either(1 / M, random.uniform(0, 1.3))
        chosen[np.arange(K), either(np.arange(K) % M, random.integers(M, size=K))] = True
        length = random.uniform(0.3, 1.2, either(1, (K, 1))) * either(
            1, random.choice([-1, 1], (K, 1)), 0.3
        )
        inside = length * chosen / np.sqrt(chosen.sum(axis=1, keepdims=True))
        inside += either(0, 0.3 * random.normal(size=(K, M)), 0.3)
        outside = (
            either(0, random.uniform(0, 0.8)) * np.sqrt(T.max()) * (np.eye(K) - either(0, 1 / K))
        )
        units = either(np.arange(K), random.integers(K, size=K), 0.3)
        inside, outside = inside[units], outside[units]
        state = State(inside @ T @ inside.T + outside @ outside.T, inside @ T)
        if scenario.eta_bias is not OFF and scenario.teacher_bias is not None:
            shares = chosen / chosen.sum(axis=1, keepdims=True)
            state = state._with(bias=jnp.asarray(shares[units] @ scenario.teacher_bias))
        if scenario.spherical:
            state = with_lengths(scenario, state, teacher_lengths(scenario).mean())
        yield state


def _alike(scenario: Scenario, one: FixedPoint, other: FixedPoint) -> bool:
    """Points with zero modes may lie on one family, along which ε_g does not change."""

    def has_zero_mode(point: FixedPoint) -> bool:
        sizes = np.abs(point.eigenvalues)
        negligible = by_precision(float64=1e-6, float32=1e-3) / spread_of_inputs(scenario)
        return not sizes.min() > negligible * point._fastest

    if abs(one.eps_g - other.eps_g) <= by_precision(float64=1e-9, float32=1e-5) and (
        has_zero_mode(one) and has_zero_mode(other)
    ):
        return True
    return _are_permutations(scenario, one.state, other.state)


def _are_permutations(scenario: Scenario, one: State, other: State) -> bool:
    """Matches the units one by one, and goes back on a choice that leads nowhere."""
    both: list[Any] = [overlaps_and_weights(scenario, state) for state in (one, other)]
    (A, a), (B, b) = (np.hsplit(units, [len(units)]) for units in both)
    slack = by_precision(float64=1e-5, float32=1e-2) * np.abs(A).max()
    is_student = np.arange(len(A)) < len(one.Q)
    fits = (is_student[:, None] == is_student) & (np.abs(a[:, None] - b) <= slack).all(axis=-1)
    fits &= np.abs(np.sort(A)[:, None] - np.sort(B)).max(axis=-1) <= slack

    def completes(matched: list[int]) -> bool:
        if (n := len(matched)) == len(A):
            return True
        tries = ([*matched, m] for m in map(int, np.flatnonzero(fits[n])) if m not in matched)
        return any(
            np.abs(A[n, : n + 1] - B[x[-1], x]).max() <= slack and completes(x) for x in tries
        )

    return fits.any(axis=1).all() and completes([])
