"""`simulate`: convert, validate, and train from one output time to the next."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, UInt32

from jaxscm._core.errors import SolveError
from jaxscm._core.inputs import Numbers, as_flag, as_key, as_progress
from jaxscm._core.modules import assemble
from jaxscm._core.settings import with_default_settings
from jaxscm._core.waiting import waiting
from jaxscm.model import Scenario, State
from jaxscm.model.coverage import warn_if_too_wide
from jaxscm.model.many_states import Measures
from jaxscm.model.switching import as_computed
from jaxscm.model.validation import as_times, check_schedules, require_plain_call
from jaxscm.results.result import Simulation
from jaxscm.simulation.choice import MAX_EXAMPLES, as_settings, space_for
from jaxscm.simulation.ensemble import Ensemble, workers
from jaxscm.simulation.record import Record
from jaxscm.simulation.starts import as_starts, completed, for_each_run

# Weight updates between two reports of progress: a few tenths of a second.
_BETWEEN_REPORTS = 2 * 10**8


@with_default_settings
def simulate(
    scenario: Scenario,
    start: State | Sequence[State],
    alpha: Numbers,
    *,
    dim: int,
    runs: int | None = None,
    space: str = "weights",
    key: PRNGKeyArray | int = 0,
    inputs: str = "gaussian",
    test_examples: int = 10_000,
    throw: bool = True,
    progress: bool | None = None,
) -> Simulation:
    """Train real networks by SGD or the optimiser. `small_eta` is ignored; it has no real form.

    Args:
        scenario, alpha: as for `solve`. At time α, a run has seen (α − `start.alpha`)·`dim`
            examples.
        start: the overlaps that each run's random weights have exactly. For a start of its own
            for each run, give a list of states or a batch, such as a simulation's `final`.
        dim: the input dimension d, at least K + M.
        runs: how many independent runs: 8, or one for each start.
        space: "weights" trains vectors of length d. "overlaps" gives runs with the same
            distribution, at a cost for each example that does not depend on d. It needs Gaussian
            inputs, and takes no Adam, sign descent, drift or `terms`.
        key: an integer or a JAX key. A run does not depend on `alpha`, nor on how many there are.
        inputs: "gaussian", or "binary" for ±1.
        test_examples: how many fresh examples each `eps_g` and `loss` is measured on. Overlap
            space needs none, since it takes their exact averages.
        throw: if False, a diverged run holds NaN from there on, and the others go on.
        progress: show a progress bar; by default on a terminal and in a notebook.

    Raises:
        ValueError: for bad input, before anything is compiled.
        SolveError: if a run diverges.

    Example:
        ```python
        import jaxscm as scm

        scenario = scm.Scenario("erf", "erf", scm.graded_teacher(2), eta=0.5)
        start = scm.random_start(2, scenario.T, dim=1000, key=0)
        runs = scm.simulate(scenario, start, [0, 10, 20], dim=200)
        print(runs.eps_g.mean(axis=0))
        ```
    """
    remedy = "use `runs`, or give a batch of starts"
    require_plain_call("simulate", scenario, jax.tree.leaves(start), alpha, key, remedy=remedy)
    start, runs = as_starts(scenario, start, runs)
    words = jnp.asarray(np.resize(jax.random.key_data(as_key(key)), 2))
    given = {"scenario": scenario, "start": start, "key": words}
    scenario, start = as_computed(scenario, start)
    starts = for_each_run(completed(scenario, start), runs)
    first = starts[0]
    alpha = np.asarray(as_times(alpha, first, copies=runs)[0])
    check_schedules(scenario, first.alpha, alpha[-1])
    settings = as_settings(dim, inputs, test_examples, space)
    chosen = space_for(settings, scenario, starts)
    examples = _examples(alpha, first, settings.dim)
    exact = None if settings.test_examples else Measures.of(scenario, first)
    throw = as_flag("throw", throw)
    is_shown = as_progress(progress)

    stride = max(1, _BETWEEN_REPORTS // chosen.work(runs, sum(first.R.shape)))
    with ThreadPoolExecutor(workers()) as pool:
        ensemble = Ensemble(settings, chosen, scenario, starts, _key_from(first, words), pool)
        record = Record(scenario, ensemble.states(), alpha)
        _follow(ensemble, record, examples, stride, exact is None, is_shown)
    if exact is not None:
        record.measures = exact.at(record.states, progress)
    given |= {"alpha": jnp.asarray(alpha), "settings": settings}
    result = assemble(Simulation, **record.results(), **given)
    warn_if_too_wide(scenario, *(np.asarray(x)[record.healthy] for x in (result.Q, result.bias)))
    if throw and not record.healthy.all():
        raise SolveError(
            f"{np.sum(~record.healthy)} of {runs} runs diverged, the first after α = "
            f"{record.final.alpha.min():.6g}; lower eta, or pass throw=False for that part.",
            result,
        )
    return result


def _examples(alpha: np.ndarray, start: State, dim: int) -> list[int]:
    """How many a run has seen at each time."""
    examples = np.round((alpha.astype(float) - float(start.alpha)) * dim)
    if examples[-1] > MAX_EXAMPLES:
        raise ValueError(
            f"A run would need {examples[-1]:.3g} examples, past the limit of {MAX_EXAMPLES:,}; "
            "lower dim or the last alpha."
        )
    return examples.astype(int).tolist()


def _key_from(start: State, words: UInt32[Array, " 2"]) -> UInt32[Array, " 2"]:
    """A run that goes on from a later time must not meet its first examples again."""
    return words ^ np.array([start.alpha], "<f8").view("<u4")


def _follow(
    ensemble: Ensemble,
    record: Record,
    examples: list[int],
    stride: int,
    tests: bool,
    progress: bool,
) -> None:
    with waiting("simulate", progress, examples[-1], unit=" examples", unit_scale=True) as shown:
        for time, target in enumerate(examples):
            while ensemble.examples < target and record.healthy.any():
                ensemble.train_to(min(ensemble.examples + stride, target))
                record.update(ensemble.states())
                shown.done = ensemble.examples
            if not record.healthy.any():
                return
            record.keep(time)
            if tests:
                record.keep_tested(time, ensemble.test())
