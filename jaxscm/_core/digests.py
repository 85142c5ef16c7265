"""Identifying a traced program by what it computes, alike in any process.

A trace holds JAX's own operations and plain values, which say all about it. It may also hold an
object whose work it does not show, such as a callback to the host or a user's primitive. Two of
those may look alike and differ, so such a trace gets a digest that no other has.
"""

import functools
import hashlib
import re
import sys
import uuid
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxscm._core.inputs import is_traced
from jaxscm._core.internals import is_derivative_rule, is_setting_of_jax

UNIDENTIFIED = "+unidentified:"  # In a digest, before the part that is drawn at random.


def digest_of(traced: core.ClosedJaxpr) -> str:
    """From its operations and constants, and not from the names of its functions."""
    if is_traced(traced.consts):
        raise ValueError("it closes over a traced value; keep its numbers in its fields")
    lines = [*_operations(traced), *_constants(traced)]
    digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    return digest + UNIDENTIFIED + uuid.uuid4().hex if UNIDENTIFIED in lines else digest


def known_part(digest: str) -> str:
    return digest.partition(UNIDENTIFIED)[0]


@functools.cache
def _is_jaxs_own(primitive: core.Primitive) -> bool:
    modules = [x for name, x in sys.modules.copy().items() if name.partition(".")[0] == "jax"]
    return any(x is primitive for module in modules for x in vars(module).copy().values())


def _operations(node: Any) -> Iterator[str]:
    if isinstance(node, core.ClosedJaxpr | core.Jaxpr):
        jaxpr = getattr(node, "jaxpr", node)
        numbers: dict[core.Var, int] = {}

        def named(atoms: list) -> str:
            places = (
                "" if isinstance(x, core.Literal) else numbers.setdefault(x, len(numbers))
                for x in atoms
            )
            return repr([(n, x.aval.str_short()) for n, x in zip(places, atoms, strict=True)])

        yield named([*jaxpr.constvars, *jaxpr.invars])
        for eqn in jaxpr.eqns:
            if not _is_jaxs_own(eqn.primitive) or eqn.primitive.name == "ffi_call":
                yield UNIDENTIFIED
            yield f"{named(eqn.outvars)} = {eqn.primitive.name}{named(eqn.invars)}"
            yield from _operations([x for x in sorted(eqn.params.items()) if x[0] != "name"])
        yield named(jaxpr.outvars)
    elif isinstance(node, tuple | list):
        yield f"{len(node)} items"
        for item in node:
            yield from _operations(item)
    elif isinstance(node, np.ndarray):
        yield repr(node.tolist())
    elif isinstance(node, int | float | str | np.dtype | np.generic):
        yield str(node)
    elif node is None or is_setting_of_jax(node):
        yield re.sub(r" at 0x[0-9a-f]+", "", str(node))
    elif not is_derivative_rule(node):  # That shows in the traced slope.
        yield UNIDENTIFIED


def _constants(node: Any) -> Iterator[str]:
    if isinstance(node, tuple | list):
        for item in node:
            yield from _constants(item)
    elif isinstance(node, core.Literal):
        yield _bytes_of(node.val)
    elif isinstance(node, core.ClosedJaxpr | core.Jaxpr):
        yield from map(_bytes_of, getattr(node, "consts", ()))
        jaxpr = getattr(node, "jaxpr", node)
        for eqn in jaxpr.eqns:
            yield from _constants([*eqn.invars, *eqn.params.values()])
        yield from _constants(list(jaxpr.outvars))


def _bytes_of(constant: Any) -> str:
    is_key = jax.dtypes.issubdtype(getattr(constant, "dtype", float), jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes().hex()
