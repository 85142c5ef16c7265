"""What the studies share: their flags, and a fair baseline."""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.optimize import minimize_scalar

import jaxscm as scm


def flags(description: str | None, steps: int, dim: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("figures"), help="the folder to write to")
    parser.add_argument("--steps", type=int, default=steps, help="the most steps of L-BFGS")
    parser.add_argument("--dim", type=int, default=dim, help="the dimension of the simulations")
    return parser


def best_rate(run: Callable[[float], scm.Curve], rates: np.ndarray) -> float:
    """The η with the lowest final error: the best of `rates`, refined between its neighbours."""

    def error(eta: float) -> float:
        with warnings.catch_warnings(action="ignore", category=scm.AccuracyWarning):
            return float(np.nan_to_num(np.log(run(eta).eps_g[-1]), nan=100))

    best = int(np.argmin([error(eta) for eta in rates]))
    if best in (0, len(rates) - 1):
        raise ValueError(f"The best rate, {rates[best]:g}, is at an end of the scan; widen it.")
    bounds, precision = rates[[best - 1, best + 1]], {"xatol": 1e-3 * rates[best]}
    return float(minimize_scalar(error, bounds=bounds, options=precision).x)


def with_error(values: np.ndarray, digits: int) -> str:
    """The mean over runs, and its standard error."""
    return f"{values.mean():.{digits}f} ± {values.std(ddof=1) / len(values) ** 0.5:.{digits}f}"
