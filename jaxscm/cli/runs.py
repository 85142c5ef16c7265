"""`jaxscm simulate` and `fluctuations`: real runs in a finite dimension, and their scatter."""

import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Exit, Option

import jaxscm
from jaxscm._core.draws import INPUTS
from jaxscm._core.inputs import as_count, as_flag, as_seed
from jaxscm.cli import flags, output, problem
from jaxscm.cli.config import Config
from jaxscm.curves.options import TYPED
from jaxscm.plot.labels import Drawn
from jaxscm.results.fluctuations import worst_status
from jaxscm.results.reading import LEAST_TIMES
from jaxscm.simulation.starts import MAX_RUNS, USUAL_RUNS

_DIM: flags.Flags = {"dim": (int, "The input dimension: 1000.")}
_SGD: flags.Flags = _DIM | {
    "runs": (int, f"Independent runs: {USUAL_RUNS}."),
    "space": (str, "weights (default), or overlaps, where an example costs the same at any dim."),
    "seed": (int, "Of the runs, and of a random start: 0."),
    "own_starts": (bool, "Draw a random start for each run."),
    "inputs": (str, "gaussian (default), or binary for ±1; or as for solve."),
    "test_examples": (int, "For each value of ε_g: 10000."),
}
_OF_SCATTER: flags.Flags = {key: TYPED[key] for key in ("resolution", "max_steps")}


@flags.taking(flags.PROBLEM | _SGD)
def simulate(
    file: flags.File = None,
    example: flags.Example = None,
    out: flags.Out = None,
    plot: flags.Plot = None,
    theory: Annotated[bool, Option(help="Draw the theory under the runs.")] = True,
    band: Annotated[bool, Option(help="Draw the theory in its predicted band.")] = False,
    plateaus: Annotated[Path | None, Option(help="Save each run's plateaus.")] = None,
    specialization: Annotated[Path | None, Option(help="Save when its units specialise.")] = None,
    progress: flags.Progress = None,
    throw: flags.Throw = True,
    **settings: Any,
) -> None:
    """Run real SGD in a finite dimension. Flags override the file or the example."""
    if band and not (plot and theory):
        raise ValueError("--band is drawn about the theory; give --plot, and not --no-theory.")
    own = set(_SGD)
    if not _names_a_distribution(settings["inputs"]):
        own.remove("inputs")  # It is the scenario's field.
    config = _config(file, example, settings, own)
    run = problem.build(config)
    flags.check_outputs(file, out, plot, config, plateaus, specialization)
    if (plateaus or specialization) and np.size(run.alpha) < LEAST_TIMES:
        raise ValueError("--plateaus and --specialization need many times; raise --points.")
    options = {key: config[f"simulate.{key}"] for key in _SGD if f"simulate.{key}" in config}
    key = as_seed("seed", options.pop("seed", config.get("seed", 0)))
    start: Any = run.start
    if as_flag("own_starts", options.pop("own_starts", False)):
        if band:
            raise ValueError("--band is that of runs from one start; leave out own_starts.")
        start = _own_starts(config, run, config.get("seed", key))
    # The band comes first, so that a refusal wastes no runs.
    under: list[Drawn] = [_band(run, config, False, progress)] if band else []

    began = time.perf_counter()
    options |= {"key": key, "throw": throw, "progress": progress}
    runs = jaxscm.simulate(run.scenario, start, run.alpha, **options)
    output.print_lines(_summary_of_runs(runs, time.perf_counter() - began))
    output.save(out, runs)
    if len(runs.alpha) >= LEAST_TIMES:
        _report_stages(runs, plateaus, specialization)
    if plot and theory and not band:
        under += _theories(run)
    output.draw(plot, [*under, runs])
    if np.any(runs.status):
        raise Exit(1)


@flags.taking(flags.PROBLEM | _DIM | {"seed": (int, "Of a random start: 0.")} | _OF_SCATTER)
def fluctuations(
    file: flags.File = None,
    example: flags.Example = None,
    out: flags.Out = None,
    plot: flags.Plot = None,
    progress: flags.Progress = None,
    throw: flags.Throw = True,
    **settings: Any,
) -> None:
    """Predict how real runs scatter about the curve. Flags override the file or the example."""
    config = _config(file, example, settings, {"dim", "seed"})
    run = problem.build(config)
    flags.check_outputs(file, out, plot, config)
    began = time.perf_counter()
    band = _band(run, config, throw, progress)
    output.print_lines(_summary_of_band(band, time.perf_counter() - began))
    output.save(out, band)
    output.draw(plot, [band])
    status = np.asarray(band.status)
    if np.any((status > jaxscm.Status.INACCURATE) & (status != jaxscm.Status.TOO_SCATTERED)):
        raise Exit(1)


def _config(file: Path | None, example: str | None, settings: Config, own: set[str]) -> Config:
    """`own` are the flags that belong to the section [simulate]."""
    given = {f"simulate.{k}" if k in own else k: x for k, x in flags.given(settings).items()}
    config = problem.override(flags.single(file, example), given)
    config.setdefault("simulate.dim", config.get("dim", 1000))
    return config


def _names_a_distribution(inputs: str | None) -> bool:
    return inputs is not None and inputs.strip().lower() in INPUTS


def _own_starts(config: Config, first: problem.Problem, seed: int) -> list[jaxscm.State]:
    """The first is the one that the theory is drawn for."""
    if "Q" in config:
        raise ValueError("own_starts draws random starts; leave out Q and R.")
    runs = as_count("runs", config.get("simulate.runs", USUAL_RUNS), MAX_RUNS)
    seeds = np.random.default_rng(seed).integers(2**31, size=runs - 1).tolist()
    return [first.start, *(problem.start_of(config | {"seed": x}, first.scenario) for x in seeds)]


def _theories(run: problem.Problem) -> list[Drawn]:
    """The full equations, and the small-η ones too if the scenario asks for them."""
    scenarios = [run.scenario.replace(small_eta=False)] + [run.scenario] * run.scenario.small_eta
    return [jaxscm.solve(each, *run[1:3], **run.options, throw=False) for each in scenarios]


def _band(
    run: problem.Problem, config: Config, throw: bool, progress: bool | None
) -> jaxscm.Fluctuations:
    if str(config.get("simulate.inputs")).strip().lower() == "binary":
        raise ValueError("The predicted band is that of Gaussian inputs; leave out inputs=binary.")
    options = {key: value for key, value in run.options.items() if key in _OF_SCATTER}
    dim = config["simulate.dim"]
    return jaxscm.fluctuations(*run[:3], dim, **options, throw=throw, progress=progress)


def _summary_of_runs(runs: jaxscm.Simulation, seconds: float) -> dict[str, str]:
    def with_errors(values: np.ndarray) -> str:
        error = values.std(axis=0, ddof=1) / len(values) ** 0.5 if len(values) > 1 else None
        return output.first_and_last(runs, values.mean(axis=0), error)

    settings = runs.settings
    diverged = np.count_nonzero(runs.status)
    return {
        "scenario": output.scenario_line(runs),
        "runs": f"{len(runs.status)} in dimension {settings.dim}, with {settings.inputs} inputs, "
        f"in the space of {settings.space}",
        **{name: with_errors(np.asarray(getattr(runs, name))) for name in output.measures(runs)},
        "status": f"{f'{diverged} DIVERGED' if diverged else 'SUCCESS'}, {seconds:.1f} s",
    }


def _report_stages(
    runs: jaxscm.Simulation, to_plateaus: Path | None, to_specialization: Path | None
) -> None:
    plateaus = jaxscm.analysis.plateaus(runs)
    units = jaxscm.analysis.specialization(runs)
    times = {
        "plateau": ("the last ends", np.fmax.reduce(plateaus.end_time.values, 1, initial=np.nan)),
        "units": ("all have specialised", units.time.values.max(axis=1)),
    }
    for label, (event, each) in times.items():
        if (known := each[np.isfinite(each)]).size:
            low, median, high = np.quantile(known, [0.25, 0.5, 0.75])
            line = f"{event} in {known.size} of {each.size} runs, at a median alpha of {median:.4g}"
            output.print_lines({label: f"{line} (quartiles {low:.4g} and {high:.4g})"})
    output.save(to_plateaus, plateaus)
    output.save(to_specialization, units)


def _summary_of_band(band: jaxscm.Fluctuations, seconds: float) -> dict[str, str]:
    curve = band.curve
    std = np.asarray(band.std.eps_g)
    status = worst_status(np.asarray(curve.alpha), np.asarray(band.status))
    return {
        "scenario": output.scenario_line(curve),
        "scatter": f"one standard deviation of runs in dimension {band.dim:.0f}",
        "eps_g": output.first_and_last(curve, np.asarray(curve.eps_g) + 0 * std, std),
        "status": f"{status.replace('α', 'alpha')}, {seconds:.1f} s",
    }
