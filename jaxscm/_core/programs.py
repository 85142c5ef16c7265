"""Compiling a user's function once for all the numbers that it may close over."""

import hashlib
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jaxtyping import PyTree

from jaxscm._core.batching import default_device
from jaxscm._core.compiling import compile_in_background, when_compiled
from jaxscm._core.lifting import with_numbers_as_inputs

_MOST_KEPT = 8
_kept: dict[tuple[str, Any], Future[Any]] = {}  # By the text of each. The newest comes last.


class SharedProgram(NamedTuple):
    """A function of one pytree. It compiles in the background, and its first call waits."""

    compiled: Future[Any]
    numbers: list[Any]
    results: Any  # Their structure.

    @classmethod
    def of(cls, function: Callable[[PyTree], PyTree], example: PyTree) -> "SharedProgram":
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(example)
        jaxpr, numbers = with_numbers_as_inputs(traced)
        run = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, ()))

        def loss(*inputs: Any) -> Any:
            return run(*inputs)

        lowered = jax.jit(loss).lower(*numbers, *jax.tree.leaves(example))
        return cls(_compiled(lowered), list(numbers), jax.tree.structure(shapes))

    def __call__(self, argument: PyTree) -> PyTree:
        found = when_compiled(self.compiled)(*self.numbers, *jax.tree.leaves(argument))
        return self.results.unflatten(found)


def _compiled(lowered: jax.stages.Lowered) -> Future[Any]:
    text = lowered.as_text()
    if "callback" in text:  # The text does not say which function of the host it calls.
        return compile_in_background(lowered)
    key = hashlib.sha256(text.encode()).hexdigest(), default_device()
    program = _kept.pop(key, None)
    if program is None or (program.done() and program.exception()):
        program = compile_in_background(lowered)
    _kept[key] = program
    while len(_kept) > _MOST_KEPT:
        del _kept[next(iter(_kept))]
    return program
