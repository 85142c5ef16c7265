"""What users give as an activation: a function of their own, a name, or a text like "swish:1.3"."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxscm._core.coincidences import Moves
from jaxscm._core.cusps import Cusp, CuspKind, marked, marks
from jaxscm._core.inputs import Numbers, all_concrete, is_traced
from jaxscm._core.lifting import Lifted, as_points
from jaxscm._core.precision import Scalar, epsilon
from jaxscm._core.settings import with_default_settings
from jaxscm._core.tangents import probe
from jaxscm._core.text import parsed
from jaxscm.activations.base import AbstractActivation
from jaxscm.activations.inspection import GRID, check_function, require_continuous
from jaxscm.activations.named import BY_NAME, HermiteSeries, NamedActivation

MAX_KINKS = 8
TWO_KINKS = (
    "Two kinks of an activation lie at the same point, and it matters which comes first. So the "
    "derivatives by a number that parts them are NaN; move one."
)
ActivationLike = str | AbstractActivation | Callable[..., Any]


class Activation(Lifted, AbstractActivation):
    """Any JAX function of a scalar, as it is at the moment of this call.

    Args:
        fn: the function. Whatever it closes over can be differentiated.
        kinks: the points, at most 8, where `fn` or one of its derivatives jumps.
        name: its label in plots and files; by default the function's own name.

    Example:
        ```python
        import jax.numpy as jnp

        import jaxscm as scm

        capped = scm.Activation(lambda x: jnp.clip(x, 0, 2), kinks=[0, 2], name="capped")
        print(scm.Scenario(capped, "relu", [[1]]))
        ```
    """

    _kinks: Float[Array, " kinks"]

    @with_default_settings
    def __init__(
        self, fn: Callable, kinks: Numbers | None = None, *, name: str | None = None
    ) -> None:
        self._lift(fn, name, "activation")
        if kinks is None:
            kinks = fn.kinks if isinstance(fn, AbstractActivation) else ()
        self._kinks = as_points("kinks", kinks, MAX_KINKS)
        if len(self._kinks) and is_traced(self._numbers) and not is_traced(self._kinks):
            # A kink given as a plain number may still move with what the function closes over.
            self._kinks = _moving(self, self._kinks)
        if len(self._kinks) and (moves := self._may_part_switches()):
            missing = marks([_two_kinks(moves)], (self,), may_call_host=False)
            self._kinks = marked(self._kinks, missing)

    @with_default_settings
    def __check_init__(self) -> None:
        known = all_concrete(self)
        if known is not None:
            with jax.ensure_compile_time_eval():
                switches = _jumps_on(known, GRID) if self._program.may_jump else ()
            check_function(known, np.asarray(switches))

    @property
    def kinks(self) -> Float[Array, " kinks"]:
        return self._kinks

    def _kinks_may_move(self) -> Bool[Array | np.ndarray, " kinks"]:
        moves = self._traced_numbers()
        if not (moves and len(self.kinks)):
            return super()._kinks_may_move()
        return _are_moved(jax.lax.stop_gradient(self), moves)

    def _apply(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return jnp.vectorize(lambda x: self._program(self._numbers, x))(x)

    def __repr__(self) -> str:
        return self._shown("kinks", self.kinks)


_jumps_on = jax.jit(Activation._jumps_on)


@functools.cache  # The same function each time, so that it is compiled once.
def _two_kinks(moves: Moves) -> CuspKind:
    return CuspKind(lambda g: Cusp(*g._parting(moves, g.kinks, True)), TWO_KINKS)


@jax.jit
def _moving(g: Activation, kinks: Float[Array, " kinks"]) -> Float[Array, " kinks"]:
    return jax.vmap(g._following)(kinks)


@functools.partial(jax.jit, static_argnums=1)
def _are_moved(g: Activation, moves: Moves) -> Bool[Array, " kinks"]:
    """Where a switch cannot be followed, any kink may be."""

    def kinks(step: Scalar) -> Float[Array, " kinks"]:
        numbers = list(g._numbers)
        for n in moves:
            change = (n + 1) * step * probe(numbers[n].size).reshape(numbers[n].shape)
            numbers[n] += change.astype(numbers[n].dtype)
        return _moving(eqx.tree_at(lambda g: g._numbers, g, tuple(numbers)), g.kinks)

    motion = jax.jacfwd(kinks)(jnp.zeros(()))
    return (jnp.abs(motion) > epsilon() ** 0.5) | (g._decide(g.kinks[0]).hidden.size > 0)


def as_activation(g: ActivationLike, role: str = "the activation") -> AbstractActivation:
    if isinstance(g, AbstractActivation):
        return g
    if isinstance(g, type) and issubclass(g, NamedActivation):
        g = g.__name__
    if isinstance(g, str):
        return parsed("activation", g, BY_NAME | {"hermite": HermiteSeries})
    if callable(g):
        return Activation(g)
    raise ValueError(f"{role} must be a name such as 'relu' or a JAX function, got {g!r}.")


def as_student(g: ActivationLike, role: str = "student") -> AbstractActivation:
    """An activation whose derivative enters the averages."""
    activation = as_activation(g, role)
    require_continuous(role, activation)
    return activation
