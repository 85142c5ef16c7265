"""Reading the stages of learning off a curve, or off every curve of a batch or a sweep."""

import dataclasses
import json
import math
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxscm._core.inputs import as_flag, as_positive, is_traced
from jaxscm._core.lazy import xarray
from jaxscm.results import layout
from jaxscm.results.denoising import denoised, noise_level
from jaxscm.results.result import Result, Simulation
from jaxscm.results.stamp import header
from jaxscm.results.sweep_table import FORMAT

Series = Float[np.ndarray, " time"]

_CONTRAST = 3  # How many times longer than on either side ε_g stays on a plateau.
LEAST_TIMES = 3
_SIGNIFICANT = 4  # A change of ε_g is real from so many times its noise on.
PerUnit = Float[np.ndarray, "*units"]


def plateaus(
    curves: "Result | xarray.Dataset", *, tolerance: float = 0.05, unfinished: bool = False
) -> "xarray.Dataset":
    """The stretches where ε_g lingers, at least three times as long as before and after.

    Args:
        curves: a curve, a batch from `jax.vmap`, a simulation or a sweep, with many output times.
            Each run of a simulation is read on its own, once its noise is taken out.
        tolerance: how far ε_g may be from a plateau's height, relatively, while it is on it.
        unfinished: also list a flat end of the curve, with NaN as its `end_time`. That may be a
            plateau or the asymptote; `fixed_point` tells them apart.

    Returns:
        `start_time`, `end_time` and `height` along the dimension `plateau`, which is filled up
        with NaN, and each curve's `plateau_count` and `status`.
    """
    table = as_table(curves, "eps_g")
    if not 1e-4 <= (tolerance := as_positive("tolerance", tolerance)) < 1:
        raise ValueError(f"tolerance must be from 1e-4 to below 1, got {tolerance:g}.")
    band, unfinished = math.log1p(tolerance), as_flag("unfinished", unfinished)
    eps_g, alpha = table["eps_g"].transpose(..., "alpha"), table["alpha"].values
    # Near its rounding floor, ε_g is flat for no reason.
    floor = np.finfo(eps_g.dtype).eps ** 0.7
    rows = eps_g.values.reshape(-1, len(alpha)).astype(float)
    dim = json.loads(table.attrs.get("settings", "{}")).get("dim")
    found = [_of_curve(alpha, row, dim, floor, band, unfinished) for row in rows]

    counts = np.array([*map(len, found)], int)
    padded = np.full((3, len(rows), counts.max(initial=0)), np.nan)
    for n, each in enumerate(found):
        padded[:, n, : len(each)] = np.reshape(each, (-1, 3)).T
    points = eps_g.isel(alpha=0, drop=True)
    variables: dict[str, Any] = {
        name: ((*points.dims, "plateau"), values.reshape(*points.shape, padded.shape[-1]))
        for name, values in zip(("start_time", "end_time", "height"), padded, strict=True)
    }
    variables["plateau_count"] = points.dims, counts.reshape(points.shape)
    return with_status(xarray.Dataset(variables, points.coords), table)


def _of_curve(
    alpha: Series, eps_g: Series, dim: int | None, floor: float, band: float, unfinished: bool
) -> list[tuple[float, float, float]]:
    """Measures the curve by how far ln ε_g has travelled, and finds where that takes long.

    `dim` is None unless it is a real run.
    """
    from scipy.signal import find_peaks

    usable = np.logical_and.accumulate((eps_g > floor) & (eps_g < np.inf))
    alpha, height = alpha[usable], np.log(eps_g[usable])
    if len(alpha) < LEAST_TIMES or alpha[-1] == alpha[0]:
        return []
    blur = 0.0
    if dim is not None:
        blur = _SIGNIFICANT * noise_level(height, dim)
        height = denoised(alpha, height, least_turn=2 * blur)
    reach = max(band, blur / 2)  # Plateaus are found on this scale, and measured with `band`.
    path = np.append(0, np.cumsum(np.abs(np.diff(height)) + 1e-13))

    def window(middle: Any, half: float = reach) -> tuple[Any, Any]:
        return np.interp(middle - half, path, alpha), np.interp(middle + half, path, alpha)

    middles = np.linspace(0, path[-1], 2 + math.ceil(4 * path[-1] / reach))
    widths = np.minimum(middles + reach, path[-1]) - np.maximum(middles - reach, 0)
    stay = np.log(np.maximum(np.ptp(window(middles), axis=0) / widths, 1e-300))
    peaks = find_peaks(stay, prominence=math.log(_CONTRAST))[0]
    # A curve may begin on a plateau, which then has only one side.
    first = find_peaks(np.append(-np.inf, stay), prominence=math.log(_CONTRAST))[0] - 1
    peaks = np.union1d(peaks, first[middles[first] <= 2 * reach])
    flat_end = window(path[-1])[0] <= alpha[-1] - (alpha[-1] - alpha[0]) / 4
    found = []
    for middle in [*middles[peaks], *[path[-1]] * bool(unfinished and flat_end)]:
        time = np.mean(window(middle))
        centre = np.interp(time, alpha, path)
        start, end = window(centre, band)
        left = centre + max(band, blur) < path[-1]
        if (left or unfinished) and np.sum((alpha >= start) & (alpha <= end)) >= LEAST_TIMES:
            level = np.interp(time, alpha, height) if left else height[-1]
            found.append((start, end if left else np.nan, math.exp(level)))
    return found


def specialization(
    curves: "Result | xarray.Dataset", *, threshold: float = 0.5
) -> "xarray.Dataset":
    """When each student unit specialises for good, and which teacher unit it takes.

    With θ_in the angle between student i and teacher n, unit i has taken teacher n while
    sin²θ_in ≤ `threshold` · sin²θ_im for every other m. With one teacher, sin²θ ≤ `threshold`.

    Args:
        curves: a curve, a batch from `jax.vmap`, a simulation or a sweep, with many output times.
        threshold: between 0 and 1; a lower one asks for a closer alignment.

    Returns:
        Along the student units `i`: the `time` from which that holds until the last time reached,
        the `teacher_unit`, counted from 0, and the last `cosine` with it. All three are NaN for a
        unit that has not specialised. Each curve's `status` stands beside them.
    """
    table = as_table(curves, "Q", "R")
    if (threshold := as_positive("threshold", threshold)) >= 1:
        raise ValueError(f"threshold must be between 0 and 1, got {threshold:g}.")
    norms = diagonal(table["Q"], "i", "k") * teacher_norms(table)
    cosines = table["R"] / np.sqrt(norms.where(norms > 0))
    found = xarray.apply_ufunc(
        _of_units,
        cosines.compute(),
        kwargs={"alpha": table["alpha"].values, "threshold": threshold},
        input_core_dims=[["alpha", "n"]],
        output_core_dims=[[], [], []],
        keep_attrs=False,
    )
    names = "time", "teacher_unit", "cosine"
    return with_status(xarray.Dataset(dict(zip(names, found, strict=True))), table)


def _of_units(
    cosines: Float[np.ndarray, "*units time M"], alpha: np.ndarray, threshold: float
) -> tuple[PerUnit, PerUnit, PerUnit]:
    def pick(values: np.ndarray, index: np.ndarray) -> np.ndarray:
        return np.take_along_axis(values, index[..., None], axis=-1)[..., 0]

    times, teachers = map(np.arange, cosines.shape[-2:])
    last = np.where(np.isfinite(cosines).any(axis=-1), times, 0).max(axis=-1)
    cosines = np.nan_to_num(cosines)  # A unit that is absent or has no length points nowhere.
    final = pick(cosines.swapaxes(-1, -2), last[..., None])
    taken = np.abs(final).argmax(axis=-1)

    sines = 1 - np.minimum(cosines**2, 1)
    rivals = np.where(teachers == taken[..., None, None], 1, sines).min(axis=-1)
    excess = pick(sines, taken[..., None]) - threshold * rivals
    before = np.where((excess >= 0) & (times <= last[..., None]), times, -1).max(axis=-1)
    before, after, specialised = np.maximum(before, 0), np.minimum(before + 1, last), before < last
    drop = pick(excess, before) - pick(excess, after)
    fraction = pick(excess, before) / np.where(drop > 0, drop, np.inf)
    time = alpha[before] + fraction * (alpha[after] - alpha[before])
    time, teacher, cosine = (
        np.where(specialised, x, np.nan) for x in (time, taken, pick(final, taken))
    )
    return time, teacher, cosine


def as_table(curves: object, *needed: str) -> "xarray.Dataset":
    """With the dimension `alpha` and the `needed` variables."""
    if isinstance(curves, Result):
        table = _of_result(curves, *needed, "status")
    elif isinstance(curves, xarray.Dataset):
        table = curves
    else:
        raise ValueError(
            f"Expected a Curve, a Simulation or a sweep's Dataset, got {type(curves).__name__}."
        )
    if missing := [name for name in needed if name not in table]:
        raise ValueError(f"This Dataset has no {missing[0]}; let the sweep `keep` it.")
    if table.sizes.get("alpha", 0) < LEAST_TIMES:
        raise ValueError("This needs the whole curve; solve with many times, as from np.linspace.")
    if np.any(np.diff(table["alpha"]) < 0):
        raise ValueError("alpha is not sorted; use table.sortby('alpha').")
    return table


def _of_result(result: Result, *needed: str) -> "xarray.Dataset":
    if is_traced(result):
        raise ValueError("This curve is traced; return it from jit, vmap or grad first.")
    alpha = np.reshape(result.alpha, (-1, result.alpha.shape[-1]))
    if np.any(alpha != alpha[0]):
        raise ValueError("The curves of this batch have different times; read them one by one.")
    axes = range(result.eps_g.ndim - 1)
    batch = ["run"] if isinstance(result, Simulation) else [f"batch_{n}" for n in axes]
    batch = ["batch"] if batch == ["batch_0"] else batch
    T = np.asarray(result.scenario.T)
    arrays = layout.over_time(result, tuple(batch)) | layout.outcome(result, tuple(batch))
    variables = {name: (arrays[name].dims, np.asarray(arrays[name].values)) for name in needed}
    variables["T"] = (*batch[: T.ndim - 2], *layout.dims_of("T", 2)), T
    table = xarray.Dataset(variables, {"alpha": alpha[0]})
    if isinstance(result, Simulation):
        table.attrs["settings"] = json.dumps(dataclasses.asdict(result.settings))
    return table


def teacher_norms(table: "xarray.Dataset") -> "xarray.DataArray":
    if (name := next((name for name in ("T", "T_values") if name in table), None)) is not None:
        T = table[name].reset_coords(drop=True)
    elif "T" in (scenario := json.loads(table.attrs.get("scenario", "{}"))):
        T = xarray.DataArray(scenario["T"], dims=("n", "m"))
    else:
        raise ValueError("This Dataset has lost T, which a sweep keeps in its attributes.")
    if T.sizes.get("n") != T.sizes.get("m") or T.sizes.get("n") != table.sizes.get("n"):
        raise ValueError("This Dataset lacks some teacher units; select units from the result.")
    return diagonal(T, "n", "m")


def diagonal(matrix: "xarray.DataArray", rows: str, columns: str) -> "xarray.DataArray":
    if rows not in matrix.dims or matrix.sizes[rows] != matrix.sizes.get(columns):
        raise ValueError("This Dataset lacks some units; select units from the result instead.")
    along = xarray.Variable(rows, np.arange(matrix.sizes[rows]))
    return matrix.isel({rows: along, columns: along})


def with_status(found: "xarray.Dataset", table: "xarray.Dataset") -> "xarray.Dataset":
    """So that a curve which failed can be told from one in which nothing was found."""
    if "status" in table:
        found = found.assign(status=table["status"])
    return found.assign_attrs(header(FORMAT) | table.attrs)  # With these, `save` takes it.
