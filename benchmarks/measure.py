"""Timing that stays fair on a noisy machine, and the tables that report it."""

import itertools
import math
import multiprocessing
import platform
import re
import resource
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np


class Timing(NamedTuple):
    error: float
    seconds: float
    first_call: float


def compare(
    runs: Mapping[str, Callable[[], np.ndarray]], truth: np.ndarray, rounds: int = 15
) -> dict[str, Timing]:
    """The error and the best time of each run. They take turns, so all meet the same noise."""
    errors, first, best = {}, {}, dict.fromkeys(runs, math.inf)
    for name, run in runs.items():
        began = time.perf_counter()
        errors[name] = float(np.abs(run() - truth).max())
        first[name] = time.perf_counter() - began
    for _ in range(rounds):
        for name, run in runs.items():
            for _ in range(3):
                began = time.perf_counter()
                run()
                best[name] = min(best[name], time.perf_counter() - began)
    return {name: Timing(errors[name], best[name], first[name]) for name in runs}


def first_and_warm(run: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, and the seconds of the first and the second call."""
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        result = jax.block_until_ready(run())
        seconds.append(time.perf_counter() - began)
    return result, *seconds


def fastest_within(timings: Mapping[str, Timing], error: float) -> tuple[str, Timing]:
    accurate = {name: timing for name, timing in timings.items() if timing.error <= error}
    return min(accurate.items(), key=lambda item: item[1].seconds)


def print_table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    header = list(header)
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def peak_memory() -> int:
    """Of this process, in bytes. On Linux, `ru_maxrss` would include the peak of its parent."""
    if (status := Path("/proc/self/status")).exists():
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def in_a_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def machine() -> str:
    device = jax.devices()[0].device_kind
    return f"Python {platform.python_version()}, JAX {jax.__version__}, {device}"
