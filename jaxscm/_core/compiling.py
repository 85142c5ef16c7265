"""`jax.jit` for the large programs that a user waits for.

Called outside any transformation, such a program is ours alone. It then gets compiler options, and
compiles in the background: Ctrl-C ends the wait, and the work is kept for the next call.
"""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import jax

from jaxscm._core import disk_cache, fusion
from jaxscm._core.background import first_finished, in_background
from jaxscm._core.batching import default_device, in_one_kernel
from jaxscm._core.inputs import is_top_level
from jaxscm._core.precision import dtype


def compile_in_background(lowered: jax.stages.Lowered, one_kernel: bool = False) -> Future[Any]:
    return in_background(lowered.compile, fusion.compiler_options(one_kernel))


def when_compiled(program: Future[Any]) -> Any:
    return (program if program.done() else first_finished([program]).pop()).result()


class Jitted:
    """The first `static` arguments are static.

    `one_kernel` fuses its loop, as in `fusion.py`. `on_disk` keeps its trace in the disk cache.
    """

    def __init__(
        self, function: Callable, static: int = 0, one_kernel: bool = False, on_disk: bool = False
    ) -> None:
        self.inlined, self._static = function, static
        self._one_kernel, self._keeps_trace = one_kernel, on_disk
        self._nested = jax.jit(function, static_argnums=range(static))

    def __call__(self, *arguments: Any) -> Any:
        if not is_top_level():
            return self._nested(*arguments)
        slot, leaves = self._begun(arguments)
        return when_compiled(slot.program)(*leaves)

    def begin_compiling(self, *arguments: Any) -> Any:
        """Returns at once, with the shapes of the results. Shapes may stand for the arguments."""
        return self._begun(arguments)[0].shapes

    def _begun(self, arguments: tuple[Any, ...]) -> tuple["_Slot", list[Any]]:
        static = arguments[: self._static]
        leaves, structure = jax.tree.flatten(arguments[self._static :])
        context = dtype(), default_device()
        slot = _slot(self, static, structure, context, *map(_kind, leaves))
        with slot.lock:
            if slot.program is None or (slot.program.done() and slot.program.exception()):
                lowered = self._lower(static, structure, leaves)
                slot.program = compile_in_background(lowered, self._one_kernel)
                slot.shapes = jax.tree.map(_unplaced, lowered.out_info)
        return slot, leaves

    def _lower(self, static: tuple[Any, ...], structure: Any, leaves: list[Any]) -> Any:
        def flat(*leaves: Any) -> Any:
            with in_one_kernel(self._one_kernel):
                return self.inlined(*static, *structure.unflatten(leaves))

        flat.__name__ = self.inlined.__name__
        program = jax.jit(flat)
        with _no_garbage_collection():
            if self._keeps_trace:
                kinds = repr([*map(_kind, leaves)])
                signature = flat.__name__, self._one_kernel, static, structure, kinds
                program = disk_cache.with_kept_trace(program, leaves, signature)
            return program.lower(*leaves)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Tracing makes millions of objects, and searching them for cycles takes much of its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def jitted(static: int = 0) -> Callable[[Callable[..., Any]], Jitted]:
    return functools.partial(Jitted, static=static)


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.program: Any = None  # A future.
        self.shapes: Any = None  # Of its results.


@functools.lru_cache(maxsize=1024)
def _slot(*signature: Any) -> _Slot:
    return _Slot()


def _unplaced(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _kind(leaf: Any) -> Any:
    """All that a program depends on, of one argument."""
    if not hasattr(leaf, "shape"):
        return type(leaf)
    place = leaf.sharding if getattr(leaf, "committed", False) else None
    return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False), place
