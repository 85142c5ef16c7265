"""All that jaxscm uses of its libraries beyond their documented interfaces.

`pyproject.toml` bounds JAX, Equinox and diffrax to the versions that CI tests, and this file is the
one to read before a bound is raised. A name that only buys speed may be missing. It is then None,
and the results stay the same.
"""

import enum
import importlib
import types
from typing import Any

import equinox.internal
import jaxlib
from jax.extend import core
from jax.interpreters import ad
from jaxtyping import PyTree


def _optional(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


# A loop that reverse mode can pass through. diffrax and optimistix are built on it.
while_loop = equinox.internal.while_loop
# Whether a condition holds anywhere in a batch. Under `vmap` the result is one for all.
in_any_lane = equinox.internal.unvmap_any

# JAX picks its cache's compression by what is installed, and has no public way to undo it.
decompress_executable = _optional("jax._src.compilation_cache", "decompress_executable")

# The event of `jax.monitoring` that follows each compilation.
COMPILED_EVENT = "/jax/core/compile/backend_compile_duration"

_set_xla_metadata = _optional("jax.experimental.xla_metadata", "set_xla_metadata")
_dce_jaxpr = _optional("jax.interpreters.partial_eval", "dce_jaxpr")
# The marks and options below are internal to XLA, so only the version that needs them gets them.
TUNES_XLA = jaxlib.__version__ == "0.10.2" and None not in (_set_xla_metadata, _dce_jaxpr)

_HOMES_OF_SETTINGS = (
    *("jax.sharding.", "jaxlib._jax.pytree."),
    *(f"jax._src.{x}." for x in ("mesh", "named_sharding", "ad_checkpoint", "flattree", "random")),
    *(f"jax._src.{x}." for x in ("prng", "numpy", "lax")),
)
_SETTINGS = "ShapedArray", "out_trees_"


def cpu_compiler_options(one_kernel: bool) -> dict[str, Any]:
    # The older code generator takes a third less time, and its code is as fast.
    options = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_prefer_vector_width": 512}
    # A marked call cannot hold the library calls that XLA would otherwise emit.
    return options | {"xla_cpu_experimental_ynn_fusion_type": ""} if one_kernel else options


def marked_as_one_kernel(results: PyTree) -> PyTree:
    """`results` must be those of a jitted call."""
    return _set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")


def without_dead_code(jaxpr: core.Jaxpr) -> tuple[core.Jaxpr, list[bool]]:
    """Also says which of its arguments are left."""
    return _dce_jaxpr(jaxpr, True)


def with_arguments(jaxpr: core.Jaxpr, arguments: list[core.Var], equations: list) -> core.Jaxpr:
    """A jaxpr with the same results and no constants."""
    unnamed = jaxpr.debug_info._replace(arg_names=None)
    return core.Jaxpr((), arguments, jaxpr.outvars, equations, jaxpr.effects, unnamed)


def is_derivative_rule(parameter: object) -> bool:
    """Of an equation, such as `custom_jvp_call`."""
    return hasattr(parameter, "call_wrapped")


def is_setting_of_jax(parameter: object) -> bool:
    """Of an equation: one of JAX's modes, layouts or functions, which holds no user's code."""
    if isinstance(parameter, frozenset):
        return all(isinstance(x, int | str) for x in parameter)
    owner = parameter if isinstance(parameter, types.FunctionType | type) else type(parameter)
    module = owner.__module__ or ""
    if isinstance(parameter, enum.Enum):
        return module.startswith(("jax.", "jaxlib.")) or module == "jax"
    return f"{module}.".startswith(_HOMES_OF_SETTINGS) or owner.__name__ in _SETTINGS


def has_forward_tangent(leaf: object) -> bool:
    return isinstance(leaf, ad.JVPTracer)


def is_blank_field(value: object) -> bool:
    """Equinox's mark, in the structure of a module, for a field that the module lacks."""
    return repr(value) == "Missing"
