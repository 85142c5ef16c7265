"""The methods that prepare each pair of units once, and then join every two pairs.

    ⟨g′_i g′_k Δ²⟩ = ⟨g′_i g′_k⟩ ⟨Δ²⟩ + Σ_ab w_a w_b Cov(g′_i g′_k, g_a g_b)

The sum has of the order of K² (K + M)² terms, but there are only of the order of (K + M)² products.
Each product is a function on the plane of its two fields, and is expanded once. A covariance then
needs just the two expansions and the 2 × 2 coupling of their planes; see `planes.py`.
"""

import abc
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxscm._core.batching import bounded_vmap, in_chunks
from jaxscm._core.elementary import diagonal
from jaxscm._core.precision import Scalar, epsilon, full_dot
from jaxscm.activations.base import AbstractActivation, Activations
from jaxscm.activations.shifted import shifted
from jaxscm.averages import dropout
from jaxscm.averages.grids import Mesh
from jaxscm.averages.pair import standard_deviation
from jaxscm.averages.quartic import contraction, planes, two_slopes
from jaxscm.averages.quartic.base import (
    Bias,
    Estimate,
    Network,
    alike_for_equal_units,
    quadruples,
    symmetric_from_upper,
)
from jaxscm.averages.quartic.planes import Matrix, Part, coupling, plane

Couplings = Float[Array, "I J 2 2"]
Weights = Float[Array, "*I J"]  # With dropout, they depend on the pair of students.
Terms = Float[Array, "terms I"]

_VALUES: Part = 0
_SLOPES: Part = 1
# Up to this many, as for K = M = 2, evaluating ReLU's term in every stage is the faster way.
_FEW_QUADRUPLES = 30


class ByPlanes(abc.ABC):
    @abc.abstractmethod
    def _expand(
        self, f: AbstractActivation, g: AbstractActivation, part: Part, std: Array, cov: Scalar
    ) -> tuple[Matrix, Any]:
        """The axes of a pair's plane, and what describes f g or f′ g′ on it."""

    @abc.abstractmethod
    def _covariances(
        self, F: PyTree, G: PyTree, A: Couplings, weights: Weights, same: bool
    ) -> Terms:
        """Of each F with the weighted sum of all G. `same` says that F is of one field twice."""

    @abc.abstractmethod
    def _remainder(self, terms: Terms, F: PyTree, G: PyTree) -> Float[Array, "guesses I"]:
        """What the terms leave out."""

    @abc.abstractmethod
    def _pair_size(self, f: AbstractActivation, g: AbstractActivation) -> int:
        """Roughly how many numbers one pair holds in memory."""

    @abc.abstractmethod
    def _quadruple_size(self) -> int: ...

    def size(self, K: int, L: int) -> int:
        return quadruples(K, L) * self._quadruple_size()

    def _planes(
        self, functions: Activations, part: Part, C: Array, pairs: np.ndarray, bias: Bias = None
    ) -> Any:
        def expand(std: Array, covariance: Scalar, biases: Any) -> tuple[Matrix, Any]:
            return self._expand(shifted(f, biases[0]), shifted(g, biases[1]), part, std, covariance)

        (f, g), (a, b) = functions, pairs.T
        std = jnp.stack([standard_deviation(f, C[a, a]), standard_deviation(g, C[b, b])], axis=1)
        biases = (None, None) if bias is None else (bias[a], bias[b])
        return bounded_vmap(expand, self._pair_size(f, g))(std, C[a, b], biases)

    def _join(
        self, F: PyTree, G: PyTree, between: Couplings, weights: Weights, same: bool
    ) -> Terms:
        couple = jax.vmap(jax.vmap(coupling, (None, 0, 0)), (0, 0, None))
        return self._covariances(F[1], G[1], couple(F[0], between, G[0]), weights, same)

    def prepare(self, teacher: AbstractActivation, T: Float[Array, "M M"], bias: Bias) -> Any:
        return self._planes((teacher, teacher), _VALUES, T, _upper(len(T)), bias)

    def summed(self, network: Network, prepared: PyTree) -> Estimate:
        f, g, C, w, slopes, square, backward, bias, kappa = network
        K, M = len(slopes), len(C) - len(slopes)
        students = _upper(K)
        mixed = np.argwhere(np.ones((K, M))) + np.array([0, K])
        F = self._planes((backward, backward), _SLOPES, C, students, bias)
        blocks = [self._planes((f, h), _VALUES, C, x, bias) for h, x in ((f, students), (g, mixed))]
        G = _joined(*blocks, prepared)
        pairs = np.concatenate([students, mixed, _upper(M) + K])
        a, b = pairs.T
        weights = w[a] * w[b] * (2.0 - (a == b))

        def summed_rows(rows: slice, same: bool) -> Float[Array, "rows terms"]:
            def chunk(F: PyTree, students: Array) -> Float[Array, "I terms"]:
                between = C[students[:, None, :, None], pairs[:, None, :]]
                factor = dropout.factor(kappa, K, (students[:, :1], students[:, 1:]), (a, b))
                return self._join(F, G, between, weights * factor, same).T

            selected = jax.tree.map(lambda x: x[rows], (F, students))
            return in_chunks(chunk, len(pairs) * self._quadruple_size())(*selected)

        kinds = [(np.s_[:K], True), (np.s_[K:], False)][:K]
        terms = jnp.concatenate([summed_rows(rows, same) for rows, same in kinds]).T
        value = slopes * square + _symmetric(terms.sum(axis=0), K)
        remainder = self._remainder(terms, *jax.lax.stop_gradient((F[1], G[1])))
        return Estimate(alike_for_equal_units(value, network), _symmetric(remainder, K))

    def single(self, g: Activations, C: Array, means: Scalar) -> Scalar:
        F = self._planes(g[:2], _SLOPES, C, np.array([[0, 1]]))
        G = self._planes(g[2:], _VALUES, C, np.array([[2, 3]]))
        return means + self._join(F, G, C[None, None, :2, 2:], jnp.ones(1), same=False).sum()


@dataclass(frozen=True)
class SeriesI4(ByPlanes):
    order: int
    detail: int = 0  # As in `Mesh`.

    def mesh(self, *activations: AbstractActivation) -> Mesh:
        # A high order means large norms, where a coarse grid aliases and `_remainder` misses that.
        spare = 0 if any(len(g.kinks) for g in activations) else max(self.order - 24, 0)
        return Mesh(self.order + spare, self.detail)

    def _expand(
        self, f: AbstractActivation, g: AbstractActivation, part: Part, std: Array, cov: Scalar
    ) -> tuple[Matrix, Any]:
        return planes.expand_product(f, g, part, std, cov, self.order, self.mesh(f, g))

    def _planes(
        self, functions: Activations, part: Part, C: Array, pairs: np.ndarray, bias: Bias = None
    ) -> Any:
        """A unit with itself needs samples only on a line. Such pairs come first."""
        f = functions[0]
        units = np.count_nonzero(pairs[:, 0] == pairs[:, 1])
        if len(f.kinks) or not units:
            return super()._planes(functions, part, C, pairs, bias)

        def line(std: Scalar, bias: Any) -> tuple[Matrix, Any]:
            return planes.expand_square(shifted(f, bias), part, std, self.order, self.mesh(f))

        std = standard_deviation(f, diagonal(C)[:units])
        lines = jax.vmap(line)(std, None if bias is None else bias[:units])
        if units == len(pairs):
            return lines
        return _joined(lines, super()._planes(functions, part, C, pairs[units:], bias))

    def _covariances(
        self, F: PyTree, G: PyTree, A: Couplings, weights: Weights, same: bool
    ) -> Terms:
        if same:
            return contraction.covariances_on_a_line(
                F, G, A, jnp.broadcast_to(weights, A.shape[:2])
            )
        each = contraction.covariances(F, G, A)
        return full_dot(each, weights) if weights.ndim == 1 else jnp.sum(each * weights, axis=-1)

    def _remainder(self, terms: Terms, F: PyTree, G: PyTree) -> Float[Array, "guesses I"]:
        return contraction.remainder(terms, F, G)[None]

    def is_slow(self, K: int, L: int) -> bool:
        return True

    def _pair_size(self, f: AbstractActivation, g: AbstractActivation) -> int:
        return planes.nodes(f, g, self.mesh(f, g))

    def _quadruple_size(self) -> int:
        return 2 * self.order**2


@dataclass(frozen=True)
class TwoSlopesI4(ByPlanes):
    def _expand(self, f: Any, g: Any, part: Part, std: Array, cov: Scalar) -> tuple[Matrix, Any]:
        # g′ jumps, so ⟨g′ g′⟩ is off by the root of the shrinkage. Slopes get the least possible.
        fields = plane(std, cov, epsilon() if part == _SLOPES else None)
        left, scale = jnp.array([f._left_slope(), g._left_slope()]), 1 if part == _SLOPES else std
        odd, even = scale * (1 + left) / 2, scale * (1 - left) / 2
        return fields.axes, two_slopes.Corner(fields.c, fields.s, odd, even)

    def _covariances(
        self, F: PyTree, G: PyTree, A: Couplings, weights: Weights, same: bool
    ) -> Terms:
        rows, columns = np.indices(A.shape[:2]).reshape(2, -1)
        F, G = jax.tree.map(lambda x: x[rows], F), jax.tree.map(lambda x: x[columns], G)
        each = jax.vmap(two_slopes.covariance_on_a_line) if same else two_slopes.covariances
        return jnp.sum(each(F, G, A.reshape(-1, 2, 2)).reshape(1, *A.shape[:2]) * weights, axis=-1)

    def _remainder(self, terms: Terms, F: PyTree, G: PyTree) -> Float[Array, "guesses I"]:
        return terms[:0]

    def is_slow(self, K: int, L: int) -> bool:
        return quadruples(K, L) > _FEW_QUADRUPLES

    def _pair_size(self, f: AbstractActivation, g: AbstractActivation) -> int:
        return 1

    def _quadruple_size(self) -> int:
        return 8 * two_slopes.NODES


def _upper(units: int) -> np.ndarray:
    """Each unit with itself, and then with each later one."""
    return np.concatenate([np.argwhere(np.eye(units)), np.transpose(np.triu_indices(units, 1))])


def _symmetric(entries: Float[Array, "*n upper"], units: int) -> Float[Array, "*n units units"]:
    """The matrix with these entries at `_upper`."""
    by_row = np.lexsort(_upper(units).T[::-1])
    return entries[..., symmetric_from_upper(by_row, units)]


def _joined(*blocks: PyTree) -> PyTree:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *blocks)
