"""The statements of Saad and Solla (1995), each beside what the equations give."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxscm
from jaxscm import analysis, saad_solla
from jaxscm.cli import saad1995
from jaxscm.cli.output import print_table
from jaxscm.cli.saad1995 import erf

Row = tuple[str, str, str, str]


def print_comparison() -> None:
    rows = [*_plateau(), *_convergence(), *_asymptote(), *_schedules_and_teachers()]
    print_table(("Saad and Solla (1995)", "paper", "computed", "verdict"), rows)


def _compared(what: str, paper: Any, computed: Any, why: str = "") -> Row:
    gap = abs(float(paper) / float(computed) - 1)
    verdict = "agrees" if gap < 1e-8 else f"off by {100 * gap:.2g}%{why and ': '}{why}"
    return what, f"{float(paper):.9g}", f"{float(computed):.9g}", verdict


def _judged(what: str, paper: str, computed: str, holds: Any, why: str = "") -> Row:
    return what, paper, computed, "agrees" if holds else f"disagrees{why and ': '}{why}"


def _plateau() -> Iterator[Row]:
    narrow, square = (analysis.symmetric_plateau(erf(small_eta=True), 3, M) for M in (5, 3))
    for name, found in (("Eq. 5, K = 3, M = 5", narrow), ("Eq. 6, K = 3", square)):
        Q, R = saad_solla.plateau_overlaps(found.K, found.M)
        yield _compared(f"{name}: Q = C", Q, found.C)
        yield _compared(f"{name}: R", R, found.R)
    yield _compared("Eq. 7, K = 3: eps_g", saad_solla.plateau_error(3), square.eps_g)
    yield _compared("K = 3: eta * escape time", saad_solla.escape_time(3), square.escape_time)
    finite = analysis.symmetric_plateau(erf(eta=0.1), 3)
    raised = saad_solla.plateau_error(3, gap=float(finite.Q - square.Q))
    yield _compared("Eq. 8, K = 3, eta = 0.1: eps_g", raised, finite.eps_g, "C and R move too")
    heights = f"{square.eps_g:.4f} at 0, {finite.eps_g:.4f} at 0.1"
    yield _judged(
        "plateau height, as eta rises",
        "falls",
        heights,
        finite.eps_g < square.eps_g,
        "a slip, see Eq. 8",
    )


def _convergence() -> Iterator[Row]:
    for K in (3, 10, 1000):
        exact = jaxscm.critical_eta(erf(), K)
        yield _compared(
            f"Eq. 9, K = {K}: largest eta", saad_solla.max_eta(K), exact, "large K only"
        )
    modes = analysis.convergence(erf(3), symmetric=True)
    paper, best = float(modes.crossover_eta), float(modes.optimal_eta)
    stated = f"{paper:.4f}, where lambda1 = 2 lambda2"
    yield _judged("K = 3: eta of fastest decay", stated, f"{best:.4f}", np.isclose(paper, best))


def _asymptote() -> Iterator[Row]:
    K, M = 10, 11
    end, paper = analysis.asymptote(erf(small_eta=True), K, M), saad_solla.asymptote_overlaps(K, M)
    confined = saad_solla.confined_overlaps(float(end.R), float(end.S), float(end.U), K, M)
    yield _compared("Eq. 10, K = 10, M = 11: C", confined.C, end.C)
    for name in "RSU":
        values = getattr(paper, name), getattr(end, name)
        yield _compared(f"Eq. 11, K = 10, M = 11: {name}", *values, "large K only")
    error = saad_solla.asymptote_error(K, M)
    yield _compared("Eq. 12, K = 10, M = 11: eps_g", error, end.eps_g, "large K only")

    K = 300
    wide = analysis.asymptote(erf(small_eta=True), K, K + 1)
    lack = float(1 - K * wide.U)
    stated = 1 - K * saad_solla.asymptote_overlaps(K, K + 1).U
    holds = np.isclose(lack, stated, rtol=0.1)
    yield _judged("Eq. 11, K = 300: 1 - K U", "0.5/K^2", f"{K * lack:.3f}/K", holds)
    last = 1 + 24 * np.pi * K**2 * float(wide.eps_g - saad_solla.asymptote_error(K, K + 1))
    yield _judged("Eq. 12, K = 300: last term", "1", f"{last:.2f}", abs(last - 1) < 0.1)
    ratio = saad1995.asymptote_shift(100, 102, 1e-3) / saad1995.asymptote_shift(100, 101, 1e-3)
    what = "K = 100: shift with eta, L = 2 over L = 1"
    yield _judged(what, "2", f"{ratio:.3f}", abs(ratio - 2) < 0.05)


def _schedules_and_teachers() -> Iterator[Row]:
    excess = saad1995.annealed_excess(np.geomspace(1, 1e5, 51))[:, 20::10]
    best = saad1995.ANNEALING_EXPONENTS[excess.argmin(axis=0)]
    what, listed = "best z, after 1e2, 1e3, 1e4, 1e5", ", ".join(f"{z:g}" for z in best)
    yield _judged(what, "0.5", listed, np.allclose(best, 0.5, atol=0.06), "only roughly so")
    units = analysis.specialization(saad1995.graded_curve()).sortby("time")
    norms, times = units.teacher_unit.values + 1, units.time.values
    listed = ", ".join(f"{norm:g} at {time:.0f}" for norm, time in zip(norms, times, strict=True))
    yield _judged("graded teacher: T_nn taken", "largest first", listed, norms[0] == norms.max())
