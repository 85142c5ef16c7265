"""Shortcuts around Equinox's constructors, which take longer than a small solve can spare."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx

from jaxscm._inputs import Verdict

Module = TypeVar("Module", bound=eqx.Module)

_passed: weakref.WeakValueDictionary[int, eqx.Module] = weakref.WeakValueDictionary()


def assemble(kind: type[Module], **fields: Any) -> Module:
    """A module of computed values, unchecked: they may be NaN or have batch axes."""
    module = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(module, name, value)
    return module


def check_once(check: Callable[[Module], Verdict], module: Module) -> Verdict:
    """Modules are immutable, so one that has passed needs no second look. A changed copy does."""
    if _passed.get(id(module)) is module:
        return True
    if (verdict := check(module)) is True:
        _passed[id(module)] = module
    return verdict
