"""Fixed points, plateaus and the stability of the learned state, and reading them off a curve.

`fixed_point` and `critical_eta` are at the top level of jaxscm.
"""

from jaxscm.analysis.branches import branch
from jaxscm.analysis.points import Modes
from jaxscm.analysis.search import find_fixed_points
from jaxscm.analysis.stability import Convergence, convergence, largest_eta
from jaxscm.analysis.symmetric import Asymptote, Plateau, asymptote, symmetric_plateau
from jaxscm.results.reading import plateaus, specialization

__all__ = [
    "Asymptote",
    "Convergence",
    "Modes",
    "Plateau",
    "asymptote",
    "branch",
    "convergence",
    "find_fixed_points",
    "largest_eta",
    "plateaus",
    "specialization",
    "symmetric_plateau",
]
