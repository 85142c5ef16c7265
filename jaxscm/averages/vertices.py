"""Where to split across the lines of a plane, so that kinks converge as fast as smooth functions.

The average along a line bends where the line passes a vertex: a point at which a kink meets another
or a corner of the loss. Evenly spaced lines then gain only a factor of four from each doubling. In
a plane the vertices are few, and a walk along each kink finds them.

A kink or a corner that runs almost along the lines makes a narrow step in ω. So a few more walks go
straight across the lines, and what they find spans that step.

Where an activation turns, as gelu does, a surface on which the loss's signal jumps folds back. A
line then touches it, and the average has a square root in ω. So such a turn counts as a kink.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxscm._core.precision import full_dot, minuscule
from jaxscm.averages.lines import Lines, Points

_ACROSS = np.array([-5.8, -2.5, 2.5, 5.8])  # The u of those walks.


def vertices(
    mean: Float[Array, " n"],
    axes: Float[Array, "n 2"],
    variables: Int[np.ndarray, " kinks"],
    levels: Float[Array, " kinks"],
    breaks: Callable[[Lines], Points],
) -> Float[Array, " vertices"]:
    """Their ω, where each of the `variables` of mean + axes · (u, ω) has a kink at its level.

    `breaks` gives the places at which the function bends along any lines.
    """
    lengths = jnp.sqrt(jnp.sum(axes[variables] ** 2, axis=1) + minuscule() ** 2)
    normals = axes[variables].T / lengths
    distances = (levels - mean[variables]) / lengths
    # A walk starts at its point that is nearest to the origin, and has a unit heading.
    starts = jnp.hstack([normals * distances, np.outer([1, 0], _ACROSS)])
    along_kinks = jnp.stack([-normals[1], normals[0]])
    headings = jnp.hstack([along_kinks, np.outer([0, 1], np.ones_like(_ACROSS))])

    # Rounding must not let a kink cross itself.
    padding = 0, len(_ACROSS)
    is_own = np.pad(np.arange(len(mean))[:, None] == variables, ((0, 0), padding))
    walks = Lines(
        origins=jnp.where(is_own, jnp.pad(levels, padding), mean[:, None] + full_dot(axes, starts)),
        slopes=jnp.where(is_own, 0, full_dot(axes, headings)),
    )
    return (starts[1] + headings[1] * breaks(walks)).ravel()
