"""Training and testing one run. The n-th example depends on the key and on n alone."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxscm._core.draws import INPUTS, gaussian
from jaxscm._core.precision import Scalar, full_dot
from jaxscm.inputs.base import Cloud
from jaxscm.model import Scenario
from jaxscm.model.terms import Example, Weights, applied
from jaxscm.results.result import SimulationSettings
from jaxscm.rules.rule import Rule, class_of
from jaxscm.simulation.optimized import step_of
from jaxscm.simulation.spaces import BLOCK, Space, block_size

_EXAMPLES_FOR_SQUARE = 2**16


class Training(NamedTuple):
    """All that the compiled program depends on, beside shapes."""

    terms: tuple[str, ...]  # Those that are switched on.
    digest: str = ""  # Of a user's code. See `model/term_checks.py`.


class _Block(NamedTuple):
    """The random numbers of some examples, which are along the first axis."""

    inputs: Float[Array, "examples axes"]
    clouds: Cloud
    noise: dict[str, Float[Array, " examples"]]  # For each term.


def train(
    training: Training,
    space: Space,
    scenario: Scenario,
    span: tuple,
    weights: Weights,
    key: PRNGKeyArray,
) -> Weights:
    """`span` holds the time of example 0, the first example to learn, and the one to stop at."""
    alpha0, first, last = span
    size = block_size(weights.student.shape[1])
    steps = space.for_many_runs(functools.partial(_steps, training))

    def learn_block(index: Array, weights: Weights) -> Weights:
        def stream(number: int) -> PRNGKeyArray:
            return jax.random.fold_in(jax.random.fold_in(key, index), number)

        inputs = space.inputs(stream(0)) * weights.extra.get("_input_std", 1)
        clouds = scenario._inputs._drawn_clouds(stream(1), size)
        # Each term's random numbers follow from its name, so another term does not change them.
        keys = {name: stream(zlib.crc32(name.encode()) >> 1) for name in training.terms}
        noise = {name: gaussian(keys[name], (size,)) for name in keys}
        times = alpha0 + (index * size + jnp.arange(size) + 0.5) / space.dim
        ends = [jnp.clip(n - index * size, 0, size) for n in (first, last)]
        return steps(
            space, scenario, times, ends, weights, _Block(inputs, clouds, noise), keys, key
        )

    return jax.lax.fori_loop(first // size, -(-last // size), learn_block, weights)


def _steps(
    training: Training,
    space: Space,
    scenario: Scenario,
    times: Float[Array, " examples"],
    ends: list[Array],
    weights: Weights,
    block: _Block,
    keys: dict[str, PRNGKeyArray],
    key: PRNGKeyArray,
) -> Weights:
    """Learns the examples between the two `ends` of a block."""

    def learn(n: Array, weights: Weights) -> Weights:
        inputs, cloud, noise = jax.tree.map(lambda x: x[n], block)
        now = scenario._at(times[n])
        xi = cloud.inputs(inputs, weights.teacher)
        label = _clean(scenario, cloud, full_dot(weights.teacher, xi))
        everyone = jnp.ones_like(weights.v)
        example = Example(
            now, weights, times[n], now.eta, xi, label, everyone, label, key, space.dim
        )
        draws = {x: (noise[x], jax.random.fold_in(keys[x], n)) for x in training.terms}
        return space.settled(_step(example, draws))

    return jax.lax.fori_loop(ends[0], ends[1], learn, weights)


def _step(example: Example, draws: dict[str, tuple[Scalar, PRNGKeyArray]]) -> Weights:
    """The step of SGD or of the optimiser, and then each term's. `draws` holds their randomness."""
    weights = example.weights
    terms = example.scenario._chain()

    def seen_by(name: str) -> Example:
        return eqx.tree_at(lambda x: (x.noise, x.key), example, draws[name])

    for name in draws:
        example = applied(name, terms[name], "augment", seen_by(name))
    change = jax.tree.map(jnp.zeros_like, weights).plus(**_descent(example))
    for name in draws:
        change = applied(name, terms[name], "step", change, seen_by(name))
    moved = jax.tree.map(jnp.add, weights, change)
    if not example.scenario.spherical:
        return moved
    stretch = moved.extra["_length"] / jnp.linalg.norm(moved.student, axis=1, keepdims=True)
    return eqx.tree_at(lambda x: x.student, moved, stretch * moved.student)


def _descent(example: Example) -> dict[str, Array]:
    """The changes of the first layer, and of any optimiser's state."""
    rate = example.eta / example.dim
    optimizer = example.scenario.optimizer
    if optimizer is None:
        return {"student": jnp.outer(rate * example.delta, example.xi)}
    gradient = jnp.outer(example.delta, example.xi)
    step, changes = step_of(optimizer, gradient, example.weights.extra, example.dim)
    return {"student": jnp.reshape(rate, (-1, 1)) * step, **changes}


def test(
    training: Training,
    settings: SimulationSettings,
    scenario: Scenario,
    vectors: Array,
    weights: Weights,
    key: PRNGKeyArray,
) -> Float[Array, " 2"]:
    """ε_g and the loss on fresh examples. `vectors` are the students', and then the teacher's.

    `scenario` is that of the present time.
    """
    rule = scenario._rule()

    def measures(batch: _Batch) -> Float[Array, "2 examples"]:
        output = jnp.sum(weights.v * rule.student(batch.x), axis=-1)
        errors = rule.error(output, batch.clean)
        return jnp.stack([errors, errors if rule.is_plain else rule.cost(output, batch.labels)])

    return _mean(measures, settings, scenario, vectors, weights, key)


def mean_square(
    training: Training,
    settings: SimulationSettings,
    scenario: Scenario,
    vectors: Array,
    weights: Weights,
    key: PRNGKeyArray,
) -> Float[Array, " K"]:
    """The mean of δ_i² |ξ|²/d on fresh examples, at which V starts. The arguments are as above."""
    rule = scenario._rule()

    def squares(batch: _Batch) -> Float[Array, "K examples"]:
        mask: Any = 1
        if rule.dropout is not None:
            is_kept = jax.random.uniform(batch.key, batch.x.shape) >= rule.dropout
            mask = is_kept / (1 - rule.dropout)
        output = jnp.sum(mask * weights.v * rule.student(batch.x), axis=-1)
        signal = rule.signal(output, batch.labels)[:, None]
        delta = mask * rule.backward_weights(weights.v) * rule.slope(batch.x) * signal
        return jnp.sign(delta.T) ** 2 if rule.takes_sign else batch.clouds.scaled(delta.T**2)

    settings = dataclasses.replace(settings, test_examples=_EXAMPLES_FOR_SQUARE)
    return _mean(squares, settings, scenario, vectors, weights, key)


class _Batch(NamedTuple):
    x: Float[Array, "examples K"]  # With the biases.
    clean: Float[Array, " examples"]
    labels: Float[Array, " examples"]
    clouds: Cloud
    key: PRNGKeyArray  # For any further draws.


def _mean(
    function: Callable[[_Batch], Float[Array, "n examples"]],
    settings: SimulationSettings,
    scenario: Scenario,
    vectors: Array,
    weights: Weights,
    key: PRNGKeyArray,
) -> Float[Array, " n"]:
    K = len(weights.v)
    count = settings.test_examples
    batches = math.ceil(count / max(1, 2 * BLOCK // vectors.shape[1]))
    size = math.ceil(count / batches)

    def total(index: Array) -> Float[Array, " n"]:
        own = jax.random.fold_in(key, index)
        of_clouds, of_noise, of_flips, spare = jax.random.split(own, 4)
        clouds = scenario._inputs._drawn_clouds(of_clouds, size)
        z = INPUTS[settings.inputs](own, (size, vectors.shape[1]))
        x, y = jnp.split(full_dot(clouds.inputs(z, vectors[K:]), vectors.T), [K], axis=1)
        x = x if weights.bias is None else x + weights.bias
        clean = _clean(scenario, clouds, y)
        labels = _noisy(scenario._rule(), clean, of_noise, of_flips)
        is_counted = index * size + jnp.arange(size) < count
        return jnp.sum(function(_Batch(x, clean, labels, clouds, spare)), axis=1, where=is_counted)

    return jax.lax.map(total, jnp.arange(batches)).sum(axis=0) / count


def _clean(
    scenario: Scenario, clouds: Cloud, y: Float[Array, "*examples M"]
) -> Float[Array, "*examples"]:
    if clouds.label is not None:
        return clouds.label
    return scenario._rule().clean(y if scenario.teacher_bias is None else y + scenario.teacher_bias)


def _noisy(rule: Rule, clean: Array, of_noise: PRNGKeyArray, of_flips: PRNGKeyArray) -> Array:
    labels = clean + rule.noise_std * gaussian(of_noise, clean.shape)
    if rule.classify:
        labels = class_of(labels)
    if rule.label_flip is None:
        return labels
    return jnp.where(jax.random.uniform(of_flips, clean.shape) < rule.label_flip, -labels, labels)
