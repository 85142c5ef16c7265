"""The real optimiser, weight by weight. Its m and V are kept in a run's `Weights.extra`."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxscm._core.precision import Scalar
from jaxscm.rules.optimizers import Optimizer

MOMENTUM_WEIGHTS = "_momentum"
SQUARE_WEIGHTS = "_square"

PerWeight = Float[Array, "K dim"]


def step_of(
    optimizer: Optimizer, gradient: PerWeight, memory: dict[str, Array], dim: int
) -> tuple[PerWeight, dict[str, PerWeight]]:
    """The change of the weights over η/d, and the changes of m and V.

    As in optax, the weights follow averages that include this example.
    """
    if optimizer.takes_sign:
        gradient = jnp.sign(gradient)

    def change(mean: PerWeight, newest: PerWeight, time: Scalar) -> PerWeight:
        # An average cannot be shorter than one example.
        return (newest - mean) / jnp.maximum(time * dim, 1)

    changes = {}
    momentum = gradient
    if optimizer._has_momentum:
        changes[MOMENTUM_WEIGHTS] = change(memory[MOMENTUM_WEIGHTS], gradient, optimizer._memory())
        momentum = memory[MOMENTUM_WEIGHTS] + changes[MOMENTUM_WEIGHTS]
    step = optimizer.direction(gradient, momentum)
    if optimizer._adapts:
        square = memory[SQUARE_WEIGHTS]
        changes[SQUARE_WEIGHTS] = change(square, gradient**2, optimizer._square_memory())
        step *= optimizer.gain(square + changes[SQUARE_WEIGHTS])
    return step, changes
