"""The promise for slopes, on random problems, against extrapolated differences of finer curves.

`SLOPE_DRAWS=200 pytest -s tests/slow/test_slope_draws.py` runs the full sample.
"""

import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import random_problem

import jaxscm as scm
from jaxscm.methods import PairSeries

DRAWS = int(os.environ.get("SLOPE_DRAWS", 0))
RANGES = {
    "eta": (0.1, 0.9),
    "later_eta": (0.1, 0.9),
    "switch": (0.2, 0.8),  # As a part of the run.
    "noise_std": (0, 0.3),
    "weight_decay": (0.001, 0.02),
    "eta_v": (0.01, 0.3),
    "teacher": (0.6, 1.2),
    "norm": (0.3, 1),
    "overlap": (0.01, 0.9),
    "beta": (0.7, 1.5),
    "ripple": (0, 0),
}
COMMON = "eta", "noise_std", "weight_decay", "teacher", "norm", "overlap"


def rippled(p):
    return lambda x: jnp.tanh(p["beta"] * x) + p["ripple"] * jnp.sin(p["frequency"] * x)


def annealed_erf(p):
    eta = scm.schedules.piecewise_constant([p["switch"] * p["end"]], [p["eta"], p["later_eta"]])
    return {"student": "erf", "teacher": "erf", "eta": eta, "eta_v": p["eta_v"]}


def relu(p):
    return {"student": "relu", "teacher": "relu"}


def own_function(p):
    return {"student": rippled(p), "teacher": "gelu", "small_eta": True}


def series(p):
    return {"student": scm.activations.swish(p["beta"]), "teacher": "gelu"}


# The fields, K and M, the numbers to choose from, the promise, and the share of all draws.
FAMILIES = {
    annealed_erf: ((3, 2), (*COMMON, "later_eta", "switch", "eta_v"), 1e-5, 0.3),
    relu: ((2, 2), COMMON, 1e-5, 0.25),
    own_function: ((2, 2), ("eta", "teacher", "overlap", "beta", "ripple", "ripple"), 1e-5, 0.25),
    series: ((2, 1), (*COMMON, "beta", "beta"), 1e-3, 0.2),
}


def curve_of(family, p, seed, **options):
    start, T = random_problem(seed, *FAMILIES[family][0], dim=12)
    start = scm.State(
        p["norm"] * start.Q, p["overlap"] * (p["norm"] * p["teacher"]) ** 0.5 * start.R
    )
    rates = {name: p[name] for name in ("eta", "noise_std", "weight_decay")}
    scenario = scm.Scenario(T=p["teacher"] * T, **rates | family(p))
    return scm.solve(scenario, start, p["end"] * np.geomspace(1e-2, 1, 16), **options)


def drawn(family, seed):
    rng = np.random.default_rng(seed)
    p = {name: rng.uniform(*span) for name, span in RANGES.items()}
    p |= {"end": 10 ** rng.uniform(0.5, 2.3), "frequency": rng.uniform(1, 6)}
    return p, str(rng.choice(FAMILIES[family][1]))


def differences(family, p, name, seed):
    """Of ln ε_g at each time. Richardson's extrapolation leaves an error of the fourth order."""
    finer = {"rtol": 1e-13, "resolution": 512}
    h = 3e-4 * max(p[name], 0.02)
    if family is series:
        finer = {"rtol": 1e-9, "resolution": 128, "method": PairSeries(40, tolerance=1e-5)}
        h = 2e-2 * max(p[name], 0.02)
    h = min(h, p[name] / 2) or h

    def central(h):
        ends = [curve_of(family, p | {name: p[name] + x}, seed, **finer).eps_g for x in (h, -h)]
        return np.log(ends[0] / ends[1]) / (2 * h)

    return (4 * central(h / 2) - central(h)) / 3


def outcome(family, seed):
    """The error over the promise, and whether the slope was flagged."""
    p, name = drawn(family, seed)
    # All numbers are differentiated, so reverse mode must answer for the one that is drawn.
    moving = {key: p[key] for key in FAMILIES[family][1]}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = jax.grad(lambda x: jnp.log(curve_of(family, p | x, seed).eps_g[-1]))(moving)
    expected = differences(family, p, name, seed)
    size = max(abs(expected[-1]), 0.1 * np.abs(expected).max(), 1e-3)
    excess = float(abs(found[name] - expected[-1]) / size / FAMILIES[family][2])
    print(f"{family.__name__} {seed} by {name}: {excess:.1e} of the promise, {len(caught)} flags")
    return excess, bool(caught)


@pytest.mark.parametrize("family", FAMILIES if DRAWS else [annealed_erf, own_function])
@pytest.mark.timeout(3000)
def test_a_slope_is_right_or_flagged_and_seldom_flagged(family):
    count = round(DRAWS * FAMILIES[family][3]) or 3
    excess, is_flagged = np.transpose([outcome(family, seed) for seed in range(count)])
    assert np.all((excess < 1) | (is_flagged == 1))
    assert is_flagged.mean() <= 0.05
