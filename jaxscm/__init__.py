"""Differentiable learning curves of two-layer networks under on-line SGD, for any activation.

Public are the names below and those that the modules among them export.
"""

from jaxscm import (
    activations,
    analysis,
    equilibrium,
    losses,
    methods,
    objectives,
    optimizers,
    plot,
    saad_solla,
    schedules,
    terms,
    trainable,
)
from jaxscm._core.disk_cache import enable_disk_cache
from jaxscm._core.errors import (
    AccuracyWarning,
    DerivativeWarning,
    OptimizationWarning,
    SeedWarning,
    SolveError,
    Status,
)
from jaxscm._version import __version__
from jaxscm.activations import Activation
from jaxscm.analysis.points import FixedPoint, fixed_point
from jaxscm.analysis.stability import critical_eta
from jaxscm.averages.functions import hermite_coefficients, i2, i3, i4
from jaxscm.comparison import compare
from jaxscm.curves.curve import Curve
from jaxscm.curves.solve import solve
from jaxscm.design.derivatives import (
    FunctionalDerivative,
    Sensitivity,
    functional_derivative,
    sensitivity,
)
from jaxscm.design.optimize import optimize
from jaxscm.inputs.clusters import Clusters
from jaxscm.inputs.spectrum import Spectrum
from jaxscm.model import Scenario, State
from jaxscm.model.pointwise import generalization_error, rates
from jaxscm.model.state import (
    graded_teacher,
    isotropic_teacher,
    overlaps,
    random_start,
    saad_solla_start,
)
from jaxscm.results.dataset import to_dataset
from jaxscm.results.files import load, save
from jaxscm.results.fluctuations import Fluctuations
from jaxscm.results.optimization import Optimization
from jaxscm.results.result import Simulation
from jaxscm.rules.losses import Loss
from jaxscm.rules.optimizers import Optimizer
from jaxscm.scatter.fluctuations import fluctuations
from jaxscm.schedules import Schedule
from jaxscm.simulation.simulate import simulate
from jaxscm.sweeps.sweep import sweep
from jaxscm.terms import Term

__all__ = [
    "AccuracyWarning",
    "Activation",
    "Clusters",
    "Curve",
    "DerivativeWarning",
    "FixedPoint",
    "Fluctuations",
    "FunctionalDerivative",
    "Loss",
    "Optimization",
    "OptimizationWarning",
    "Optimizer",
    "Scenario",
    "Schedule",
    "SeedWarning",
    "Sensitivity",
    "Simulation",
    "SolveError",
    "Spectrum",
    "State",
    "Status",
    "Term",
    "__version__",
    "activations",
    "analysis",
    "compare",
    "critical_eta",
    "enable_disk_cache",
    "equilibrium",
    "fixed_point",
    "fluctuations",
    "functional_derivative",
    "generalization_error",
    "graded_teacher",
    "hermite_coefficients",
    "i2",
    "i3",
    "i4",
    "isotropic_teacher",
    "load",
    "losses",
    "methods",
    "objectives",
    "optimize",
    "optimizers",
    "overlaps",
    "plot",
    "random_start",
    "rates",
    "saad_solla",
    "saad_solla_start",
    "save",
    "schedules",
    "sensitivity",
    "simulate",
    "solve",
    "sweep",
    "terms",
    "to_dataset",
    "trainable",
]
