"""Whether a rule treats an input and its negative alike, as odd activations and most losses do.

All that drives learning is then an even function of the fields, and half of a lattice will do. The
answer only saves time: the half that is kept spans the whole space, so if it were wrong, the error
estimate would show that.
"""

import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxscm._core.inputs import is_traced
from jaxscm._core.modules import cached_by_value
from jaxscm._core.precision import epsilon
from jaxscm.activations.base import AbstractActivation
from jaxscm.activations.inspection import sample
from jaxscm.rules.losses import Loss, is_built_in
from jaxscm.rules.rule import Rule

_POINTS = 1.0382 * np.geomspace(1e-3, 50, 2048)


def is_symmetric(rule: Rule, digest: str, varied: Collection[str]) -> bool:
    """A number that is traced, or a field in `varied`, could break the symmetry."""
    functions: dict[str, object] = {
        "student": rule.student,
        "teacher": rule.teacher,
        "surrogate": rule.surrogate,
    }
    if not is_built_in(rule.loss):  # Ours are symmetric, whatever their parameters.
        functions["loss"] = rule.loss
    if is_traced(functions) or functions.keys() & set(varied):
        return False
    return (
        _has_parity(rule.student, -1)
        and _has_parity(rule.teacher, -1)
        and (rule.surrogate is None or _has_parity(rule.surrogate, 1))
        and (is_built_in(rule.loss) or _is_symmetric_loss(rule.loss, digest))
    )


@cached_by_value
def _has_parity(g: AbstractActivation, sign: int) -> bool:
    samples = sample(g, np.stack([_POINTS, -_POINTS]))
    assert samples is not None
    right, left = samples[0]
    return np.allclose(left, sign * right, rtol=64 * epsilon(), atol=64 * epsilon())


@cached_by_value
def _is_symmetric_loss(loss: Loss, digest: str) -> bool:
    return bool(_mirrors.lower(loss, digest=digest).compile()(loss))


@functools.partial(jax.jit, static_argnames="digest")
def _mirrors(loss: Loss, digest: str) -> Bool[Array, ""]:
    labels = np.array([[-3.7], [-1], [-0.3], [0.02], [0.6], [1], [11.3]])
    close = functools.partial(jnp.allclose, rtol=64 * epsilon(), atol=64 * epsilon())
    value = jnp.vectorize(loss.value)
    signal = jnp.vectorize(loss.signal)
    has_even_value = close(value(_POINTS, labels), value(-_POINTS, -labels))
    return has_even_value & close(signal(_POINTS, labels), -signal(-_POINTS, -labels))
