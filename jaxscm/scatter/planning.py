"""What `fluctuations` can take, and how finely it averages."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxscm._core import inputs
from jaxscm._core.inputs import Numbers, Verdict
from jaxscm._core.precision import Scalar, epsilon
from jaxscm.averages import Scheme, accuracy
from jaxscm.curves.curve import Curve
from jaxscm.flow.coordinates import Coordinates
from jaxscm.model import Scenario, State, equations, validation
from jaxscm.model.schemes import as_request, scheme_for_curve
from jaxscm.model.switching import as_computed
from jaxscm.rules.planning import Planner
from jaxscm.rules.requests import MAX_FIELDS, count_fields
from jaxscm.scatter.flow import ScatterFlow

MAX_DIM = 10**15
MAX_SCATTERED_FIELDS = 8
MAX_STATE = 300  # Numbers. The cost grows with the cube.
_FIRST_RESOLUTION = 32
_HIGHEST_RESOLUTION = 1024
_REMEDY = "simulate(..., space='overlaps')"


def check_request(scenario: Scenario, start: State, alpha: Numbers, dim: object) -> int:
    """Refuses all that `solve` would take and the scatter cannot. Returns the dimension."""
    validation.check_problem(scenario, start)
    K, M = start.R.shape
    dim = inputs.as_count("dim", dim, MAX_DIM)
    validation.require_room(dim, K + M)
    scenario, start = as_computed(scenario, start)
    if inputs.is_traced(scenario.drift) and not callable(scenario.drift):
        scenario = scenario._with(drift=np.zeros(()))  # `has_no_drift` checks its value.
    if obstacle := validation.beyond_the_span(scenario):
        raise ValueError(f"fluctuations does not cover {obstacle}; use simulate.")
    if scenario.small_eta:
        raise ValueError(
            "Real runs have the η² term, so they do not scatter about a curve with "
            "small_eta=True; leave it out."
        )
    if (fields := count_fields(scenario._inputs, (K, M))) > MAX_SCATTERED_FIELDS:
        raise ValueError(
            f"fluctuations takes K + M up to {MAX_SCATTERED_FIELDS}, got {fields}; use {_REMEDY}."
        )
    if scenario._rule().dropout is not None and K > MAX_FIELDS:
        raise ValueError(f"With dropout, fluctuations takes K up to {MAX_FIELDS}; use {_REMEDY}.")
    if (size := Coordinates.of(scenario, start).size) > MAX_STATE:
        raise ValueError(
            f"With its bands the state has {size:,} numbers, and fluctuations takes {MAX_STATE}; "
            f"use fewer bands, or {_REMEDY}."
        )
    rows = K * (K + 1) // 2 + K * (M + 2) + 1
    if (count := inputs.nominal_size(alpha) * rows**2) > validation.MAX_OUTPUT_NUMBERS:
        raise ValueError(
            f"The covariance would hold {count:,} numbers, past the limit of "
            f"{validation.MAX_OUTPUT_NUMBERS:,}; ask for fewer times in alpha."
        )
    return dim


def has_no_drift(scenario: Scenario) -> Verdict:
    """A scenario that passes through jit or grad as a whole has a traced drift, even of zero."""
    message = "fluctuations does not cover drift; use simulate."
    return inputs.require(lambda _, drift: drift == 0, message, scenario.drift)


def tolerance_along(curve: Curve) -> Scalar:
    """Of each step. S falls like ε_g, and the part of it that scatters ε_g falls like ε_g²."""
    eps_g = jax.lax.stop_gradient(curve.eps_g)
    depth = jnp.nanmin(eps_g, initial=1) / jnp.nanmax(eps_g, initial=1)
    return jnp.clip(5e-3 * depth, max(1e-7, 100 * epsilon()), 1e-4)


def first_flow(curve: Curve, dim: Scalar, resolution: int | None) -> ScatterFlow:
    """Its rates are averaged as finely as the curve has needed."""
    scenario, start = as_computed(curve.scenario, curve.start)
    request = as_request(scenario, start, None, curve.method, curve.settings.resolution)
    variance = accuracy.largest_variance(start.Q, scenario.T)
    scheme = scheme_for_curve(request, (scenario, start), variance, False, shared=False)

    has_biases = start.bias is not None
    plan = Planner(scenario._rule(), scenario._inputs, len(start.Q), has_biases, ()).for_pushes()
    if resolution is None:
        has_one_try = inputs.concrete(curve.status) is None
        resolution = _FIRST_RESOLUTION * (4 if has_one_try else 1)
    for_kicks = Scheme(plan.affordable(max(resolution, _FIRST_RESOLUTION)), lines=plan)
    flow = ScatterFlow.of(scenario, start, scheme, Coordinates.of(scenario, start))
    return flow.changed(dim=dim, for_kicks=for_kicks)


def finer(flow: ScatterFlow) -> ScatterFlow | None:
    """None if there is none that we can afford. Each try costs a compilation, so it goes far."""
    last = flow.for_kicks
    resolution = last.lines.affordable(min(4 * last.resolution, _HIGHEST_RESOLUTION))
    if resolution <= last.resolution:
        return None
    scheme = flow.scheme
    if equations.learns_by_lines(scheme):
        scheme = replace(
            scheme, resolution=max(scheme.resolution, scheme.lines.affordable(resolution))
        )
    return flow.changed(scheme=scheme, for_kicks=replace(last, resolution=resolution))
