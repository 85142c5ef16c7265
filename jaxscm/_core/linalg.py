"""Matrix factorisations that are safe under `vmap`, and have derivatives at repeated eigenvalues.

On a CPU, a large batch for LAPACK waits for XLA's threads. Two such calls in one program can each
hold a thread and wait for the other for ever. So here a CPU takes a batch one matrix at a time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Complex, Float, Inexact, PyTree

from jaxscm._core.batching import in_one_kernel, in_turn
from jaxscm._core.differentiation import spoiled_unless
from jaxscm._core.precision import epsilon, full_dot
from jaxscm._core.settings import with_default_settings

Matrix = Inexact[Array, "n n"]
FEW_ROWS = 24


@jax.custom_jvp
def eigh(matrix: Matrix) -> tuple[Float[Array, " n"], Matrix]:
    """Eigenvectors have derivatives only for changes that keep equal eigenvalues equal."""
    values, vectors = in_turn(jnp.linalg.eigh, matrix)
    return values, vectors


@eigh.defjvp
@with_default_settings
def _eigh_jvp(primals: PyTree, tangents: PyTree) -> PyTree:
    values, vectors = result = eigh(*primals)
    change = full_dot(vectors.T, full_dot((tangents[0] + tangents[0].T) / 2, vectors))
    gaps = values - values[:, None]
    apart = jnp.abs(gaps) > epsilon() ** 0.7 * jnp.abs(values).max()
    turn = change * (apart / jnp.where(apart, gaps, 1))
    return result, (jnp.diagonal(change), full_dot(vectors, turn))


def eigvalsh(matrix: Matrix) -> Float[Array, " n"]:
    return eigh(matrix)[0]


@jax.custom_jvp
def pinv(matrix: Matrix, rtol: ArrayLike) -> Matrix:
    return in_turn(lambda matrix, rtol: jnp.linalg.pinv(matrix, rtol=rtol), matrix, rtol)


@pinv.defjvp
@with_default_settings
def _pinv_jvp(primals: PyTree, tangents: PyTree) -> tuple[Matrix, Matrix]:
    """From Golub and Pereyra (1973), for a rank that does not change."""
    A, P, change = primals[0], pinv(*primals), tangents[0]
    left, right = (jnp.eye(len(x)) - full_dot(x, y) for x, y in ((A, P), (P, A)))
    outside = _product(P, P.conj().T, change.conj().T, left)
    outside += _product(right, change.conj().T, P.conj().T, P)
    return P, outside - _product(P, change, P)


@jax.custom_jvp
def whitening(matrix: Matrix) -> tuple[Matrix, Matrix]:
    """The Cholesky factor L of a positive definite matrix, and L⁻¹."""

    def both(matrix: Matrix) -> tuple[Matrix, Matrix]:
        root = jnp.linalg.cholesky(matrix)
        return root, jax.scipy.linalg.solve_triangular(root, jnp.eye(len(root)), lower=True)

    return in_turn(both, matrix)


@whitening.defjvp
@with_default_settings
def _whitening_jvp(primals: PyTree, tangents: PyTree) -> PyTree:
    root, inverse = result = whitening(*primals)
    change = _product(inverse, (tangents[0] + tangents[0].T) / 2, inverse.T)
    lower = change * (jnp.tri(len(root)) - jnp.eye(len(root)) / 2)
    return result, (full_dot(root, lower), -full_dot(lower, inverse))


def inverses(matrices: Inexact[Array, "..."], axis: int) -> Inexact[Array, "..."]:
    """Of matrices that need no pivoting, whose rows are on `axis` and columns on the next axis.

    Small ones are quicker all at once than in LAPACK, which a single kernel cannot call.
    """
    size = matrices.shape[axis]
    if size > FEW_ROWS and not in_one_kernel.value:
        last = jnp.moveaxis(matrices, (axis, axis + 1), (-2, -1))
        found = jax.vmap(_inverse)(last.reshape(-1, size, size)).reshape(last.shape)
        return jnp.moveaxis(found, (-2, -1), (axis, axis + 1))
    rows, columns = np.indices(matrices.shape, sparse=True)[axis : axis + 2]

    def parts(A: Array, n: Array) -> tuple[Array, Array]:
        row = jax.lax.dynamic_index_in_dim(A, n, axis)
        column = jax.lax.dynamic_index_in_dim(A, n, axis + 1)
        pivot = jax.lax.dynamic_index_in_dim(row, n, axis + 1)
        return jnp.where(columns == n, 1, row) * (1 / pivot), column

    def eliminate(n: Array, last: tuple[Array, ...]) -> tuple[Array, ...]:
        """One step of Gauss and Jordan's method, in place."""
        A, row, column = last
        A = jnp.where(rows == n, row, jnp.where(columns == n, 0, A) - column * row)
        # Handing these on keeps XLA from computing them anew for each entry.
        return A, *parts(A, n + 1)

    return jax.lax.fori_loop(0, size, eliminate, (matrices, *parts(matrices, jnp.array(0))))[0]


def _inverse(matrix: Matrix) -> Matrix:
    return in_turn(jnp.linalg.inv, matrix)


def orthonormal_rows(rows: Float[Array, "n dim"]) -> Float[Array, "n dim"]:
    """By Gram and Schmidt's method, which unlike a QR factorisation needs no LAPACK."""

    def add(n: Array, done: Float[Array, "n dim"]) -> Float[Array, "n dim"]:
        rest = rows[n] - full_dot(full_dot(done, rows[n]), done)
        return done.at[n].set(rest / jnp.sqrt(jnp.sum(rest * rest)))

    return jax.lax.fori_loop(0, len(rows), add, jnp.zeros_like(rows))


def _product(first: Matrix, *others: Matrix) -> Matrix:
    return full_dot(first, _product(*others)) if others else first


class _Decomposition(NamedTuple):
    values: Complex[Array, " n"]
    left: Complex[Array, "n n"]
    right: Complex[Array, "n n"]


def spectrum(
    matrix: Float[Array, "n n"], basis: Float[Array, "m n"] | None = None
) -> tuple[Complex[Array, " n"], Float[Array, "n m"]]:
    """Eigenvalues by falling real part, and real eigenvectors of unit length as rows.

    A complex pair gets the real and the imaginary part of its eigenvector, which span its plane.
    They are given as sums of the columns of `basis`, if there is one.
    """
    values, _, right = _decompose(matrix)
    rows = jnp.where(values.imag[:, None] >= 0, right.T.real, right.T.imag)
    rows = rows if basis is None else full_dot(rows, basis.T)
    # The first of the largest entries is made positive, whichever of them rounding favours.
    large = jnp.abs(rows) >= 0.999 * jnp.abs(rows).max(axis=1, keepdims=True)
    sign = jnp.sign(jnp.take_along_axis(rows, jnp.argmax(large, axis=1)[:, None], axis=1))
    rows = sign * rows / jnp.linalg.norm(rows, axis=1, keepdims=True)
    # Rounding can turn a repeated real eigenvalue into a pair.
    is_real = jnp.abs(values.imag) <= epsilon() ** 0.75 * jnp.abs(values).max()
    return jnp.where(is_real, values.real, values), rows


@jax.custom_jvp
def _decompose(matrix: Float[Array, "n n"]) -> _Decomposition:
    values, left, right = in_turn(jax.lax.linalg.eig, matrix)
    order = jnp.lexsort((-values.imag, -values.real))
    return _Decomposition(values[order], left[:, order], right[:, order])


@_decompose.defjvp
@with_default_settings
def _decompose_jvp(primals: PyTree, tangents: PyTree) -> tuple[_Decomposition, _Decomposition]:
    """Equal eigenvalues get the derivative of their mean. Eigenvectors get NaN."""
    [change] = tangents
    values, left, right = result = _decompose(*primals)
    equal = jnp.abs(values[:, None] - values) <= epsilon() ** 0.45 * jnp.abs(values).max()
    overlaps = jnp.where(equal, full_dot(left.conj().T, right), 0)
    inverse = jnp.where(equal, pinv(overlaps, epsilon() ** 0.4), 0)
    own = jnp.sum(full_dot(full_dot(inverse, left.conj().T), change) * right.T, axis=1)
    mean = full_dot(equal / equal.sum(axis=1, keepdims=True), own)
    # An eigenvalue that lacks eigenvectors moves with a root of the change.
    complete = jnp.abs(jnp.diagonal(full_dot(inverse, overlaps)) - 1) < 1e-3
    generic = jnp.sum(change * np.random.default_rng(0).uniform(1, 2, change.shape))
    real = jnp.where(complete, mean.real, spoiled_unless(complete, generic))
    unknown = jax.lax.complex(*[spoiled_unless(jnp.isinf(left), generic)] * 2)
    return result, _Decomposition(jax.lax.complex(real, mean.imag), unknown, unknown)
