"""Running a small network's whole loop as one CPU kernel.

Launching a kernel takes longer than most operations of a small network. From JAX 0.12 on, XLA
merges a loop of them into one kernel by itself. JAX 0.10, the last for Python 3.11, does so for a
call that is marked, and the mark affects no other program. No other file knows of that version.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jaxlib
from jax.experimental.xla_metadata import set_xla_metadata
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxscm._batching import in_one_kernel

# The mark is internal to XLA, so it is used only on the version that it was tested on.
_MARKS = jaxlib.__version__ == "0.10.2"
# A marked call cannot hold the library calls and scatters that XLA would otherwise emit.
_OPTIONS = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_experimental_ynn_fusion_type": ""}


def jit(function: Callable[..., Any], one_kernel: bool) -> Any:
    """`jax.jit` with a static first argument. With `one_kernel`, it must be the outermost."""
    options = _OPTIONS if one_kernel and _MARKS else None

    @functools.wraps(function)
    def traced(*arguments: Any) -> Any:
        with in_one_kernel(True):
            return function(*arguments)

    return jax.jit(traced if one_kernel else function, static_argnums=0, compiler_options=options)


def fused(loop: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    """`loop(**inputs)`, marked if it is being traced for one kernel."""
    if not (in_one_kernel.value and _MARKS):
        return loop(**inputs)
    arrays, rest = eqx.partition(inputs, eqx.is_array)
    # XLA aborts on a marked call that leaves an argument unused, so there is only one.
    flat, unravel = ravel_pytree(arrays)

    @eqx.filter_jit
    def run(flat: Float[Array, " n"]) -> Any:
        return loop(**eqx.combine(unravel(flat), rest))

    results, others = eqx.partition(run(flat), eqx.is_array)
    marked = set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
    return eqx.combine(marked, others)
