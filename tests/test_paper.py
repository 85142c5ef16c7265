"""The statements of Citton, Richert and Biehl (2024) and of Saad and Solla (1995)."""

import numpy as np
import pytest

import jaxscm as scm
from jaxscm.cli import citton2024, main

ORDERS = (5, 6, 7, 9, 10, 15, 20)
FIGURE_1 = {
    "erf": ([1.54e-2, 3.64e-2, 7.93e-3, 3.51e-3, 3.49e-3, 2.74e-4, 4.00e-5], 137),
    "relu": ([1.32e-1, 5.25e-2, 6.16e-2, 3.14e-2, 1.40e-2, 1.05e-2, 5.98e-3], 23),
    "gelu": ([6.92e-2, 1.55e-2, 1.71e-2, 4.23e-3, 1.15e-3, 1.38e-4, 8.35e-6], 24),
}


@pytest.mark.parametrize("g", FIGURE_1)
def test_figure_1_table(g):
    alpha = np.linspace(0, 600, 6001)
    errors = citton2024.series_errors(g, ORDERS, alpha)
    maxima, peak = FIGURE_1[g]
    np.testing.assert_allclose([errors[N].max() for N in ORDERS], maxima, rtol=0.01)
    assert alpha[errors[10].argmax()] == pytest.approx(peak, abs=1)


def test_reproduce_draws_the_named_figure(tmp_path, capsys):
    assert main(["reproduce", "Citton2024-Fig1", "--out", str(tmp_path / "new")]) == 0
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["citton2024-fig1.png"]
    assert "3.49e-03" in capsys.readouterr().out


def test_plateau_height_and_escape_time_from_a_tiny_seed():
    K, tau = 3, 21.68356492
    scenario = scm.Scenario("erf", "erf", scm.isotropic_teacher(K), small_eta=True)
    plateau = np.full((K, K), (K * (2 * K - 1)) ** -0.5)

    def escape(seed):
        R = plateau + seed * (np.eye(K) - 1 / K)
        return scm.solve(scenario, scm.State(R @ R.T, R), [50, 2000], until=0.01)

    early, late = escape(1e-8), escape(1e-12)
    assert late.eps_g[0] == pytest.approx(0.020296588657, abs=1e-11)
    assert late.final.alpha - early.final.alpha == pytest.approx(tau * np.log(1e4), rel=1e-3)
