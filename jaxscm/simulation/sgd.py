"""Training and testing one run. The n-th example depends on the key and on n alone."""

import math
import zlib
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxscm._core.draws import INPUTS, gaussian
from jaxscm._core.precision import Scalar, full_dot
from jaxscm.model import Scenario
from jaxscm.model.terms import Example, Weights, applied
from jaxscm.results.result import SimulationSettings

# Examples are drawn in blocks of about this many numbers, which stay in the cache.
_BLOCK = 2**15


class Training(NamedTuple):
    """All that the compiled program depends on, beside shapes."""

    settings: SimulationSettings
    terms: tuple[str, ...]  # Those that are switched on.
    digest: str = ""  # Of the step, if it holds a user's code. See `model/term_checks.py`.


def train(
    training: Training, scenario: Scenario, span: tuple, weights: Weights, key: PRNGKeyArray
) -> Weights:
    """`span` holds the time of example 0, the first example to learn, and the one to stop at."""
    alpha0, first, last = span
    dim = training.settings.dim
    size = max(1, min(_BLOCK // dim, 256))
    everyone = jnp.ones_like(weights.v)

    def block(index: Array, weights: Weights) -> Weights:
        def stream(number: int) -> PRNGKeyArray:
            return jax.random.fold_in(jax.random.fold_in(key, index), number)

        inputs = INPUTS[training.settings.inputs](stream(0), (size, dim))
        inputs *= weights.extra.get("_input_std", 1)
        # Each term's random numbers follow from its name, so another term does not change them.
        keys = {name: stream(zlib.crc32(name.encode()) >> 1) for name in training.terms}
        noise = {name: gaussian(keys[name], (size,)) for name in keys}

        def learn(n: Array, weights: Weights) -> Weights:
            alpha = alpha0 + (index * size + n + 0.5) / dim
            now = scenario._at(alpha)
            xi = inputs[n]
            label = _label(scenario, full_dot(weights.teacher, xi))
            example = Example(now, weights, alpha, now.eta, xi, label, everyone, label, key)
            return _step(example, {x: (noise[x][n], jax.random.fold_in(keys[x], n)) for x in keys})

        begin, end = (jnp.clip(n - index * size, 0, size) for n in (first, last))
        return jax.lax.fori_loop(begin, end, learn, weights)

    return jax.lax.fori_loop(first // size, -(-last // size), block, weights)


def _step(example: Example, draws: dict[str, tuple[Scalar, PRNGKeyArray]]) -> Weights:
    """w_i ← w_i + η δ_i ξ/d, and then what each term adds. `draws` holds their random numbers."""
    weights = example.weights
    terms = example.scenario._chain()

    def seen_by(name: str) -> Example:
        return eqx.tree_at(lambda x: (x.noise, x.key), example, draws[name])

    for name in draws:
        example = applied(name, terms[name], "augment", seen_by(name))
    gradient = jnp.outer(example.eta / example.dim * example.delta, example.xi)
    change = jax.tree.map(jnp.zeros_like, weights).plus(student=gradient)
    for name in draws:
        change = applied(name, terms[name], "step", change, seen_by(name))
    moved = jax.tree.map(jnp.add, weights, change)
    if not example.scenario.spherical:
        return moved
    stretch = moved.extra["_length"] / jnp.linalg.norm(moved.student, axis=1, keepdims=True)
    return eqx.tree_at(lambda x: x.student, moved, stretch * moved.student)


def test(
    settings: SimulationSettings,
    scenario: Scenario,
    vectors: Array,
    weights: Weights,
    key: PRNGKeyArray,
) -> Scalar:
    """Half the mean squared error on fresh examples. `vectors` are the students', then the rest."""
    vectors = vectors.T
    count = settings.test_examples
    v = weights.v
    batches = math.ceil(count / max(1, 2 * _BLOCK // len(vectors)))
    size = math.ceil(count / batches)

    def add_batch(index: Array, total: Scalar) -> Scalar:
        inputs = INPUTS[settings.inputs](jax.random.fold_in(key, index), (size, len(vectors)))
        x, y = jnp.split(full_dot(inputs, vectors), [len(v)], axis=1)
        x = x if weights.bias is None else x + weights.bias
        errors = _label(scenario, y) - jnp.sum(v * scenario.student(x), axis=-1)
        return total + jnp.sum(errors**2, where=index * size + jnp.arange(size) < count)

    return jax.lax.fori_loop(0, batches, add_batch, jnp.zeros(())) / (2 * count)


def _label(scenario: Scenario, y: Float[Array, "*examples M"]) -> Float[Array, "*examples"]:
    y = y if scenario.teacher_bias is None else y + scenario.teacher_bias
    return jnp.sum(scenario._teacher_weights() * scenario.teacher(y), axis=-1)
