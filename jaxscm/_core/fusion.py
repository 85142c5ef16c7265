"""Compiling and running well on a CPU.

Launching a kernel takes longer than most operations of a small network. From JAX 0.12 on, XLA
merges a loop of them into one kernel by itself. JAX 0.10, the last for Python 3.11, does so for a
call that is marked, and the mark affects no other program.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any

import equinox as eqx
import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from jaxscm._core import internals
from jaxscm._core.batching import in_one_kernel, on_cpu


def compiler_options(one_kernel: bool) -> dict[str, Any] | None:
    return internals.cpu_compiler_options(one_kernel) if internals.TUNES_XLA and on_cpu() else None


def fused(loop: Callable[..., Any], *inputs: Any) -> PyTree:
    """`loop(*inputs)`, marked if it is being traced for one kernel."""
    if not (in_one_kernel.value and internals.TUNES_XLA):
        return loop(*inputs)
    arrays, rest = eqx.partition(inputs, eqx.is_array)
    traced, shapes, others = eqx.filter_make_jaxpr(lambda x: loop(*eqx.combine(x, rest)))(arrays)
    jaxpr, used = internals.without_dead_code(traced.jaxpr)
    # XLA aborts on a marked call that leaves an argument unused, so there is only one. It is a
    # copy, and so leaves out what the loop does not read, such as the teacher's table.
    flat, unravel = ravel_pytree([*compress(jax.tree.leaves(arrays), used)])

    @jax.jit
    def run(flat: Float[Array, " n"]) -> Any:
        return jaxpr_as_fun(ClosedJaxpr(jaxpr, traced.consts))(*unravel(flat))

    marked = internals.marked_as_one_kernel(run(flat))
    return eqx.combine(jax.tree.unflatten(jax.tree.structure(shapes), marked), others)
