"""The space that `simulate` is asked for, if it can hold the problem."""

import numpy as np

from jaxscm._core.draws import INPUTS
from jaxscm._core.inputs import as_count, unknown
from jaxscm._core.precision import by_precision
from jaxscm.model import Scenario, State
from jaxscm.model.validation import beyond_the_span, require_room
from jaxscm.results.result import SimulationSettings
from jaxscm.rules.optimizer_checks import checked_optimizer
from jaxscm.simulation.drawing import has_momentum
from jaxscm.simulation.spaces import Counts, OverlapSpace, Space, WeightSpace

MAX_WEIGHTS = 10**8
MAX_EXAMPLES = 2 * 10**9
MAX_SPANNED = 64  # Vectors in overlap space, where a step costs their cube.
SPACES = "weights", "overlaps"


def as_settings(
    dim: object, inputs: object, test_examples: object, space: object
) -> SimulationSettings:
    if (kind := str(inputs).strip().lower()) not in INPUTS:
        raise unknown("kind of inputs", inputs, INPUTS)
    if (name := str(space).strip().lower()) not in SPACES:
        raise unknown("space", space, SPACES)
    tests = as_count("test_examples", test_examples, 10**8)
    if name == "weights":
        return SimulationSettings(as_count("dim", dim, MAX_WEIGHTS), kind, tests)
    return SimulationSettings(as_count("dim", dim, MAX_EXAMPLES), kind, 0, name)


def space_for(settings: SimulationSettings, scenario: Scenario, starts: list[State]) -> Space:
    K, M = starts[0].R.shape
    dim = settings.dim
    require_room(dim, K + M)
    spectrum = scenario._spectrum
    directions = np.array([dim]) if spectrum is None else spectrum._directions(dim, K + M)
    space: Space
    if settings.space == "weights":
        if scenario._has_momentum and any(map(has_momentum, starts)):
            _require_room_for_momentum("A start with momentum", directions, 2 * K + M)
        space = WeightSpace(tuple(directions.tolist()), settings.inputs)
    else:
        _require_no_coordinates(settings, scenario)
        vectors = K + M + K * scenario._has_momentum
        _require_room_for_momentum("Momentum in space='overlaps'", directions, vectors)
        _require_within_limits(dim, vectors)
        space = OverlapSpace(directions, K, M, vectors)
    if (count := len(starts) * (K + M) * int(space.axes.sum())) > MAX_WEIGHTS:
        remedy = "dim or runs, or use space='overlaps'" if settings.space == "weights" else "runs"
        raise ValueError(
            f"The runs would hold {count:,} weights, past the memory limit of {MAX_WEIGHTS:,}; "
            f"lower {remedy}."
        )
    return space


def _require_room_for_momentum(what: str, directions: Counts, vectors: int) -> None:
    if directions[directions > 0].min() < vectors:
        raise ValueError(
            f"{what} needs 2K + M = {vectors} directions in each band of the inputs; raise dim."
        )


def _require_no_coordinates(settings: SimulationSettings, scenario: Scenario) -> None:
    obstacle = "inputs='binary'" if settings.inputs == "binary" else beyond_the_span(scenario)
    if obstacle:
        raise ValueError(f"space='overlaps' cannot simulate {obstacle}; use space='weights'.")
    checked_optimizer(scenario.optimizer)


def _require_within_limits(dim: int, vectors: int) -> None:
    if vectors > MAX_SPANNED:
        raise ValueError(
            f"space='overlaps' takes at most {MAX_SPANNED} vectors, counting any momentum, and "
            f"this has {vectors}; use space='weights'."
        )
    if dim > (most := by_precision(float64=MAX_EXAMPLES, float32=10_000)):
        raise ValueError(
            f"In single precision, space='overlaps' takes a dim of at most {most:,}, since a step "
            "would be lost in rounding; use float64."
        )
