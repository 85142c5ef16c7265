"""Plateaus and specialisation, read off curves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from cases import scenario

import jaxscm as scm
from jaxscm.analysis import plateaus, specialization

ALPHA = np.linspace(0, 600, 601)
PROBLEM = scenario("erf", T=np.eye(2))


def seeded(size):
    R = 6**-0.5 + size * jnp.array([[-1, 1], [1, -1]])
    return scm.State(R @ R.T, R)


def made_up(eps_g, alpha=ALPHA):
    return xr.Dataset({"eps_g": ("alpha", eps_g)}, {"alpha": alpha})


def test_the_steps_of_a_staircase():
    steps = np.interp(ALPHA, [0, 50, 150, 200, 400, 500, 600], [0, -1, -1, -3, -3, -6, -6])
    found = plateaus(made_up(np.exp(steps)))
    band = np.log(1.05)
    np.testing.assert_allclose(found.height, np.exp([-1, -3]))
    np.testing.assert_allclose(found.start_time, [50 - 50 * band, 200 - 25 * band])
    np.testing.assert_allclose(found.end_time, [150 + 25 * band, 400 + 100 / 3 * band])
    assert (
        plateaus(made_up(np.exp(steps)), unfinished=True)["plateau_count"] == 2
    )  # The end is too short.
    stuck = plateaus(made_up(np.exp(np.maximum(steps, -3))), unfinished=True)
    np.testing.assert_allclose(stuck.height, np.exp([-1, -3]))
    assert np.isnan(stuck.end_time[1])


@pytest.mark.parametrize(
    "eps_g",
    [
        np.exp(-ALPHA / 9),
        1 / (1 + ALPHA),
        np.exp(ALPHA / 50),
        np.exp(np.sin(ALPHA / 50) / 3 - ALPHA / 50),
        0 * ALPHA,
        np.nan * ALPHA,
    ],
    ids=["exponential", "power", "growing", "uneven", "zero", "failed"],
)
def test_a_plain_curve_has_none(eps_g):
    assert plateaus(made_up(eps_g), unfinished=True).sizes["plateau"] == 0


def test_a_smaller_seed_lengthens_the_plateau_and_delays_specialisation_by_the_escape_time():
    batch = jax.vmap(lambda size: scm.solve(PROBLEM, seeded(size), ALPHA))(jnp.array([1e-6, 1e-9]))
    flat, units = plateaus(batch), specialization(batch)
    delay = scm.saad_solla.escape_time(2) * np.log(1e3)
    np.testing.assert_allclose(flat.height, [[scm.saad_solla.plateau_error(2)]] * 2, rtol=5e-3)
    np.testing.assert_allclose(flat.end_time.diff("batch"), delay, rtol=1e-3)
    np.testing.assert_allclose(units.time.diff("batch"), delay, rtol=1e-3)
    np.testing.assert_array_equal(units.teacher_unit, [[1, 0]] * 2)
    assert np.all(units.time > flat.end_time.squeeze())
    assert np.all(units.cosine > 0.999)


def test_the_time_of_specialisation_is_where_the_angles_say():
    time = float(specialization(scm.solve(PROBLEM, seeded(1e-3), ALPHA), threshold=0.3).time[0])
    state = scm.solve(PROBLEM, seeded(1e-3), np.linspace(0, time, 601)).final
    sines = 1 - state.R[0] ** 2 / state.Q[0, 0]
    assert sines[1] / sines[0] == pytest.approx(0.3, rel=1e-3)


def test_a_sweep_reads_as_its_curves_do():
    wide = scm.random_start(3, np.eye(3), dim=10**6, key=0)
    points = [
        {"eta": 1.0},
        {"eta": 0.05},
        {"T": scm.graded_teacher(3), "start": wide},
        {"student": "relu", "small_eta": False, "eta": 50.0},
    ]
    table = scm.sweep(PROBLEM, seeded(1e-6), ALPHA, points)
    flat, units = plateaus(table), specialization(table)
    for n, changes in enumerate(points[:3]):
        start = changes.pop("start", seeded(1e-6))
        curve = scm.solve(PROBLEM.replace(**changes), start, ALPHA)
        for ours, read in ((flat, plateaus), (units, specialization)):
            for single in (read(curve), read(scm.to_dataset(curve))):
                part = ours.isel(point=n).head(dict(single.sizes))
                for name in single.data_vars:
                    np.testing.assert_allclose(part[name], single[name], rtol=1e-4)
    assert flat["plateau_count"].values.tolist()[:2] == [1, 0]
    assert np.isnan(units.time[1]).all()
    assert np.isnan(units.time[0, 2])
    assert units.status[3] == scm.Status.DIVERGED


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda runs: plateaus([1, 2, 3]), "Expected a Curve"),
        (lambda runs: plateaus(made_up([1, 2], [0, 1])), "many times"),
        (lambda runs: plateaus(made_up(ALPHA), tolerance=0), "tolerance"),
        (lambda runs: specialization(made_up(ALPHA)), "no Q"),
        (lambda runs: specialization(runs, threshold=1), "threshold"),
    ],
)
def test_bad_input(runs, call, message):
    with pytest.raises(ValueError, match=message):
        call(runs)
