"""Which activations a curve reads from tables, in place of compiling their formulas."""

import jax
import numpy as np

from jaxscm._core.inputs import is_traced
from jaxscm._core.modules import assemble, cached_by_value
from jaxscm._core.precision import by_precision
from jaxscm.activations.base import AbstractActivation, Activations
from jaxscm.activations.families import Mixture, Spline
from jaxscm.activations.named import NamedActivation, TwoSlopes, erf, gelu
from jaxscm.activations.table import ActivationTable, tabulate

# A table follows any spline whose knots are this far apart to 1e-7.
_SPACING = 0.2

_table, _traced_table = cached_by_value(tabulate), jax.jit(tabulate)


def table_of(g: AbstractActivation) -> ActivationTable:
    return _traced_table(g) if is_traced(g) else _table(g)


def as_read(g: AbstractActivation, tabulated: bool) -> AbstractActivation:
    """A light stand-in for g's table, which like the table has no closed forms."""
    closed = tabulated and isinstance(g, erf | gelu)
    return assemble(Mixture, parts=(g,), weights=np.ones(1)) if closed else g


def choose_tables(
    activations: Activations, variance: float | None, series_tolerance: float | None
) -> tuple[bool, ...]:
    """`variance` is None unless a table that the run outgrows can still be replaced.

    `series_tolerance` is that of the η² term, if a series computes it. The series spends its time
    on samples of g, and a table gives those faster than erf's formula or a spline's.
    """

    def is_tabulated(g: AbstractActivation) -> bool:
        if is_traced(g):
            loose = series_tolerance is not None and series_tolerance >= 1e-4
            return loose and isinstance(g, Spline) and g._detail >= _SPACING
        has_closed_forms = isinstance(g, erf | gelu) and series_tolerance is None
        # Kinks need 2-D quadrature, where these few short formulas run two or three times as fast.
        is_short = isinstance(g, TwoSlopes) or (isinstance(g, NamedActivation) and g._kinks)
        if variance is None or has_closed_forms or is_short:
            return False
        allowed = max(by_precision(float64=1e-9, float32=1e-5), (series_tolerance or 0) / 1000)
        return _table(g).is_within(allowed, 2 * variance)

    return tuple(map(is_tabulated, activations))
