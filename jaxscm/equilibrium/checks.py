"""What has a meaning in equilibrium, and when the site-symmetric ansatz holds."""

import math
import numbers

import numpy as np

from jaxscm._core import inputs
from jaxscm._core.inputs import Verdict
from jaxscm._core.precision import Scalar, epsilon
from jaxscm.model import MAX_UNITS, Scenario, State
from jaxscm.model.coverage import warn_if_too_wide
from jaxscm.model.switching import without_zeros
from jaxscm.model.validation import (
    check_problem,
    check_scenario_type,
    require_no_bias,
    require_only,
)

MAX_WIDTH = 10**6


def as_static(scenario: Scenario) -> tuple[Scenario, Verdict]:
    """η plays no part, and the lengths are fixed anyway. Any other addition is refused."""
    check_scenario_type(scenario)
    scenario = without_zeros(scenario)
    remedy = "use solve, since only on-line learning has it"
    valid = inputs.all_of(
        scenario._check(), require_only(scenario, "Equilibrium", ("spherical",), remedy)
    )
    return scenario._with(eta=np.ones(()), small_eta=True, spherical=False), valid


def as_symmetric(scenario: Scenario, K: object) -> tuple[Scenario, float, Verdict]:
    """Also the common width, which may be infinite."""
    (scenario, valid), M = as_static(scenario), len(scenario.T)
    general = "For any K, M and T, use equilibrium.minimize."
    if K is None and M == 1:
        raise ValueError("T has one unit, and specialisation needs two or more; give K.")
    is_infinite = isinstance(K, numbers.Real) and math.inf == K
    width = math.inf if is_infinite else inputs.as_count("K", M if K is None else K, MAX_WIDTH, 2)
    if M not in (1, width) and width <= MAX_UNITS:
        raise ValueError(
            f"The symmetric ansatz needs K = M, got K = {width} and M = {M}; T = [[1]] stands for "
            f"any common width. {general}"
        )
    warn_if_too_wide(scenario, scenario.T)
    T, u, slack = scenario.T, scenario._teacher_weights(), 1e3 * epsilon()
    for name, given, usual in (("T = I", T, np.eye(M)), ("teacher_v = 1", u, 1)):
        if inputs.is_traced(given) and inputs.concrete(given) is not None:
            raise ValueError(
                f"The symmetric ansatz holds {name}, so it has no derivative. {general}"
            )
        message = f"The symmetric ansatz needs {name}. {general}"
        holds = inputs.require(lambda _, x, y: abs(x - y) <= slack, message, given, usual)
        valid = inputs.all_of(valid, holds)
    return scenario, float(width), valid


def as_general(scenario: Scenario, start: State, alpha: object) -> tuple[Scenario, Scalar, Verdict]:
    valid, (scenario, supported) = check_problem(scenario, start), as_static(scenario)
    require_no_bias(start, "Equilibrium", "use solve for on-line learning")
    alpha = inputs.as_array("alpha", alpha, 0)
    singular = "T is singular, so the free energy has no T⁻¹; leave out the repeated teacher units."
    empty = "A unit with Q_ii = 0 has no direction to choose; give it a length."
    warn_if_too_wide(scenario, start.Q)

    def is_regular(xp: object, T: np.ndarray) -> np.ndarray:
        return inputs.least_eigenvalue(xp, T) > epsilon() ** 0.6 * T.max()  # type: ignore[arg-type]

    checks = (
        inputs.require_non_negative("alpha", alpha),
        inputs.require(is_regular, singular, scenario.T),
        inputs.require(lambda _, Q: Q.diagonal() > 0, empty, start.Q),
    )
    return scenario, alpha, inputs.all_of(valid, supported, *checks)
