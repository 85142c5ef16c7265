"""A mixture of Gaussian clouds, whose centres lie in the span of the teacher's vectors."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxscm._core.batching import looped_vmap
from jaxscm._core.inputs import Check, Numbers, as_array, is_traced, require_finite, show
from jaxscm._core.modules import parameters
from jaxscm._core.precision import FULL, Scalar
from jaxscm._core.settings import with_default_settings
from jaxscm.inputs.base import Cloud, Inputs, Tree, are_weights

MAX_CLUSTERS = 256
PerCluster = Float[Array, " clusters"]

_HAS_WEIGHT = Check(are_weights, "The clusters' weights must be 0 or more, and not all 0.")
_HAS_WIDTH = Check(lambda _, x: (x > 0) & (x < np.inf), "The clusters' std must be above 0.")
_IS_FINITE = require_finite._replace(fault="The clusters' centers and labels must be finite.")


class Clusters(Inputs):
    """Inputs from a Gaussian mixture. Give it to `Scenario` as `inputs`.

    An example of cluster c is ξ = `std`[c] z + Σ_n `centers`[c, n] w*_n, with a standard normal z.

    Args:
        centers: a row for each of up to 256 clusters, and a column for each teacher unit.
        weights: how often each cluster is drawn; equally by default. They are normalised.
        std: one number, or one for each cluster.
        labels: one for each cluster. The teacher then only supplies the directions. By default
            it labels the examples.

    Example:
        ```python
        import numpy as np

        import jaxscm as scm

        inputs = scm.Clusters([[1], [-1]], std=0.8, labels=[1, -1])
        task = scm.Scenario("linear", "linear", [[1]], loss="hinge", classify=True, inputs=inputs)
        print(scm.solve(task, scm.State([[0.5]], [[0]]), np.arange(5)).eps_g)
        ```
    """

    centers: Float[Array, "clusters M"]
    weights: PerCluster
    std: Scalar | PerCluster
    labels: PerCluster | None

    @with_default_settings
    def __init__(
        self,
        centers: Numbers,
        weights: Numbers | None = None,
        std: Numbers = 1,
        labels: Numbers | None = None,
    ) -> None:
        self.centers = as_array("centers", centers, None)
        if self.centers.ndim != 2:
            raise ValueError(
                "centers must have a row for each cluster and a column for each teacher unit, as "
                f"in [[1], [-1]], got shape {self.centers.shape}."
            )
        count = len(self.centers)
        if not 1 <= count <= MAX_CLUSTERS:
            raise ValueError(f"centers must hold 1 to {MAX_CLUSTERS} clusters, got {count:,}.")
        self.weights = _for_each("weights", np.ones(count) if weights is None else weights, count)
        self.labels = None if labels is None else _for_each("labels", labels, count)
        self.std = as_array("std", std, None)
        if self.std.shape not in ((), (1,)):
            self.std = _for_each("std", self.std, count)
        self._check()
        with jax.ensure_compile_time_eval():  # Leaving a sum of 1 alone lets a file load exactly.
            if self.std.size == 1:
                self.std = self.std.reshape(())
            if is_traced(self.weights) or abs(self.weights.sum() - 1) > 1e-12:
                self.weights = self._chances

    @property
    def _chances(self) -> PerCluster:
        """A sweep or a derivative changes the weights without normalising them."""
        return self.weights / self.weights.sum()

    @property
    def _variances(self) -> PerCluster:
        return self.std**2 * np.ones(len(self.centers))

    @property
    def _clouds(self) -> Cloud:
        return Cloud(self._variances, self.centers, self.labels)

    @property
    def _shape_of_clouds(self) -> tuple[int, ...]:
        return (self.centers.shape[-2],)

    @property
    def _is_labelled(self) -> bool:
        return self.labels is not None

    def _each_cloud(self, function: Callable[..., Tree], *arguments: Any) -> Tree:
        return looped_vmap(function)(self._clouds, *arguments)

    def _mean_of_clouds(self, each: Tree) -> Tree:
        return jax.tree.map(lambda x: jnp.tensordot(self._chances, x, 1, precision=FULL), each)

    def _largest_variance(self) -> Scalar:
        return (self._chances * (self._variances + (self.centers**2).sum(axis=1))).sum()

    def _mean_variance(self) -> Scalar:
        return (self._chances * self._variances).sum()

    def _widening(self) -> Scalar:
        return self._variances.max()

    def _drawn_clouds(self, key: PRNGKeyArray, count: int) -> Cloud:
        drawn = jax.random.choice(key, len(self.centers), (count,), p=self._chances)
        return jax.tree.map(lambda x: x[drawn], self._clouds)

    def _conditions(self) -> list[tuple[Check, Any]]:
        finite = [(_IS_FINITE, x) for x in (self.centers, self.labels) if x is not None]
        return [(_HAS_WEIGHT, self.weights), (_HAS_WIDTH, self.std), *finite]

    def _check_teachers(self, M: int) -> None:
        if self.centers.shape[-1] != M:
            raise ValueError(
                f"centers must have a column for each of T's {M} units, got shape "
                f"{self.centers.shape}."
            )

    def __repr__(self) -> str:
        listed = (f"{name}={show(x)}" for name, x in parameters(self).items() if x is not None)
        return f"Clusters({', '.join(listed)})"


def _for_each(name: str, given: object, count: int) -> PerCluster:
    values = as_array(name, given, 1)
    if len(values) != count:
        raise ValueError(
            f"{name} must have a number for each of the {count} centers, got {len(values)}."
        )
    return values
