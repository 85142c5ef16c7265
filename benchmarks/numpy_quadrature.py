"""The full equations for tanh by direct quadrature over all K + M fields, in NumPy and SciPy."""

import numpy as np
from scipy.integrate import solve_ivp
from scipy.special import roots_hermitenorm


def product_rule(nodes: int, fields: int, prune: bool) -> tuple[np.ndarray, np.ndarray]:
    """Gauss–Hermite in every direction. `prune` drops the corners, which weigh nothing."""
    z, w = roots_hermitenorm(nodes)
    index = np.indices([nodes] * fields).reshape(fields, -1)
    weights = (w / w.sum())[index].prod(axis=0)
    kept = weights > (1e-14 if prune else 0)
    return z[index[:, kept]], weights[kept]


def solve(
    case: dict, nodes: int, method: str, rtol: float, prune: bool = True
) -> tuple[np.ndarray, int]:
    """[Q | R] at each time, and the number of evaluations."""
    T, eta = np.array(case["scenario"]["T"]), case["scenario"]["eta"]
    start = np.hstack([case["start"]["Q"], case["start"]["R"]])
    K, L = start.shape
    points, weights = product_rule(nodes, L, prune)

    def rates(_: float, flat: np.ndarray) -> np.ndarray:
        rows = flat.reshape(K, L)
        variances, axes = np.linalg.eigh(np.block([[rows], [rows[:, K:].T, T]]))
        fields = (axes * np.sqrt(np.maximum(variances, 0))) @ axes.T @ points
        hidden = np.tanh(fields)
        delta = (1 - hidden[:K] ** 2) * (hidden[K:].sum(axis=0) - hidden[:K].sum(axis=0))
        weighted = delta * weights
        change = eta * weighted @ fields.T
        change[:, :K] += change[:, :K].T + eta**2 * weighted @ delta.T
        return change.ravel()

    alpha = case["alpha"]
    run = solve_ivp(rates, (0, alpha[-1]), start.ravel(), method, alpha, rtol=rtol, atol=rtol / 100)
    return run.y.T.reshape(-1, K, L), run.nfev
