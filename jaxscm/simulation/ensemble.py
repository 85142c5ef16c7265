"""Many runs in step, spread over the cores."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from jaxscm._core.batching import cores, default_device, on_cpu
from jaxscm._core.compiling import Jitted
from jaxscm._core.digests import digest_of
from jaxscm._core.precision import full_dot
from jaxscm._core.settings import with_default_settings
from jaxscm.model import Scenario, State, symmetric
from jaxscm.model.state import MOMENTUM, PER_BAND, PER_UNIT, student_blocks
from jaxscm.model.terms import Weights, gathered
from jaxscm.results.result import SimulationSettings
from jaxscm.rules.bends import checked_loss
from jaxscm.rules.optimizer_checks import checked_optimizer
from jaxscm.simulation import sgd
from jaxscm.simulation.drawing import draw, factor
from jaxscm.simulation.optimized import MOMENTUM_WEIGHTS, SQUARE_WEIGHTS
from jaxscm.simulation.spaces import OverlapSpace, Space

_TRAINING, _TESTING, _STARTING = range(3)


def workers() -> int:
    """XLA gives a loop of small steps one core, so on a CPU each core gets a group of runs."""
    return cores() if on_cpu() else 1


def _groups(runs: int, space: Space) -> np.ndarray:
    """A row of runs for each. Equal groups share one compilation; the spare runs are dropped."""
    # Each run in a group holds a block of examples, so a group must not be too large.
    largest = (32 if on_cpu() else 1024) * (4 if isinstance(space, OverlapSpace) else 1)
    size = math.ceil(runs / (workers() * math.ceil(runs / (workers() * largest))))
    return np.arange(size * math.ceil(runs / size)).reshape(-1, size)


class Ensemble:
    """The weights of all runs, which have each seen the same number of `examples`."""

    def __init__(
        self,
        settings: SimulationSettings,
        space: Space,
        scenario: Scenario,
        starts: list[State],
        key: UInt32[Array, " 2"],
        pool: Executor,
    ) -> None:
        self._settings = settings
        self._space = space
        self._scenario = scenario
        self._starts = starts
        self._start = starts[0]  # For what all have in common.
        self._key = key
        self._runs = len(starts)
        self._pool = pool
        self._groups = _groups(self._runs, space)
        self._weights = [
            draw(
                scenario, self._starts_of(runs), space, [[*key.tolist(), n] for n in runs.tolist()]
            )
            for runs in self._groups
        ]
        terms = tuple(scenario._chain(switched_on=True))
        own_code = checked_loss(scenario.loss) + checked_optimizer(scenario.optimizer, False)
        self._training = sgd.Training(terms, own_code)
        self.examples = 0
        if scenario._adapts:
            self._weights = self._map(self._with_square)
        if scenario.terms:
            # Tracing the runs also finds the terms' mistakes before anything is compiled.
            keys = _keys(key, self._groups[0], _TRAINING, 0)
            train = functools.partial(_train_group, self._training, space)
            traced = jax.make_jaxpr(train)(scenario, (self.alpha, 0, 0), self._weights[0], keys)
            digest = self._training.digest + digest_of(traced)
            self._training = self._training._replace(digest=digest)

    def _starts_of(self, runs: np.ndarray) -> list[State]:
        return [self._starts[run % self._runs] for run in runs]

    def _with_square(self, runs: np.ndarray, weights: Weights) -> Weights:
        """Each weight's V starts at its mean."""
        if self._start.delta_square is None:
            mean = self._on_fresh_examples(_mean_square, _STARTING, runs, weights)
        else:
            mean = jnp.asarray(np.array([start.delta_square for start in self._starts_of(runs)]))
        square = mean[..., None] * self._square_of_inputs(weights)
        return dataclasses.replace(weights, extra=weights.extra | {SQUARE_WEIGHTS: square})

    def _square_of_inputs(self, weights: Weights) -> Float[Array, "runs 1 dim"]:
        """The mean square of each input, as the optimiser takes it."""
        ones = jnp.ones_like(weights.student[:, :1])
        if self._scenario._spectrum is None or self._scenario._rule().takes_sign:
            return ones
        return weights.extra["_input_std"][:, None] ** 2

    @property
    def alpha(self) -> float:
        return float(self._start.alpha) + self.examples / self._settings.dim

    def train_to(self, examples: int) -> None:
        span = self._start.alpha, self.examples, examples
        program = _train_in_lanes if isinstance(self._space, OverlapSpace) else _train_in_place
        train = functools.partial(program, self._training, self._space, self._scenario, span)
        self._weights = self._map(lambda runs, x: train(x, _keys(self._key, runs, _TRAINING, 0)))
        self.examples = examples

    def states(self) -> State:
        """Of all runs, as NumPy arrays with a leading axis."""
        C = self._join(map(_overlaps, self._weights))
        K = len(self._start.Q)
        Q, R = student_blocks(C, K)
        parts: dict[str, Any] = {"Q": Q, "R": R, "alpha": np.full(self._runs, self.alpha, C.dtype)}
        for name in PER_UNIT:  # The others are weights themselves.
            if name not in parts and getattr(self._start, name) is not None:
                parts[name] = self._join(getattr(group, name) for group in self._weights)
        if self._start.extra:
            own = [jax.vmap(self._measured)(group) for group in self._weights]
            parts["extra"] = {name: self._join(x[name] for x in own) for name in self._start.extra}
        if self._scenario._spectrum is not None:
            rows = self._in_bands(lambda x: _vectors(x)[:, :K], _vectors)
            parts |= zip(PER_BAND, student_blocks(rows, K), strict=True)
        if self._scenario._has_momentum:
            rows = self._in_bands(_momentum, lambda x: jnp.hstack([_vectors(x), _momentum(x)]))
            parts |= zip(MOMENTUM, np.split(rows, [K, C.shape[-1]], axis=-1), strict=True)
        if self._scenario._adapts:
            squares = (x.extra[SQUARE_WEIGHTS] / self._square_of_inputs(x) for x in self._weights)
            parts["delta_square"] = self._join(squares).mean(axis=-1)
        return self._start._with(**parts)

    def _in_bands(self, *vectors_of: Callable[[Weights], Array]) -> Float[np.ndarray, "runs c i n"]:
        """The overlaps of two sets of vectors."""
        ends = np.cumsum(self._space.axes)[:-1]
        rows, columns = (
            np.split(self._join(map(of, self._weights)), ends, axis=-1) for of in vectors_of
        )
        return np.stack([x @ y.mT for x, y in zip(rows, columns, strict=True)], axis=1)

    def _measured(self, weights: Weights) -> dict[str, Array]:
        terms = self._scenario._at(jnp.asarray(self.alpha))._chain()
        return weights.extra | gathered(terms, "measure", weights)

    def test(self) -> Float[np.ndarray, "runs 2"]:
        """ε_g and the loss."""
        return self._join(self._map(functools.partial(self._on_fresh_examples, _test, _TESTING)))

    def _on_fresh_examples(
        self, mean: Callable[..., Array], purpose: int, runs: np.ndarray, weights: Weights
    ) -> Array:
        if self._settings.inputs == "gaussian":
            # Gaussian inputs look the same in every basis, so only the weights' span is drawn.
            vectors: Any = factor(np.nan_to_num(_overlaps(weights), posinf=0, neginf=0))
        else:
            vectors = _vectors(weights)
        present = self._scenario._at(jnp.asarray(self.alpha))
        keys = _keys(self._key, runs, purpose, self.examples)
        return mean(self._training, self._settings, present, vectors, weights, keys)

    def _map(self, function: Callable[[np.ndarray, Weights], Any]) -> list[Any]:
        device = default_device()  # Another thread would not see it.

        @with_default_settings
        def finish(runs: np.ndarray, weights: Weights) -> Any:
            with jax.default_device(device):
                return jax.block_until_ready(function(runs, weights))

        return list(self._pool.map(finish, self._groups, self._weights))

    def _join(self, parts: Iterable[Array | np.ndarray]) -> np.ndarray:
        return np.concatenate([np.array(part) for part in parts])[: self._runs]


@jax.jit
def _keys(key: UInt32[Array, " 2"], runs: Array, purpose: int, at: int) -> Array:
    """Philox is several times faster than JAX's default on a CPU."""
    shared = jax.random.wrap_key_data(key, impl="philox4x32")
    shared = jax.random.fold_in(jax.random.fold_in(shared, purpose), at)
    return jax.vmap(functools.partial(jax.random.fold_in, shared))(runs)


# Each takes a group of runs, whose weights and keys have a leading axis.
_train_group = jax.vmap(sgd.train, (None, None, None, None, 0, 0))
_train_in_place = jax.jit(_train_group, static_argnums=0, donate_argnums=4)
_train_in_lanes = Jitted(_train_group, static=1)  # Its compiler options more than double the speed.
_test = jax.jit(jax.vmap(sgd.test, (None, None, None, 0, 0, 0)), static_argnums=(0, 1))
_mean_square = jax.jit(
    jax.vmap(sgd.mean_square, (None, None, None, 0, 0, 0)), static_argnums=(0, 1)
)


@jax.jit
@jax.vmap
def _vectors(weights: Weights) -> Float[Array, "L dim"]:
    """In coordinates where the inputs are white, so that overlaps are plain dot products."""
    return jnp.concatenate([weights.student, weights.teacher]) * weights.extra.get("_input_std", 1)


@jax.jit
@jax.vmap
def _momentum(weights: Weights) -> Float[Array, "K dim"]:
    """In the same coordinates."""
    return weights.extra[MOMENTUM_WEIGHTS] * weights.extra.get("_input_std", 1)


@jax.jit
def _overlaps(weights: Weights) -> Array:
    return jax.vmap(lambda x: symmetric(full_dot(x, x.T)))(_vectors(weights))
