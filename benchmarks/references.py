"""The reference curves as problems to solve."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxscm as scm

_FOLDER = Path(__file__).parents[1] / "tests" / "data" / "curves"
CASES = {path.stem: json.loads(path.read_text()) for path in sorted(_FOLDER.glob("*.json"))}


def plain_erf(x: jax.Array) -> jax.Array:
    """erf as a user's function, which gets no closed form."""
    return jax.scipy.special.erf(x / 2**0.5)


def problem(name: str) -> tuple[scm.Scenario, scm.State, list[float]]:
    case = CASES[name]
    plain: dict[str, Any] = {"student": plain_erf, "teacher": plain_erf}
    given = case["scenario"] | (plain if case.get("as_function") else {})
    if isinstance(given.get("eta"), dict):
        given["eta"] = scm.schedules.power_law(**given["eta"])
    return scm.Scenario(**given), scm.State(**case["start"]), case["alpha"]


def error(curve: scm.Curve, name: str) -> float:
    expected = CASES[name]["expected"]
    return max(np.abs(np.asarray(getattr(curve, k)) - x).max() for k, x in expected.items())
