"""Curves and slopes computed by other means, met with default settings."""

import jax
import numpy as np
import pytest
from cases import references

import jaxscm as scm

CASES = references()


def is_supported(case):
    return case["scenario"].get("small_eta") or case["scenario"]["student"] == "erf"


def named(test):
    return pytest.mark.parametrize("name", [name for name, case in CASES.items() if test(case)])


def problem(name):
    case = CASES[name]
    return scm.Scenario(**case["scenario"]), scm.State(**case["start"]), case["alpha"]


def test_every_core_case_is_supported():
    core = [case for case in CASES.values() if case["group"] == "core"]
    assert len(core) >= 12
    assert all(map(is_supported, core))


@named(lambda case: is_supported(case) and case["group"] != "gradient")
def test_curve(name):
    curve = scm.solve(*problem(name))
    assert curve.status == scm.Status.SUCCESS
    for quantity, expected in CASES[name]["expected"].items():
        np.testing.assert_allclose(getattr(curve, quantity), expected, 0, CASES[name]["tolerance"])


@named(lambda case: is_supported(case) and case.get("wrt") == "eta")
def test_slope_with_respect_to_eta(name):
    scenario, start, alpha = problem(name)
    slope = jax.grad(lambda eta: scm.solve(scenario.replace(eta=eta), start, alpha).eps_g[-1])
    expected = CASES[name]["expected"]["slope"]
    assert slope(scenario.eta) == pytest.approx(expected, rel=CASES[name]["tolerance"], abs=0)


@named(lambda case: not is_supported(case))
def test_missing_eta_squared_term_is_an_error(name):
    with pytest.raises(ValueError, match=r"η² term .* small_eta=True"):
        scm.solve(*problem(name))
