"""Activation functions. Each built-in one is also known by its name, such as `"relu"`."""

from jaxscm.activations.custom import Activation
from jaxscm.activations.families import Mixture, Spline
from jaxscm.activations.fitting import from_table
from jaxscm.activations.measured import Measured
from jaxscm.activations.named import (
    HermiteSeries,
    elu,
    erf,
    gelu,
    hard_tanh,
    leaky_relu,
    linear,
    mish,
    relu,
    sigmoid,
    sign,
    silu,
    sin,
    softplus,
    square,
    swish,
    tanh,
)
from jaxscm.activations.surrogate import Slope

__all__ = [
    "Activation",
    "HermiteSeries",
    "Measured",
    "Mixture",
    "Slope",
    "Spline",
    "elu",
    "erf",
    "from_table",
    "gelu",
    "hard_tanh",
    "leaky_relu",
    "linear",
    "mish",
    "relu",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "softplus",
    "square",
    "swish",
    "tanh",
]
