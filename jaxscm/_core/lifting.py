"""Splitting a user's function into a program and the numbers it closes over.

The numbers become array leaves, so they get gradients and can change without recompiling. The
program is compared by what it computes, so a stale compilation is never reused. One that calls the
host is equal to no other.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxscm._core import coincidences, switches, tracing
from jaxscm._core.digests import digest_of, known_part
from jaxscm._core.inputs import as_array, is_traced, show
from jaxscm._core.internals import with_arguments
from jaxscm._core.modules import FunctionModule
from jaxscm._core.precision import Scalar, dtype


class Program:
    """A scalar function of (numbers, x), equal to any other that computes the same way."""

    def __init__(
        self, jaxpr: core.Jaxpr, numbers: Sequence[Array], source: Callable[..., Any]
    ) -> None:
        self._jaxpr = jaxpr
        self._source = None if is_traced(numbers) else source
        self.may_jump = switches.may_jump(jaxpr)
        self._run = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, ()))
        # The slope is traced too, since the value's jaxpr hides a custom derivative rule.
        with_slope = jax.value_and_grad(self.__call__, argnums=1)
        self.digest = digest_of(jax.make_jaxpr(with_slope)(numbers, _point()))
        if tracing.needs_guards(jaxpr):
            self._run = jax.jit(lambda *x: tracing.evaluate(jaxpr, x, tracing.guarded))

    def __call__(self, numbers: Sequence[Array], x: Scalar) -> Scalar:
        return self._run(*numbers, x)[0]

    @functools.cached_property
    def choices(self) -> int:
        """How many decisions it makes."""
        *numbers, x = (atom.aval for atom in self._jaxpr.invars)
        return _decisions.eval_shape(self, tuple(numbers), x).choices.size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __reduce__(self) -> Any:
        """A jaxpr cannot be sent to another process, so its function is traced there again."""
        return _traced_again, (self._source, self.digest)

    def __deepcopy__(self, memo: object) -> "Program":
        return self


class Lifted(FunctionModule):
    """A user's function as a program, the numbers that it closes over, and a name."""

    _program: Program = eqx.field(static=True)
    _name: str = eqx.field(static=True)
    _numbers: tuple[Array, ...]

    def _lift(self, fn: Callable[[Array], ArrayLike], name: str | None, kind: str) -> None:
        if not callable(fn):
            raise ValueError(
                f"{type(self).__name__} takes a function, got {fn!r}; pass it as it is."
            )
        self._name = _name_of(fn) if name is None else str(name)
        self._program, self._numbers = _lifted(fn, f"The {kind} {self._name!r}")

    @property
    def name(self) -> str:
        return self._name

    def _decide(self, x: Scalar) -> switches.Decisions:
        return _decisions(self._program, self._numbers, x)

    def _following(self, point: Scalar) -> Scalar:
        return switches.following(self._decide, point)

    def _traced_numbers(self) -> coincidences.Moves:
        numbers = enumerate(self._numbers)
        return tuple(n for n, x in numbers if is_traced(x) and tracing.is_float(x))

    def _may_part_switches(self) -> coincidences.Moves:
        """Its traced numbers, if it has two switches that they might part."""
        moves = self._traced_numbers()
        return moves if moves and self._program.choices > 1 else ()

    @functools.partial(jax.jit, static_argnums=(1, 3))
    def _parting(
        self, moves: coincidences.Moves, points: Float[Array, " n"], with_corners: bool
    ) -> tuple[Float[Array, " n"], Bool[Array, " n"]]:
        decide = functools.partial(_decisions, self._program)
        return coincidences.parting(decide, self._numbers, moves, points, with_corners)

    def _jumps_on(self, grid: Float[Array, " n"]) -> Float[Array, " found"]:
        return switches.switches_on(self._decide, grid) if self._program.may_jump else grid[:0]

    def _shown(self, kind: str, points: Array) -> str:
        declared = f", {kind}={show(points)}" if points.size else ""
        return f"{type(self).__name__}({self.name}{declared})"


def as_points(kind: str, points: object, most: int) -> Float[Array, " points"]:
    """The kinks or jumps that a user declares."""
    array = as_array(kind, [points] if jnp.isscalar(points) else points, 1)
    if len(array) > most:
        raise ValueError(f"{len(array):,} {kind} were declared; the limit is {most:,}.")
    return array


def _traced_again(function: Callable[[Array], Any], digest: str) -> Program:
    role = f"The function {_name_of(function)!r}"
    program = _lifted(function, role)[0]
    if known_part(program.digest) != known_part(digest):
        raise ValueError(
            f"{role} computes something else than when it was given; build the scenario again, "
            "and use the same version of JAX in all processes."
        )
    program.digest = digest  # So the copies of one function share their compilations.
    return program


@functools.partial(jax.jit, static_argnums=0)
def _decisions(program: Program, numbers: Sequence[Array], x: Scalar) -> switches.Decisions:
    return switches.decisions(program._jaxpr, numbers, x)


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "custom").replace("<lambda>", "custom")


def _lifted(function: Callable[[Array], Any], role: str) -> tuple[Program, tuple[Array, ...]]:
    """Trace `function` as it is now. An error message begins with `role`."""
    try:
        return _lift(function)
    except Exception as error:
        raise ValueError(f"{role} {_why_not_traceable(error)}") from error


def _why_not_traceable(error: Exception) -> str:
    if isinstance(error, jax.errors.TracerBoolConversionError):
        return "branches on its argument in Python; use jnp.where or jnp.maximum."
    if isinstance(
        error, jax.errors.TracerArrayConversionError | jax.errors.ConcretizationTypeError
    ):
        return "calls NumPy, SciPy or math; write it with jax.numpy."
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    return f"must be a differentiable JAX function of one number: {cause}."


def _lift(function: Callable[[Array], Any]) -> tuple[Program, tuple[Array, ...]]:
    def scalar(x: Array) -> Array:  # A new object each time, so JAX cannot answer from its cache.
        y = jnp.asarray(function(x))
        if y.shape != () or jnp.iscomplexobj(y):
            raise TypeError(f"it returns {y.dtype} of shape {y.shape}, not one real number")
        return y.astype(dtype())

    jaxpr, numbers = with_numbers_as_inputs(jax.make_jaxpr(scalar)(_point()))
    return Program(jaxpr, numbers, function), numbers


def with_numbers_as_inputs(traced: core.ClosedJaxpr) -> tuple[core.Jaxpr, tuple[Array, ...]]:
    """Its constants and the floats in its own equations, which become its first arguments."""
    jaxpr = traced.jaxpr
    inputs = list(jaxpr.constvars)
    numbers = list(traced.consts)

    def as_input(atom: Any) -> Any:
        aval = atom.aval
        if not (isinstance(atom, core.Literal) and jnp.issubdtype(aval.dtype, jnp.floating)):
            return atom
        inputs.append(core.Var(aval))
        numbers.append(np.array(atom.val, aval.dtype))
        return inputs[-1]

    equations = [eqn.replace(invars=[as_input(atom) for atom in eqn.invars]) for eqn in jaxpr.eqns]
    lifted = with_arguments(jaxpr, [*inputs, *jaxpr.invars], equations)
    with jax.ensure_compile_time_eval():
        leaves = tuple(x if isinstance(x, jax.Array) else jnp.array(x) for x in numbers)
    return lifted, leaves


def _point() -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((), dtype())
