"""The error and the time of each reference curve, on whichever device JAX has.

python benchmarks/accuracy.py
"""

import json
import time
from pathlib import Path

import numpy as np
from measure import machine, print_table

import jaxscm as scm

CURVES = Path(__file__).parents[1] / "tests" / "data" / "curves"


def row(name: str, case: dict) -> list[str]:
    problem = scm.Scenario(**case["scenario"]), scm.State(**case["start"]), case["alpha"]
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        curve = scm.solve(*problem)
        seconds.append(time.perf_counter() - began)
    error = max(
        np.abs(np.asarray(getattr(curve, k)) - x).max() for k, x in case["expected"].items()
    )
    errors = (f"{x:.0e}" for x in (case["tolerance"], error, curve.truncation_error))
    return [name, *errors, f"{seconds[0]:.1f} s", f"{1e3 * min(seconds):.0f} ms"]


def main() -> None:
    print(machine(), end="\n\n")
    cases = {path.stem: json.loads(path.read_text()) for path in sorted(CURVES.glob("*.json"))}
    rows = (row(name, case) for name, case in cases.items() if case["group"] != "gradient")
    print_table(["case", "tolerance", "error", "truncation_error", "first call", "warm"], rows)


if __name__ == "__main__":
    main()
