"""The error and the time of each reference curve, on whichever device JAX has.

python benchmarks/accuracy.py [CASE ...]
"""

import sys
import time

from measure import machine, print_table
from references import CASES, error, problem

import jaxscm as scm


def row(name: str) -> list[str]:
    arguments, seconds = problem(name), []
    for _ in range(3):
        began = time.perf_counter()
        curve = scm.solve(*arguments)
        seconds.append(time.perf_counter() - began)
    errors = CASES[name]["tolerance"], error(curve, name), curve.truncation_error
    times = f"{seconds[0]:.1f} s", f"{1e3 * min(seconds):.0f} ms"
    return [name, *(f"{x:.0e}" for x in errors), *times]


def main() -> None:
    print(machine(), end="\n\n")
    curves = [x for x, case in CASES.items() if "wrt" not in case and case["group"] != "scatter"]
    names = sys.argv[1:] or curves
    header = ["case", "tolerance", "error", "truncation_error", "first call", "warm"]
    print_table(header, map(row, names))


if __name__ == "__main__":
    main()
