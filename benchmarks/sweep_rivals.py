"""The workloads of `sweeps.py` and their rivals, without JAX, so that a process starts quickly."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from baseline import solve_erf
from numpy_series import make_solver
from scipy.special import expit, ndtr

ERF_START, ERF_ALPHA = (np.diag([0.1, 0.25, 0.4]), 1e-3 * np.eye(3)), np.linspace(0, 3000, 31)
GELU_T, GELU_ALPHA = np.diag([1.0, 2.0]), np.linspace(0, 100, 11)


class Rival(NamedTuple):
    name: str
    points: Callable[[int], Sequence[Any]]
    solve: Callable[[Any, Any], np.ndarray]  # From a setting and a point to R.
    settings: list[Any]
    exact: Any
    alpha: np.ndarray


def gelu_starts(count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The reference case's start, with each entry scaled by 0.8 to 1.2."""
    factors = np.random.default_rng(0).uniform(0.8, 1.2, (count, 2, 2))
    return [(np.diag([0.1, 0.2] * a), np.diag(1e-3 * b)) for a, b in factors]


@functools.cache
def _series(order: int) -> Callable[..., np.ndarray]:
    return make_solver(lambda x: x * ndtr(x), lambda x: x * expit(x), GELU_T, order)


def _solve_gelu(setting: tuple[str, int, float], start: Any) -> np.ndarray:
    method, order, rtol = setting
    return _series(order)(*start, GELU_ALPHA, method, rtol)[..., 2:]


def _solve_erf(rtol: float, eta: float) -> np.ndarray:
    return solve_erf(*ERF_START, eta, ERF_ALPHA, rtol)


def warm_up() -> None:
    _solve_erf(1e-6, 0.1)


ERF = Rival(
    "baseline.py",
    lambda count: np.linspace(0.1, 0.5, count).tolist(),
    _solve_erf,
    [1e-7, 3e-8, 2e-8, 1e-8, 3e-9, 1e-9],
    1e-12,
    ERF_ALPHA,
)
GELU = Rival(
    "NumPy + SciPy",
    gelu_starts,
    _solve_gelu,
    [(m, 28, rtol) for m in ("LSODA", "RK45", "DOP853") for rtol in (3e-7, 1e-7, 3e-8, 1e-8)],
    ("DOP853", 64, 1e-12),
    GELU_ALPHA,
)
