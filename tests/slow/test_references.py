"""Curves and slopes computed by other means, met with default settings."""

import diffrax
import jax
import numpy as np
import pytest
from cases import PEERS, plain_erf, references

import jaxscm as scm
from jaxscm.activations import swish

CASES = references()
CURVES = [name for name, case in CASES.items() if "wrt" not in case and case["group"] != "scatter"]
PEER_CASES = "peer-erf-both-layers", "peer-erf-noise-decay", "peer-erf-three"


def named(test):
    return pytest.mark.parametrize("name", [name for name, case in CASES.items() if test(case)])


def problem(name):
    case = CASES[name]
    plain = {"student": plain_erf, "teacher": plain_erf} if case.get("as_function") else {}
    given = case["scenario"] | plain
    if isinstance(given.get("eta"), dict):
        given["eta"] = scm.schedules.power_law(**given["eta"])
    return scm.Scenario(**given), scm.State(**case["start"]), case["alpha"]


@pytest.mark.parametrize("name", sorted({*CURVES, *PEER_CASES}))
def test_curve(name, request):
    if name not in CASES:
        pytest.skip(f"{name}.json is another program's output, and is not in {PEERS}")
    is_heavy = CASES[name]["group"] == "wide" or name == "logistic-committee"
    if is_heavy or CASES[name]["scenario"]["student"] in ("elu", "hard_tanh"):
        request.getfixturevalue("optimized")
    curve = scm.solve(*problem(name))
    assert curve.status == scm.Status.SUCCESS
    assert CASES[name]["group"] != "long" or curve.steps < 500
    for quantity, expected in CASES[name]["expected"].items():
        np.testing.assert_allclose(getattr(curve, quantity), expected, 0, CASES[name]["tolerance"])


def test_the_tail_is_right_in_proportion():
    expected = np.array(CASES["tanh-tail"]["expected"]["eps_g"])
    found, shown = np.asarray(scm.solve(*problem("tanh-tail")).eps_g), expected > 1e-11
    assert expected[shown].min() < 1e-10
    np.testing.assert_allclose(found[shown], expected[shown], rtol=1e-2)


def final_error(name, **options):
    """As a function of the case's parameter, and the point at which its slope is known."""
    (scenario, start, alpha), wrt = problem(name), CASES[name]["wrt"]
    is_rate = hasattr(scenario, wrt)

    def error(value):
        changed = {wrt: value} if is_rate else {"student": swish(value)}
        return scm.solve(scenario.replace(**changed), start, alpha, **options).eps_g[-1]

    return error, getattr(scenario, wrt) if is_rate else scenario.student.beta


def assert_slope(slope, name, tolerance=None):
    expected = CASES[name]["expected"]["slope"]
    assert slope == pytest.approx(expected, rel=tolerance or CASES[name]["tolerance"], abs=0)


@named(lambda case: "wrt" in case)
def test_slope_with_default_settings(name):
    error, value = final_error(name)
    promise = 1e-3 if name == "slope-eta-tanh" else 1e-5
    assert_slope(jax.grad(error)(value), name, min(promise, CASES[name]["tolerance"]))


@named(lambda case: case["group"] == "gradient" and case["scenario"]["student"] == "erf")
def test_slope_in_forward_mode(name):
    error, value = final_error(name, adjoint=diffrax.ForwardMode())
    assert_slope(jax.jacfwd(error)(value), name)


@pytest.mark.parametrize("adjoint", [None, diffrax.RecursiveCheckpointAdjoint()])
@named(lambda case: case["group"] == "gradient" and case["scenario"]["student"] == "erf")
def test_slopes_past_a_plateau_survive_a_loose_tolerance(name, adjoint):
    error, value = final_error(name, rtol=1e-5, adjoint=adjoint)
    assert_slope(jax.grad(error)(value), name, 1e-3)


def test_no_reference_case_is_missing():
    groups = [case["group"] for name, case in CASES.items() if not name.startswith("peer")]
    counts = {"core": 12, "eta": 4, "gradient": 5, "long": 4, "losses": 9, "wide": 5, "wider": 8}
    counts |= {"optimizers": 4, "scatter": 2}
    assert {group: groups.count(group) for group in groups} == counts
