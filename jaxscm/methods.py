"""Ways to compute the η² term, for the `method` argument. By default one is chosen for you."""

from jaxscm.averages.quartic.choice import ClosedForm, PairSeries, Sobol

__all__ = ["ClosedForm", "PairSeries", "Sobol"]
