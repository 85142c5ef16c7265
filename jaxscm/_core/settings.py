"""Shielding our code from the strict settings that a user may have chosen for theirs.

The formulas broadcast, mix integers with floats, and mark what was not reached with NaN. The checks
move numbers to and from the host, and the solver is a compiled program. JAX reads its settings
whenever it traces, also in a derivative rule or another thread, so all those are wrapped as the
public functions are.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

Function = TypeVar("Function", bound=Callable[..., Any])
# By its name in `jax.config`: the context manager that sets each, and its default.
_DEFAULTS: dict[str, tuple[Any, Any]] = {
    "jax_numpy_rank_promotion": (jax.numpy_rank_promotion, "allow"),
    "jax_numpy_dtype_promotion": (jax.numpy_dtype_promotion, "standard"),
    "jax_debug_nans": (jax.debug_nans, False),
    "jax_debug_infs": (jax.debug_infs, False),
    "jax_disable_jit": (jax.disable_jit, False),
    "jax_transfer_guard_host_to_device": (jax.transfer_guard_host_to_device, "allow"),
    "jax_transfer_guard_device_to_device": (jax.transfer_guard_device_to_device, "allow"),
    "jax_transfer_guard_device_to_host": (jax.transfer_guard_device_to_host, "allow"),
}


def with_default_settings(function: Function) -> Function:
    @functools.wraps(function)
    def shielded(*arguments: Any, **named: Any) -> Any:
        changed = [
            (setting, default)
            for name, (setting, default) in _DEFAULTS.items()
            if getattr(jax.config, name) not in (default, None)
        ]
        if not changed:
            return function(*arguments, **named)
        with contextlib.ExitStack() as stack:
            for setting, default in changed:
                stack.enter_context(setting(default))
            return function(*arguments, **named)

    return cast(Function, shielded)
