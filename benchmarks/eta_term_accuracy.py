"""The error of each method for the η² term on whole curves. It takes half an hour.

python benchmarks/eta_term_accuracy.py [STUDENT ...]
"""

import sys
import time
import warnings

import numpy as np
from measure import machine, print_table

import jaxscm as scm
from jaxscm.methods import ClosedForm, PairSeries, Sobol

FINE = PairSeries(tolerance=1e-6)
# Student, teacher, T's diagonal, η, the last α, the method that counts as true, and those to test.
CASES = [
    ("erf", "erf", [1, 1], 2.0, 200, ClosedForm(), [PairSeries(), FINE, Sobol()]),
    ("erf", "erf", [4, 4], 1.0, 200, ClosedForm(), [PairSeries(), FINE]),
    ("erf", "erf", [1] * 6, 0.5, 400, ClosedForm(), [PairSeries(), FINE, Sobol()]),
    ("tanh", "tanh", [1, 1], 1.3, 100, PairSeries(128), [None, FINE]),
    ("gelu", "relu", [1, 2], 0.6, 100, PairSeries(128), [None, FINE]),
    ("elu", "elu", [1, 2], 0.4, 60, PairSeries(80), [None]),
    ("relu", "relu", [1, 1], 0.9, 60, ClosedForm(), [PairSeries(), Sobol()]),
    ("relu", "tanh", [1, 2], 0.5, 40, PairSeries(96), [None]),
    ("hard_tanh", "hard_tanh", [1, 1], 0.5, 40, PairSeries(80), [None]),
    ("relu", "relu", [1] * 12, 0.1, 200, ClosedForm(), [Sobol()]),
    ("erf", "erf", [1] * 32, 0.05, 200, ClosedForm(), [Sobol()]),
]


def rows(student: str, teacher: str, norms: list, eta: float, end: float, *methods: object) -> list:
    scenario = scm.Scenario(student, teacher, np.diag(norms), eta)
    start = scm.random_start(len(norms), scenario.T, dim=1000, norm=0.5, key=0)
    problem, (true, tested) = (scenario, start, np.linspace(0, end, 41)), methods
    truth, found = scm.solve(*problem, method=true, rtol=1e-8), []
    for method in tested:
        began = time.perf_counter()
        curve = scm.solve(*problem, method=method)
        seconds = time.perf_counter() - began
        error = max(abs(getattr(curve, x) - getattr(truth, x)).max() for x in ("Q", "R", "eps_g"))
        case = f"{student}, {teacher}, K = M = {len(norms)}, T ≤ {max(norms)}, η = {eta}"
        errors = f"{error:.0e}", f"{curve.truncation_error:.0e}"
        status = scm.Status(int(curve.status)).name
        found.append([case, repr(curve.method), *errors, status, f"{seconds:.0f} s"])
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore", scm.AccuracyWarning)  # The table shows the status.
    print(machine(), end="\n\n")
    header = ["case", "method", "error", "truncation_error", "status", "first call"]
    chosen = [case for case in CASES if case[0] in sys.argv[1:] or not sys.argv[1:]]
    print_table(header, (row for case in chosen for row in rows(*case)))
