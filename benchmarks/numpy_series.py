"""The Hermite series in vectorised NumPy and SciPy: what a careful one-off script would do.

Everything constant is computed once, each series is summed once per pair, and no Python loop runs
inside the right-hand side.
"""

from collections.abc import Callable

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.integrate import solve_ivp

Function = Callable[[np.ndarray], np.ndarray]


def make_solver(
    student: Function, teacher: Function, T: np.ndarray, order: int
) -> Callable[..., np.ndarray]:
    """A function (Q, R, alpha, method, rtol) that returns [Q | R] at each α, for small η."""
    z, weights = hermegauss(order + 12)
    basis = np.ones((order + 2, len(z)))
    basis[1] = z
    for n in range(1, order + 1):
        basis[n + 1] = (z * basis[n] - np.sqrt(n) * basis[n - 1]) / np.sqrt(n + 1)
    project = (basis * weights / weights.sum()).T
    teacher_coefficients = teacher(np.sqrt(T.diagonal())[:, None] * z) @ project
    once = np.arange(1.0, order + 1)
    twice = np.sqrt(once * (once + 1))

    def solve(
        Q: np.ndarray, R: np.ndarray, alpha: np.ndarray, method: str, rtol: float
    ) -> np.ndarray:
        K, M = R.shape
        C = np.block([[Q, R], [R.T, T]])
        b = np.vstack([np.empty((K, order + 2)), teacher_coefficients])
        signs = np.r_[-np.ones(K), np.ones(M)]
        powers = np.ones((K, K + M, order))

        def rates(_alpha: float, y: np.ndarray) -> np.ndarray:
            C[:K] = rows = y.reshape(K, -1)
            C[K:, :K] = rows[:, K:].T
            std = np.sqrt(C.diagonal())
            scale = std[:K, None] * std
            b[:K] = a = student(std[:K, None] * z) @ project
            powers[..., 1:] = (rows / scale)[..., None]
            series = powers.cumprod(axis=-1)
            curvature = np.matmul(series * b[:, :-2], (a[:, 2:] * twice)[..., None])[..., 0]
            slopes = np.matmul(series * b[:, 1:-1], (a[:, 1:-1] * once)[..., None])[..., 0]
            out = (curvature @ signs / std[:K] ** 2)[:, None] * rows + (slopes * signs / scale) @ C
            out[:, :K] = out[:, :K] + out[:, :K].T
            return out.ravel()

        span, start = (0, alpha[-1]), C[:K].flatten()
        result = solve_ivp(rates, span, start, method, alpha, rtol=rtol, atol=rtol / 100)
        return result.y.T.reshape(len(alpha), K, -1)

    return solve
