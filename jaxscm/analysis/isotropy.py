"""Scenarios that treat all units alike, and so stand for a network of any width."""

from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxscm._core.inputs import Verdict, all_concrete, all_of, as_count, require
from jaxscm._core.precision import Scalar, epsilon
from jaxscm.model import Scenario

# ε_g is a difference of sums over all pairs of units, so wider networks lose it to rounding.
MAX_WIDTH = 10_000


class Isotropic(NamedTuple):
    variance: Scalar  # T_nn
    weight: Scalar  # u_n


def as_width(name: str, value: object, least: int) -> int:
    return as_count(name, value, MAX_WIDTH, least)


def as_isotropic(scenario: Scenario) -> tuple[Isotropic, Verdict]:
    T, u = scenario.T, scenario.teacher_v
    message = (
        "This needs an isotropic teacher: T must be a positive multiple of the identity, and "
        "teacher_v must have equal weights that are not 0. For any other, use fixed_point."
    )
    valid = all_of(
        require(_is_multiple, message, T),
        u is None or require(lambda xp, u: _are_equal(xp, u) & (u != 0), message, u),
    )
    return Isotropic(jnp.trace(T) / len(T), jnp.ones(()) if u is None else u.mean()), valid


def as_uniform(scenario: Scenario) -> tuple[Scenario, Verdict]:
    """With one number for T and for each field that has one for each unit. See `of_width`."""
    teacher, isotropic = as_isotropic(scenario)
    verdicts = [isotropic]
    common = {"T": teacher.variance, "teacher_v": teacher.weight}
    for name, values in _per_unit(scenario).items():
        message = (
            f"{name} tells the units apart, so they have no symmetric state; give all the same "
            "number, or use fixed_point."
        )
        verdicts.append(require(_are_equal, message, values))
        common[name] = values.mean()
    return scenario._with(**common), all_of(*verdicts)


def of_width(uniform: Scenario, K: int, M: int) -> Scenario:
    """The inverse of `as_uniform`."""
    widths = {"feedback": K, "teacher_v": M, "teacher_bias": M}
    given = {name: x for name in widths if (x := getattr(uniform, name)) is not None}
    arrays = {name: x * np.ones(widths[name]) for name, x in given.items()}
    return uniform._with(T=uniform.T * np.eye(M), **arrays)


def may_be_uniform(scenario: Scenario) -> bool:
    """False if it is known to tell any units apart."""
    T = all_concrete(scenario.T)
    own = map(all_concrete, (scenario.teacher_v, *_per_unit(scenario).values()))
    are_equal = all(x is None or _are_equal(np, x).all() for x in own)
    return are_equal and (T is None or _is_multiple(np, T).all())


def widened(scenario: Scenario, K: int, M: int) -> Scenario:
    """For K student and M teacher units. Unless it is so already, it must treat all alike."""
    own = [x for name, x in _per_unit(scenario).items() if name != "teacher_bias"]
    if len(scenario.T) == M and all(len(x) == K for x in own):
        return scenario
    return of_width(as_uniform(scenario)[0], K, M).replace()


def _per_unit(scenario: Scenario) -> dict[str, Any]:
    fields = {name: getattr(scenario, name) for name in ("eta", "feedback", "teacher_bias")}
    return {name: x for name, x in fields.items() if getattr(x, "ndim", 0)}


def _is_multiple(xp: ModuleType, T: Any) -> Any:
    return abs(T - T[0, 0] * xp.eye(len(T))) < 1e3 * epsilon() * T[0, 0]


def _are_equal(_: ModuleType, x: Any) -> Any:
    return abs(x - x[0]) <= 1e3 * epsilon() * abs(x[0])
