"""Curves and slopes computed by other means, met with default settings."""

import jax
import numpy as np
import pytest
from cases import references

import jaxscm as scm

CASES = references()


def named(test):
    return pytest.mark.parametrize("name", [name for name, case in CASES.items() if test(case)])


def problem(name):
    case = CASES[name]
    return scm.Scenario(**case["scenario"]), scm.State(**case["start"]), case["alpha"]


@named(lambda case: case["group"] != "gradient")
def test_curve(name):
    curve = scm.solve(*problem(name))
    assert curve.status == scm.Status.SUCCESS
    for quantity, expected in CASES[name]["expected"].items():
        np.testing.assert_allclose(getattr(curve, quantity), expected, 0, CASES[name]["tolerance"])


@named(lambda case: case.get("wrt") == "eta")
def test_slope_with_respect_to_eta(name):
    scenario, start, alpha = problem(name)
    slope = jax.grad(lambda eta: scm.solve(scenario.replace(eta=eta), start, alpha).eps_g[-1])
    expected = CASES[name]["expected"]["slope"]
    assert slope(scenario.eta) == pytest.approx(expected, rel=CASES[name]["tolerance"], abs=0)


def test_no_reference_case_is_missing():
    groups = [case["group"] for name, case in CASES.items() if not name.startswith("peer")]
    assert [groups.count(group) for group in ("core", "eta", "gradient")] == [12, 4, 5]
