"""The statements of Citton, Richert and Biehl (2024) and of Saad and Solla (1995)."""

import numpy as np
import pytest

import jaxscm as scm
from jaxscm.cli import citton2024, main, saad1995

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


@pytest.mark.usefixtures("optimized")
def test_reproduce_sets_the_1995_paper_against_the_computation(tmp_path, capsys):
    assert main(["reproduce", "saad1995", "--out", str(tmp_path)]) == 0
    assert len([*tmp_path.glob("saad1995-*.png")]) == 5
    lines = [line.split("|") for line in capsys.readouterr().out.splitlines() if "|" in line]
    rows = {what.strip(): [cell.strip() for cell in cells[:3]] for _, what, *cells in lines}
    assert rows["Eq. 7, K = 3: eps_g"] == ["0.0202965887", "0.0202965887", "agrees"]
    assert rows["Eq. 12, K = 300: last term"] == ["1", "-1.29", "disagrees"]
    assert rows["K = 3: eta of fastest decay"][1:] == ["1.2804", "disagrees"]
    assert rows["graded teacher: T_nn taken"][1][::10] == "321"


def test_slow_annealing_leaves_the_error_of_the_present_rate():
    excess, z = saad1995.annealed_excess(np.geomspace(1, 1e5, 51)), saad1995.ANNEALING_EXPONENTS
    for n in (4, 7):
        shift = saad1995.asymptote_shift(3, 4, eta=0.5 * 1e5 ** -z[n])
        assert excess[n, -1] == pytest.approx(shift, rel=0.02)


def test_the_table_of_activations(capsys):
    assert main(["activations", "erf", "relu", "linear", "--K", "2"]) == 0
    output = capsys.readouterr()
    erf, relu, linear = (line.replace(" ", "").split("|") for line in output.out.splitlines()[2:])
    assert erf[2:7] == ["0.011611", "0.33333", "0.33333", "15.209", "2.3068"]
    assert relu[2:7] == ["0.073613", "0.71776", "0.38298", "4.1800", "1.2679"]
    assert linear[2:7] == ["none", "", "", "", "1.0000"]
    assert not output.err
    assert main(["activations", "sign"]) == main(["activations", "--K", "1"]) == 2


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
