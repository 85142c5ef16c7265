"""Many runs in step, spread over the cores."""

import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from jaxscm.dynamics.scenario import Scenario
from jaxscm.dynamics.state import State, symmetric
from jaxscm.simulation import sgd
from jaxscm.simulation.weights import Weights, draw, matmul

_START, _TRAINING, _TESTING = range(3)


def workers() -> int:
    """XLA gives a loop of small steps one core, so on a CPU each core gets a group of runs."""
    if jax.default_backend() != "cpu":
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Ensemble:
    def __init__(
        self,
        plan: sgd.Plan,
        scenario: Scenario,
        start: State,
        key: UInt32[Array, " 2"],
        runs: int,
        pool: Executor,
    ) -> None:
        self._shared, self._alpha0, self._runs, self._pool = (
            (plan, scenario, key),
            start.alpha,
            runs,
            pool,
        )
        size = math.ceil(runs / workers())
        # Equal groups share one compilation; the spare runs are dropped.
        self._groups = np.arange(size * math.ceil(runs / size)).reshape(-1, size)
        self._weights = [_draw(*self._shared, group, start) for group in self._groups]
        self.examples = 0

    def train_to(self, examples: int) -> None:
        self._weights = self._map(_train, self._alpha0, self.examples, examples)
        self.examples = examples

    def overlaps(self) -> list[np.ndarray]:
        """Q, R and v of each run."""
        return [self._join(parts) for parts in zip(*map(_overlaps, self._weights), strict=True)]

    def test(self) -> np.ndarray:
        return self._join(self._map(_test, self.examples))

    def _map(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        def run(group: np.ndarray, weights: Weights) -> Any:
            return jax.block_until_ready(function(*self._shared, group, weights, *arguments))

        return list(self._pool.map(run, self._groups, self._weights))

    def _join(self, parts: Any) -> np.ndarray:
        return np.concatenate(parts)[: self._runs]


def _keys(key: UInt32[Array, " 2"], runs: Array, purpose: int, at: Any = 0) -> Array:
    """Philox is several times faster than JAX's default on a CPU."""
    shared = jax.random.wrap_key_data(key, impl="philox4x32")
    shared = jax.random.fold_in(jax.random.fold_in(shared, purpose), at)
    return jax.vmap(functools.partial(jax.random.fold_in, shared))(runs)


@functools.partial(jax.jit, static_argnums=0)
def _draw(plan: sgd.Plan, scenario: Scenario, key: Array, runs: Array, start: State) -> Weights:
    one = functools.partial(draw, start, scenario.T, plan.dim, plan.drifts)
    return jax.vmap(one)(_keys(key, runs, _START))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=4)
def _train(
    plan: sgd.Plan, scenario: Scenario, key: Array, runs: Array, weights: Weights, *span: Array
) -> Weights:
    alpha0, first, last = span
    one = functools.partial(sgd.train, plan, scenario, alpha0, first, last)
    return jax.vmap(one)(weights, _keys(key, runs, _TRAINING))


@functools.partial(jax.jit, static_argnums=0)
def _test(
    plan: sgd.Plan, scenario: Scenario, key: Array, runs: Array, weights: Weights, examples: Array
) -> Array:
    return jax.vmap(functools.partial(sgd.test, plan, scenario))(
        weights, _keys(key, runs, _TESTING, examples)
    )


@jax.jit
@jax.vmap
def _overlaps(weights: Weights) -> tuple[Array, Array, Array]:
    W = weights.student
    return symmetric(matmul(W, W.T)), matmul(W, weights.teacher.T), jnp.copy(weights.v)
