"""Design the Runge–Kutta pair in jaxscm/solver/tableau.py, and print that file's numbers.

python studies/tableau.py

Twelve evaluations leave order 6 many free parameters. They go into a stability polynomial that
follows exp(z) far down the negative axis, small error terms, and stages that stay bounded.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import linprog

jax.config.update("jax_enable_x64", True)

ORDER, STAGES, REACH = 6, 13, 18.0  # The last stage is the next step's first.
ESTIMATE = 1e-4  # The norm of the error estimate's leading terms.
LOWER = np.tril_indices(STAGES, -1)
# The weight of the conditions against the wishes, and the steps to take at each.
_TIGHTENING = {0.3: 40, 1.0: 40, 3.0: 40, 10.0: 40, 30.0: 40, 1e2: 60, 1e3: 80, 1e4: 100, 1e5: 100}

Tree = tuple["Tree", ...]


@functools.cache
def trees(nodes: int) -> list[Tree]:
    """Butcher's rooted trees. Each stands for one order condition."""
    if nodes == 1:
        return [()]
    joined = ((*t, u) for n in range(1, nodes) for t in trees(nodes - n) for u in trees(n))
    return sorted({tuple(sorted(tree)) for tree in joined})


def size(tree: Tree) -> int:
    return 1 + sum(map(size, tree))


def density(tree: Tree) -> int:
    return size(tree) * math.prod(map(density, tree))


def symmetry(tree: Tree) -> int:
    return math.prod(symmetry(u) ** tree.count(u) * math.factorial(tree.count(u)) for u in {*tree})


TREES = [tree for nodes in range(1, ORDER + 2) for tree in trees(nodes)]
SIZE, DENSITY, SYMMETRY = (np.array([*map(f, TREES)]) for f in (size, density, symmetry))


def elementary_weights(A: jax.Array) -> jax.Array:
    @functools.cache
    def of(tree: Tree) -> jax.Array:
        return math.prod((A @ of(u) for u in tree), start=jnp.ones(STAGES))

    return jnp.array([*map(of, TREES)])


def stability_coefficients() -> np.ndarray:
    """Those of z⁷ … z¹² that bring the polynomial closest to exp(z) on [−REACH, 0]."""
    z, powers = -REACH * np.sin(np.linspace(0, np.pi / 2, 400)) ** 2, np.arange(ORDER + 1, STAGES)
    gap = sum(z**n / math.factorial(n) for n in range(ORDER + 1)) - np.exp(z)
    basis, change = np.linalg.qr((z[:, None] / REACH) ** powers)
    left, one = gap - basis @ (basis.T @ gap), np.ones((len(z), 1))
    bounds = np.block([[basis, -one], [-basis, -one]]), np.r_[-left, left]
    best = linprog(np.eye(len(powers) + 1)[-1], *bounds, bounds=(None, None)).x[:-1]
    return np.linalg.solve(change, best - basis.T @ gap) / REACH**powers


def unpack(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The tableau, and each stage's weight at a fraction θ of the step as terms in θ … θ⁶."""
    A = jnp.zeros((STAGES, STAGES)).at[LOWER].set(x[: len(LOWER[0])])
    dense = x[len(LOWER[0]) :].reshape(STAGES, ORDER - 1)
    return A, jnp.column_stack([dense, A[-1] - dense.sum(axis=1)])


def conditions(x: jax.Array, target: np.ndarray) -> jax.Array:
    """Order 6, order 5 between steps, the stability polynomial, and stage order 2."""
    A, dense = unpack(x)
    weights, c, low = elementary_weights(A), A.sum(axis=1), SIZE < ORDER
    order = (weights @ A[-1] - 1 / DENSITY) * DENSITY**0.5
    wanted = (SIZE[:, None] == np.arange(1, ORDER)) / DENSITY[:, None]
    between = (weights @ dense[:, :-1] - wanted) * DENSITY[:, None] ** 0.5
    terms = [A[-1] @ jnp.linalg.matrix_power(A, n).sum(axis=1) for n in range(ORDER, STAGES - 1)]
    parts = order[SIZE <= ORDER], between[low] / 10, (jnp.array(terms) / target - 1) / 100
    return jnp.concatenate([*map(jnp.ravel, parts), (A @ c - c**2 / 2)[2:]])


def wishes(x: jax.Array, quiet: float) -> jax.Array:
    """What should be small."""
    A, dense = unpack(x)
    weights, c = elementary_weights(A), A.sum(axis=1)
    theta = np.array([0.2, 0.4, 0.6, 0.8, 0.9])
    z = -REACH * np.sin(np.linspace(0.1, np.pi / 2, 24)) ** 2
    stages: list[jax.Array] = []
    for row in A:
        stages.append(1 + z * sum((a * y for a, y in zip(row, stages, strict=False)), 0 * z))
    Y, b = jnp.array(stages), dense @ theta ** np.arange(1, ORDER + 1)[:, None]
    # How far a rounding error in each stage moves the result, at the step's end and before.
    echoes: list[jax.Array] = []
    for column, own in zip(A.T[::-1], jnp.column_stack([b, A[-1]])[::-1], strict=True):
        later = sum(a * echo for a, echo in zip(column[::-1], echoes, strict=False))
        echoes.append(z * (own[:, None] + later))
    parts = [
        quiet * jnp.array(echoes) / (1 + jnp.array(echoes) ** 2 / 100) ** 0.25,
        3e3 * ((weights @ A[-1] - 1 / DENSITY) / SYMMETRY)[SIZE > ORDER],
        5e2 * ((weights @ b - theta**ORDER / DENSITY[:, None]) / SYMMETRY[:, None])[SIZE == ORDER],
        0.03 * A[LOWER],
        1e-3 * dense[:, :-1],
        0.02 * jnp.arcsinh(Y),
        0.05 * jnp.arcsinh(1 + z * (b.T @ Y) - np.exp(theta[:, None] * z)),
        30 * (c - jnp.clip(c, 0.01, 0.995))[1:-1],
        10 * (A @ c**2 - c**3 / 3),
    ]
    return jnp.concatenate([*map(jnp.ravel, parts)])


@jax.jit
def residuals(
    x: jax.Array, target: np.ndarray, hard: float, soft: float, quiet: float
) -> jax.Array:
    return jnp.concatenate([hard * conditions(x, target), soft * wishes(x, quiet)])


jacobian = jax.jit(jax.jacfwd(residuals))


def minimized(x: np.ndarray, steps: int, *weights: object) -> np.ndarray:
    """Levenberg–Marquardt with geodesic acceleration, which SciPy's lacks and this valley needs."""

    def f(x: np.ndarray) -> np.ndarray:
        return np.asarray(residuals(x, *weights))

    damping, r = 1e-2, f(x)
    for _ in range(steps):
        J = np.asarray(jacobian(x, *weights))
        for _ in range(12):
            inverse = np.linalg.inv(J.T @ J + damping * np.eye(len(x)))
            step = -inverse @ (J.T @ r)
            bend = -inverse @ (J.T @ (100 * (f(x + step / 10) - r) - 10 * J @ step))
            trial = x + step + bend * (bend @ bend < step @ step)
            if (after := f(trial)) @ after < r @ r:
                x, r, damping = trial, after, damping / 3
                break
            damping *= 4
        else:
            break
    return x


def random_start(seed: int) -> np.ndarray:
    A = np.tril(np.random.default_rng(seed).uniform(size=(STAGES, STAGES)), -1)
    c = np.r_[np.linspace(0.2, 1, STAGES)[:-2] ** 2, 1]
    A[1:] *= (c / A[1:].sum(axis=1))[:, None]
    return np.r_[A[LOWER], np.zeros(STAGES * (ORDER - 1))]


def design(
    x: np.ndarray, target: np.ndarray, tightening: dict[float, int], quiet: float
) -> tuple[float, np.ndarray]:
    """The cost, which is infinite if the conditions were not met, and the unknowns."""
    for hard, steps in tightening.items():
        x = minimized(x, steps, target, hard, 1.0, quiet)
    for _ in range(30):
        J, r = (np.asarray(f(x, target, 1.0, 0.0, 0.0))[:200] for f in (jacobian, residuals))
        if not np.abs(r).max() < 1:
            break
        x = x - np.linalg.lstsq(J, r, rcond=1e-10)[0]
    cost = float(np.square(residuals(x, target, 0.0, 1.0, quiet)).sum())
    return cost if np.abs(r).max() < 1e-14 else math.inf, x


def error_weights(A: jax.Array) -> np.ndarray:
    """Weights that are blind up to order 5, and as sensitive as can be at order 6."""
    weights = np.asarray(elementary_weights(A)) / SYMMETRY[:, None]
    _, values, vectors = np.linalg.svd(weights[SIZE < ORDER])
    blind = vectors[values < 1e-11]
    _, values, vectors = np.linalg.svd(weights[SIZE == ORDER] @ blind.T)
    return ESTIMATE * vectors[0] @ blind / values[0]


def main() -> None:
    target = stability_coefficients()
    found = (design(random_start(seed), target, _TIGHTENING, 0.0) for seed in range(16))
    _, x = min(found, key=lambda each: each[0])
    # No random start converges if the rounding errors count from the beginning.
    cost, x = design(x, target, dict.fromkeys([1e3, 1e4, 1e5], 150), 5e-4)
    A, dense = unpack(x)
    print(f"# cost {cost:.4f}")
    print("STAGES =", [row[:n].tolist() for n, row in enumerate(A)][1:])
    print("ERROR =", error_weights(A).tolist())
    print("BETWEEN =", dense.tolist())


if __name__ == "__main__":
    main()
